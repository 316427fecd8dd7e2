"""However a file spells its probabilities, they get no second sigmoid or softmax."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax, logsumexp, softmax

import ortgrad
from ortgrad import OrtgradError, losses
from ortgrad.graph.normalize import load
from ortgrad.losses.attach import attach
from tests.graphs import normal, parse
from tests.losses.test_losses import evaluate
from tests.oracle import session

NUMBERS = {"zero": 0, "one": 1, "two": 2, "half": 0.5, "tiny": 1e-7, "most": 0.99, "hundred": 100}
STORED = {name: np.array(x, np.float32) for name, x in NUMBERS.items()} | {
    "first": np.array([0]),
    "last": np.array([1]),
    "third": np.array([2]),
    "flat": np.array([-1]),
    "column": np.array([-1, 1]),
    "by_three": np.array([1, 3]),
    "step": np.array(1 / 256, np.float32),
    "w": np.eye(3, dtype=np.float32),
}


def model(body, shape="n,3", result="?,?"):
    return parse(f"m (float[{shape}] x) => (float[{result}] y) {{ {body} }}", **STORED)


def branches(then, otherwise):
    """The first runs if the sum of `x` is positive."""
    return f"""s = ReduceSum<keepdims=0>(x) c = Greater(s, zero) y = If(c) <
        then_branch = a () => (float[?,?] p) {{ {then} }},
        else_branch = b () => (float[?,?] q) {{ {otherwise} }}>"""


def log_sigmoid(z):
    return -np.logaddexp(0, -z)


def logit_of_mean(z):
    return (logsumexp(log_sigmoid(z), 1) - logsumexp(log_sigmoid(-z), 1))[:, None]


# The nodes, and the logit of their result.
SIGMOIDS = {
    "quotient": ("a = Neg(x) e = Exp(a) s = Add(one, e) y = Div(one, s)", lambda z: z),
    "reciprocal": (
        "a = Neg(x) e = Exp(a) s = Add(e, one) r = Reciprocal(s) y = Mul(r, one)",
        lambda z: z,
    ),
    "odds": ("e = Exp(x) f = Exp(x) s = Add(f, one) y = Div(e, s)", lambda z: z),
    "cast": ("p = Sigmoid(x) d = Cast<to=11>(p) y = Cast<to=1>(d)", lambda z: z),
    "moved": (
        "p = Sigmoid(x) t = Transpose(p) y = Reshape(t, column)",
        lambda z: z.T.reshape(-1, 1),
    ),
    "idle_clip": ("p = Sigmoid(x) y = Clip(p, zero, one)", lambda z: z),
    "complement": ("p = Sigmoid(x) y = Sub(one, p)", lambda z: -z),
    "joined": (
        "p = Sigmoid(x) a = Neg(x) q = Sigmoid(a) y = Concat<axis=1>(p, q)",
        lambda z: np.hstack([z, -z]),
    ),
    "mean": ("p = Sigmoid(x) y = ReduceMean(p, last)", logit_of_mean),
    "max": ("p = Sigmoid(x) y = ReduceMax(p, last)", lambda z: z.max(1, keepdims=True)),
    "if": (
        branches(
            "u = Sigmoid(x) p = ReduceMean(u, last)", "v = Sigmoid(x) q = ReduceMean(v, last)"
        ),
        logit_of_mean,
    ),
    "one_class": (
        "p = Softmax(x) y = Slice(p, first, last, last)",
        lambda z: z[:, :1] - logsumexp(z[:, 1:], 1, keepdims=True),
    ),
}
# These have no logits, and are judged by the model's own probabilities.
BOUNDED = {
    "clipped": "p = Sigmoid(x) y = Clip(p, tiny, most)",
    "tanh": "t = Tanh(x) h = Mul(t, half) y = Add(h, half)",
    "hard": "y = HardSigmoid<alpha=0.1>(x)",
    "ensemble": "p = Sigmoid(x) d = Mul(x, two) q = Sigmoid(d) s = Add(p, q) y = Div(s, two)",
    "product": "p = Sigmoid(x) d = Mul(x, two) q = Sigmoid(d) y = Mul(p, q)",
    "noisy_or": "p = Sigmoid(x) q = Sub(one, p) r = ReduceProd(q, last) y = Sub(one, r)",
    "quantized": "p = Sigmoid(x) q = QuantizeLinear(p, step) y = DequantizeLinear(q, step)",
    "scanned": """y = Scan(x) <num_scan_inputs = 1,
        body = b (float[3] row) => (float[3] p) { p = Sigmoid(row) }>""",
}
SHIFTED = "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d)"
SOFTMAXES = {
    "quotient": f"{SHIFTED} s = ReduceSum(e, last) y = Div(e, s)",
    "from_jax": f"""{SHIFTED} s = ReduceSum<keepdims=0>(e, last) c = Reshape(s, column)
        b = Expand(c, by_three) y = Div(e, b)""",
    "guarded": f"{SHIFTED} s = ReduceSum(e, last) g = Add(s, tiny) r = Reciprocal(g) y = Mul(r, e)",
    "norm": f"{SHIFTED} y = LpNormalization<p=1>(e)",
    "log": "y = LogSoftmax(x)",
    "exp_of_log": "l = LogSoftmax(x) y = Exp(l)",
    "log_sum_exp": "l = ReduceLogSumExp(x, last) d = Sub(x, l) y = Exp(d)",
    "log_of_sum": f"{SHIFTED} s = ReduceSum(e, last) l = Log(s) f = Sub(d, l) y = Exp(f)",
    "averaged": """p = Softmax(x) u = Unsqueeze(p, third) v = Concat<axis=2>(u, u)
        y = ReduceMean<keepdims=0>(v, third)""",
    "if": branches("p = Softmax(x)", "l = LogSoftmax(x) q = Exp(l)"),
}
SCORES = {
    "silu": "p = Sigmoid(x) y = Mul(x, p)",
    "gated": "p = Sigmoid(x) t = Tanh(x) y = Mul(p, t)",
    "capped": "t = Tanh(x) y = Mul(t, hundred)",
    "centred": "p = Sigmoid(x) y = Sub(p, half)",
    "hidden_layer": "p = Sigmoid(x) y = MatMul(p, w)",
    "attention": "t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)",
    "residual": "p = Softmax(x) y = Add(p, x)",
    "logit": "p = Sigmoid(x) q = Sub(one, p) r = Div(p, q) y = Log(r)",
    "zero_weight": "y = Mul(x, zero)",
}
UNCLEAR = {
    "percent": "p = Softmax(x) y = Mul(p, hundred)",
    "summed": "p = Sigmoid(x) y = Add(p, p)",
    "beside_boxes": "p = Sigmoid(x) y = Concat<axis=1>(x, p)",
    "one_branch": branches("p = Sigmoid(x)", "q = Neg(x)"),
    "running": "p = Softmax(x) a = Squeeze(last) y = CumSum(p, a)",
    "other_sum": """e = Exp(x) t = Transpose(e) s = ReduceSum(t, first) c = Transpose(s)
        y = Div(e, c)""",
}
LABELS = np.array([0, 2, 1, 1])


def slope(function, x):
    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + h) - function(x - h)) / 2e-5 for h in steps], x.shape)


def assert_value_and_slope(found, function, x):
    wide = x.astype(np.float64)
    np.testing.assert_allclose(found["loss"], function(wide), rtol=1e-5)
    np.testing.assert_allclose(found["d_x"], slope(function, wide), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("scale", [1, -100])  # where the probabilities themselves are 0 or 1
@pytest.mark.parametrize("name", SIGMOIDS)
def test_a_sigmoids_logits_are_found(name, scale):
    (body, logit), x = SIGMOIDS[name], scale * normal(4, 3)
    target = np.float32(normal(*logit(x).shape, seed=1) > 0)
    found = evaluate(model(body), "bce_with_logits", x=x, target=target)
    assert_value_and_slope(found, lambda z: -log_sigmoid((2 * target - 1) * logit(z)).mean(), x)
    assert found["accuracy"] == pytest.approx(((logit(x) > 0) == target).mean())


@pytest.mark.parametrize("name", BOUNDED)
def test_other_probabilities_get_a_logarithm(name):
    source, x = model(BOUNDED[name]), normal(4, 3)
    p = session(source)({"x": x})["y"].astype(np.float64)
    target = np.float32(normal(*p.shape, seed=1) > 0)
    found = evaluate(source, "bce_with_logits", x=x, target=target)
    assert found["loss"] == pytest.approx(-np.log(np.where(target, p, 1 - p)).mean(), rel=1e-5)
    far_out = evaluate(source, "bce_with_logits", x=300 * x, target=target)
    assert np.isfinite(far_out["loss"]) and np.isfinite(far_out["d_x"]).all()


@pytest.mark.parametrize("scale", [1, -100])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_a_softmaxs_logits_are_found(name, scale):
    x = scale * normal(4, 3)
    found = evaluate(model(SOFTMAXES[name]), "cross_entropy", x=x, target=LABELS)
    assert_value_and_slope(found, lambda z: -log_softmax(z, 1)[range(4), LABELS].mean(), x)


@pytest.mark.parametrize(
    ("loss", "body", "target"),
    [
        ("soft_cross_entropy", SOFTMAXES["from_jax"], softmax(normal(4, 3, seed=1), 1)),
        (losses.KLDivergence(temperature=2), SOFTMAXES["from_jax"], normal(4, 3, seed=1)),
        ("dice", SOFTMAXES["if"], LABELS),
        ("focal", SOFTMAXES["if"], LABELS),
        (losses.Dice(multilabel=True), SIGMOIDS["quotient"][0], np.eye(4, 3, dtype="f")),
        (losses.Focal(multilabel=True), SIGMOIDS["quotient"][0], np.eye(4, 3, dtype="f")),
    ],
)
def test_every_loss_on_logits_takes_them(loss, body, target):
    found, plain = (
        evaluate(model(nodes), loss, x=normal(4, 3), target=target)
        for nodes in (body, "y = Identity(x)")
    )
    for name in ("loss", "d_x"):
        np.testing.assert_allclose(found[name], plain[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", SCORES)
def test_scores_stay_as_they_are(name):
    source, x = model(SCORES[name]), normal(4, 3)
    expected = -log_softmax(session(source)({"x": x})["y"], 1)[range(4), LABELS].mean()
    found = evaluate(source, "cross_entropy", x=x, target=LABELS)
    assert found["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("loss", ["cross_entropy", "focal", losses.Dice(multilabel=True)])
@pytest.mark.parametrize("name", UNCLEAR)
def test_what_stays_unclear_is_refused(name, loss):
    with pytest.raises(OrtgradError, match="probabilit"):
        attach(load(model(UNCLEAR[name])), loss)


def test_masked_probabilities_are_not_taken_for_scores():
    nodes = "{ p = Softmax(x) y = Mul(p, allowed) }"
    source = parse(f"m (float[n,3] x, float[n,3] allowed) => (float[n,3] y) {nodes}")
    with pytest.raises(OrtgradError, match="from_logits"):
        attach(load(source), "cross_entropy")


@pytest.mark.parametrize(
    ("from_logits", "logits"), [(True, lambda z: 100 * softmax(z, 1)), (False, lambda z: z)]
)
def test_the_user_may_say_which_it_is(from_logits, logits):
    x, loss = normal(4, 3), losses.CrossEntropy(from_logits=from_logits)
    found = evaluate(model(UNCLEAR["percent"]), loss, x=x, target=LABELS)
    assert_value_and_slope(found, lambda z: -log_softmax(logits(z), 1)[range(4), LABELS].mean(), x)


@pytest.mark.parametrize(
    "body", [SOFTMAXES["log"], SOFTMAXES["quotient"], "p = Sigmoid(x) y = Log(p)"]
)
def test_no_sigmoid_is_put_on_classes_or_logarithms(body):
    with pytest.raises(OrtgradError, match="probability"):
        attach(load(model(body)), "bce_with_logits")


@pytest.mark.parametrize(
    "body",
    [
        "e = Exp(x) s = ReduceSum(e, last) y = Div(e, s)",
        "t = Transpose<perm=[0,2,1]>(x) p = Softmax(t) y = Transpose<perm=[0,2,1]>(p)",
        "t = Transpose<perm=[0,2,1]>(x) z = MatMul(t, w) y = Transpose<perm=[0,2,1]>(z)",
    ],
)
def test_the_graph_tells_the_class_axis(body):
    x, target = normal(2, 3, 3), np.array([[0, 1, 2], [2, 2, 0]])
    found = evaluate(model(body, "n,3,3", "n,3,3"), "cross_entropy", x=x, target=target)
    expected = -np.take_along_axis(log_softmax(x, 1), target[:, None], 1).mean()
    assert found["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_short_batch_keeps_the_class_axis():
    def loss(y, target=losses.Target("int64")):  # noqa: B008
        return losses.CrossEntropy()(y, target)

    x, target = normal(2, 3, 3), np.array([[0, 1, 2], [2, 2, 0]])
    found = evaluate(
        model("y = Softmax<axis=1>(x)", "2,3,3", "2,3,3"), loss, rows=1, x=x, target=target
    )
    assert found["loss"] == pytest.approx(-log_softmax(x[0], 0).diagonal().mean(), rel=1e-5)


@pytest.mark.parametrize(("shape", "loss"), [("n,3,3", "cross_entropy"), ("n,4,3", "kl_div")])
def test_a_class_axis_that_nothing_would_check_is_not_guessed(shape, loss):
    with pytest.raises(OrtgradError, match="axis=1"):
        attach(load(model("y = Neg(x)", shape, shape)), loss)


def trainer(body, loss, **options):
    return ortgrad.Trainer(layer_then(body), loss, train="w", threads=1, **options)


def layer_then(body):
    return parse(
        f"m (float[n,3] input) => (float[n,3] y) {{ x = MatMul(input, w) {body} }}", **STORED
    )


def test_metrics_read_probabilities_under_any_loss():
    def highest(scores, _):
        return scores.max()

    x, target = normal(8, 3), np.float32(normal(8, 3, seed=1) > 0)
    found = trainer("y = Sigmoid(x)", "mse", metrics=["accuracy", highest]).evaluate((x, target))
    assert found["accuracy"] == pytest.approx(((x > 0) == target).mean())
    assert found["highest"] == pytest.approx(expit(x).max())

    def loss(y, target=losses.Target("int64")):  # noqa: B008
        return -y[:, 0] * (target == 0)

    found = trainer("y = Softmax(x)", loss, metrics="perplexity").evaluate((x[:4], LABELS))
    expected = np.exp(-log_softmax(x[:4], 1)[range(4), LABELS].mean())
    assert found["perplexity"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(OrtgradError, match="unclear"):
        trainer(UNCLEAR["percent"], "mse", metrics="accuracy")


def cross_entropy(z):
    return -(softmax(-z, 1) * log_softmax(z, 1)).sum(1).mean()


def binary(z):
    return -(expit(-z) * log_sigmoid(z) + expit(z) * log_sigmoid(-z)).mean()


def divergence(z):
    return cross_entropy(z) + (softmax(-z, 1) * log_softmax(-z, 1)).sum(1).mean()


@pytest.mark.parametrize("gives_logits", [True, False])
@pytest.mark.parametrize(
    ("loss", "last", "expected"),
    [
        ("kl_div", "Softmax", divergence),
        ("soft_cross_entropy", "Softmax", cross_entropy),
        ("bce_with_logits", "Sigmoid", binary),
    ],
)
def test_a_teacher_may_give_logits_or_probabilities(loss, last, expected, gives_logits):
    teacher = layer_then(f"z = Neg(x) y = {'Identity' if gives_logits else last}(z)")
    found = trainer("y = Identity(x)", loss, teacher=teacher).evaluate(normal(4, 3))
    assert found["loss"] == pytest.approx(expected(normal(4, 3)), rel=1e-5)


def test_a_teachers_stored_probabilities_are_not_taken_for_logits():
    made, batch = trainer("y = Identity(x)", "kl_div"), (normal(4, 3), softmax(normal(4, 3), 1))
    for use in (made.step, made.fit):
        with pytest.raises(OrtgradError, match='teacher="probabilities"'):
            use(batch)
