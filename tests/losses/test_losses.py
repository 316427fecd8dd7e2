"""Each loss against PyTorch, in value and gradient."""

import logging
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import ortgrad
from gradient_builders.core import DataType, Spec, placeholder
from ortgrad import OrtgradError, losses, op
from ortgrad.graph.normalize import load
from ortgrad.losses.attach import attach
from ortgrad.settings import Settings
from tests.evaluation import with_gradients
from tests.graphs import normal, operators, parse
from tests.oracle import session

ROWS = placeholder(Spec(DataType.INT64, ()), "rows")
WEIGHT = [0.5, 2.0, 1.0, 0.1, 3.0]


def model(shape, last="Identity", kind="float", opset=21):
    return parse(f"m ({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = {last}(x) }}", opset)


def evaluate(source, loss, wrt=("x",), rows=None, options=None, **feed):
    graph = load(source)
    objective = attach(graph, loss, rows=None if rows is None else ROWS, **options or {})
    if rows is None:
        return session(with_gradients(graph, objective, wrt))(feed)
    return session(with_gradients(graph, objective, wrt, ROWS))(feed | {"rows": np.array(rows)})


def served(**settings):
    """The options of `evaluate` for a model that has these settings."""
    return {"model": SimpleNamespace(settings=Settings(**settings), head=None)}


def labels(*shape, classes=5, ignored=-100):
    drawn = np.random.default_rng(1).integers(classes, size=shape)
    drawn.flat[1::3] = ignored
    return drawn


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def assert_matches(found, reference, x, target):
    import torch

    x = torch.tensor(x, requires_grad=True)
    expected = reference(torch.nn.functional, x, torch.from_numpy(target))
    expected.backward()
    np.testing.assert_allclose(found["loss"], expected.item(), rtol=1e-5)
    np.testing.assert_allclose(found["d_x"], x.grad, rtol=1e-4, atol=1e-6)


def supervised_contrastive(f, x, target):
    similarity = f.normalize(x) @ f.normalize(x).T / 0.2
    terms = []
    for i in range(len(x)):
        others = [j for j in range(len(x)) if j != i]
        if (partners := target[others] == target[i]).any():
            terms.append(-similarity[i, others].log_softmax(0)[partners].mean())
    return sum(terms) / len(terms)


WITH_ZEROS = np.array([[0, 0.25, 0.75, 0, 0], [1, 0, 0, 0, 0]], np.float32)
# The loss, the output's declared and real shape, a target, and PyTorch's loss.
CASES = {
    "rows": ("cross_entropy", "n,5", (7, 5), labels(7), lambda f, x, t: f.cross_entropy(x, t)),
    "one_row": ("cross_entropy", "n,5", (1, 5), labels(1), lambda f, x, t: f.cross_entropy(x, t)),
    "tokens": (
        "cross_entropy",
        "n,t,5",
        (2, 4, 5),
        labels(2, 4),
        lambda f, x, t: f.cross_entropy(x.mT, t),
    ),
    "pixels": (
        losses.CrossEntropy(weight=WEIGHT, label_smoothing=0.2, ignore_index=255),
        "n,5,h,w",
        (2, 5, 3, 4),
        labels(2, 3, 4, ignored=255),
        lambda f, x, t: f.cross_entropy(
            x, t, x.new_tensor(WEIGHT), ignore_index=255, label_smoothing=0.2
        ),
    ),
    "channels_last": (
        "cross_entropy",
        "n,3,3,5",
        (2, 3, 3, 5),
        labels(2, 3, 3),
        lambda f, x, t: f.cross_entropy(x.movedim(-1, 1), t),
    ),
    "given_axis": (
        losses.CrossEntropy(axis=1, ignore_index=0),
        "2,5,4",
        (2, 5, 4),
        labels(2, 4, ignored=0),
        lambda f, x, t: f.cross_entropy(x, t, ignore_index=0),
    ),
    "soft": (
        losses.CrossEntropy(soft_targets=True, weight=WEIGHT, label_smoothing=0.1),
        "n,5",
        (7, 5),
        softmax(normal(7, 5, seed=1)),
        lambda f, x, t: f.cross_entropy(x, t, x.new_tensor(WEIGHT), label_smoothing=0.1),
    ),
    "causal": (
        "causal_lm",
        "n,t,5",
        (2, 4, 5),
        labels(2, 4),
        lambda f, x, t: f.cross_entropy(x[:, :-1].mT, t[:, 1:]),
    ),
    "bce": (
        losses.BCEWithLogits(pos_weight=WEIGHT),
        "n,5",
        (7, 5),
        softmax(normal(7, 5, seed=1)),
        lambda f, x, t: f.binary_cross_entropy_with_logits(x, t, pos_weight=x.new_tensor(WEIGHT)),
    ),
    "mse": ("mse", "n,t,3", (2, 4, 3), normal(2, 4, 3, seed=1), lambda f, x, t: f.mse_loss(x, t)),
    "l1": ("l1", "n", (7,), normal(7, seed=1), lambda f, x, t: f.l1_loss(x, t)),
    "huber": (
        losses.Huber(2.5),
        "n,5",
        (7, 5),
        normal(7, 5, seed=1),
        lambda f, x, t: f.huber_loss(x, t, delta=2.5),
    ),
    "kl": (
        losses.KLDivergence(temperature=2),
        "n,5",
        (7, 5),
        normal(7, 5, seed=1),
        lambda f, x, t: (
            4 * f.kl_div((x / 2).log_softmax(1), (t / 2).softmax(1), reduction="batchmean")
        ),
    ),
    "kl_probabilities": (
        losses.KLDivergence(teacher="probabilities"),
        "n,5",
        (2, 5),
        WITH_ZEROS,
        lambda f, x, t: f.kl_div(x.log_softmax(1), t, reduction="batchmean"),
    ),
    "contrastive": (
        losses.Contrastive(temperature=0.2),
        "n,5",
        (6, 5),
        np.array([0, 1, 0, 2, 1, 0]),
        supervised_contrastive,
    ),
}


@pytest.mark.parametrize(
    ("weight", "target"), [(None, [0.25, 0, 0.75]), ([1, 0, 1], [0.25, 0.5, 0.75])]
)
def test_a_class_masked_with_minus_infinity_adds_nothing_if_it_has_no_share(weight, target):
    x, loss = (
        np.float32([[0.3, -np.inf, 0.9]]),
        losses.CrossEntropy(soft_targets=True, weight=weight),
    )
    found = evaluate(model("n,3"), loss, x=x, target=np.float32([target]))
    expected = np.logaddexp(0.3, 0.9) - 0.25 * 0.3 - 0.75 * 0.9
    np.testing.assert_allclose(found["loss"], expected, rtol=1e-6)
    np.testing.assert_allclose(found["d_x"], softmax(x) - [0.25, 0, 0.75], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_are_pytorchs(name):
    loss, declared, shape, target, reference = CASES[name]
    x = 3 * normal(*shape)
    assert_matches(evaluate(model(declared), loss, x=x, target=target), reference, x, target)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows", "causal", "mse", "contrastive"])
def test_rows_that_pad_a_batch_do_not_count(name):
    loss, _, shape, target, reference = CASES[name]
    x, rows = normal(*shape), shape[0] - 1
    found = evaluate(model(",".join(map(str, shape))), loss, rows=rows, x=x, target=target)
    assert_matches(found, lambda f, x, t: reference(f, x[:rows], t[:rows]), x, target)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bce_is_right_at_zero_and_far_out(dtype):
    x, target = np.array([0, 0, 200, -200, 90], dtype), np.array([0, 1, 0, 1, 1], dtype)
    kind = "float" if dtype == np.float32 else "double"
    found = evaluate(model("n", kind=kind), "bce_with_logits", x=x, target=target)
    assert_matches(found, lambda f, x, t: f.binary_cross_entropy_with_logits(x, t), x, target)


@pytest.mark.slow
def test_two_outputs_are_contrasted_in_both_directions():
    source = parse(
        "m (float[n,5] x, float[n,5] z) => (float[n,5] a, float[n,5] b) "
        "{ a = Identity(x) b = Identity(z) }"
    )
    x, z = normal(4, 5), normal(4, 5, seed=1)

    def clip(f, x, z):
        scores, own = f.normalize(x) @ f.normalize(z).T / 0.05, x.new_ones(4).long().cumsum(0) - 1
        return (f.cross_entropy(scores, own) + f.cross_entropy(scores.T, own)) / 2

    found = evaluate(source, losses.Contrastive(paired_with="b"), options={"output": "a"}, x=x, z=z)
    assert_matches(found, clip, x, z)


COMPLEMENT = """m (float[n,1] x) => (float[n,2] y) {
    p = Sigmoid(x) one = Constant<value = float {1}>() q = Sub(one, p)
    y = Concat<axis = 1>(q, p) }"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "loss", "x", "target", "reference"),
    [
        (model("n,5", "Softmax"), "cross_entropy", normal(4, 5), labels(4), CASES["rows"][-1]),
        (
            model("n,5", "Softmax", opset=11),
            "cross_entropy",
            normal(4, 5),
            labels(4),
            CASES["rows"][-1],
        ),
        (
            model("n,1", "Sigmoid"),
            "bce_with_logits",
            normal(4, 1),
            np.float32([[0], [1], [1], [0]]),
            lambda f, x, t: f.binary_cross_entropy_with_logits(x, t),
        ),
        (
            parse(COMPLEMENT),
            "cross_entropy",
            normal(4, 1),
            np.array([0, 1, 1, 0]),
            lambda f, x, t: f.binary_cross_entropy_with_logits(x[:, 0], t.float()),
        ),
    ],
    ids=["softmax", "old_softmax", "sigmoid", "two_columns_of_one_sigmoid"],
)
def test_probabilities_train_on_their_logits(source, loss, x, target, reference, caplog):
    x = 300 * x  # where the probabilities themselves are 0 or 1
    with caplog.at_level(logging.INFO, "ortgrad"):
        assert_matches(evaluate(source, loss, x=x, target=target), reference, x, target)
    assert "logits" in caplog.text


@pytest.mark.parametrize("transform", ["SOFTMAX", "LOGISTIC"])
def test_a_scikit_learn_classifier_trains_on_its_logits(transform):
    source = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        m (float[n,1] x) => (int64[n] label, float[n,2] p) {{
            label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints = [0, 1],
                coefficients = [-1.0, 1.0], intercepts = [0.0, 0.0],
                post_transform = "{transform}">(x)
            p = ai.onnx.ml.Normalizer<norm = "L1">(scores) }}""")
    found = evaluate(source, "cross_entropy", x=np.float32([[400]]), target=np.array([0]))
    slope = 2 if transform == "SOFTMAX" else 1
    assert (found["loss"], found["d_x"].item()) == pytest.approx((400 * slope, slope))


def test_weight_and_accuracy_count_only_real_labels():
    x, target = np.eye(5, dtype=np.float32)[[0, 1, 2, 3]], np.array([0, -100, 2, 4])
    x[1, 0] = -np.inf
    found = evaluate(model("n,5"), losses.CrossEntropy(weight=WEIGHT), x=x, target=target)
    assert (found["weight"], found["accuracy"]) == pytest.approx((4.5, 2 / 3))
    assert np.isfinite(found["loss"]) and not found["d_x"][1].any()


def test_a_batch_without_labels_has_no_loss():
    found = evaluate(model("n,5"), "cross_entropy", x=normal(2, 5), target=np.full(2, -100))
    assert found["loss"] == found["weight"] == 0 and not found["d_x"].any()


def test_a_language_models_loss_passes_over_its_logits_four_times():
    graph = load(model("n,t,50257"))
    step = with_gradients(graph, attach(graph, "causal_lm"), ["x"], metrics=False)
    inferred = onnx.shape_inference.infer_shapes(step).graph
    shapes = {
        v.name: v.type.tensor_type.shape.dim for v in (*inferred.value_info, *inferred.output)
    }
    large = [
        n.op_type for n in inferred.node if 50257 in (d.dim_value for d in shapes[n.output[0]])
    ]
    assert large == ["LogSoftmax", "Exp", "Mul", "ScatterElements"]


def test_a_classifiers_loss_is_a_few_nodes_and_reads_no_shape():
    graph = load(model("n,10"))
    found = operators(with_gradients(graph, attach(graph, "cross_entropy"), ["x"], metrics=False))
    assert len(found) <= 20 and "Shape" not in found


def test_a_target_of_another_length_fails_rather_than_broadcasts():
    with pytest.raises(Exception, match="Reshape"):
        evaluate(model("n,t"), "mse", x=normal(2, 3), target=normal(2, 1))


def test_a_function_takes_outputs_inputs_parameters_and_targets_by_name():
    w, x, goal, importance = normal(3), normal(4, 3), normal(4, 3, seed=1), normal(4)
    source = parse("m (float[n,3] x) => (float[n,3] y) { y = Mul(x, w) }", w=w)

    def loss(y, x, goal, parameters, importance=losses.Target(shape=["n"]), strength=0.5):  # noqa: B008
        return (((y - goal) * x).sum(1) * importance).sum() + strength * parameters["w"].sum()

    found = evaluate(source, loss, ["w"], x=x, goal=goal, importance=importance)
    weighted = x * importance[:, None]
    assert found["loss"] == pytest.approx(((x * w - goal) * weighted).sum() + w.sum() / 2, rel=1e-5)
    np.testing.assert_allclose(found["d_w"], (x * weighted).sum(0) + 0.5, rtol=1e-5)
    assert found["weight"] == 4


def test_a_function_may_call_our_losses_and_leaves_out_padding():
    def loss(output, target=losses.Target("int64")):  # noqa: B008
        return 2 * losses.CrossEntropy()(output, target)

    x, target = normal(3, 5), np.array([1, 4, 0])
    found = evaluate(model("3,5"), loss, rows=2, x=x, target=target)
    assert found["loss"] == pytest.approx(-2 * np.log(softmax(x)[[0, 1], [1, 4]]).mean())


def test_the_rows_of_a_recurrent_state_lie_along_its_second_axis():
    x, state, target = normal(3, 5), normal(2, 3, 5, seed=1), normal(2, 3, 5, seed=2)
    source = parse("m (float[n,5] x, float[2,n,5] state) => (y) { y = Add(state, x) }")
    found = evaluate(source, "mse", rows=2, x=x, state=state, target=target)
    assert found["loss"] == pytest.approx(((state + x - target)[:, :2] ** 2).mean())
    assert (
        attach(graph := load(source), "mse").targets["target"].tensor.shape[1] == graph.batch_size
    )


@pytest.mark.parametrize("first", ["4", "t"])
def test_a_fixed_batch_along_the_second_axis_is_not_cut_along_the_first(first):
    source = parse(f"m (float[2,5] x, float[{first},2,5] state) => (y) {{ y = Add(state, x) }}")
    with pytest.raises(OrtgradError, match="first axis is not the batch"):
        attach(load(source), "mse", rows=ROWS)


def test_a_function_may_hold_a_gradient_and_need_no_target():
    w, x = np.float32([1.5]), normal(4, 1)
    source = parse("m (float[4,1] x) => (float[4,1] u) { z = Mul(x, w) u = Sin(z) }", w=w)
    found = evaluate(source, lambda u, x: ortgrad.grad(u, x), ["w"], rows=3, x=x)
    z = w * x[:3]
    assert found["loss"] == pytest.approx((w * np.cos(z)).mean(), rel=1e-5)
    assert found["d_w"] == pytest.approx((np.cos(z) - z * np.sin(z)).mean(), rel=1e-5)


def test_a_loss_may_be_an_onnx_file(tmp_path):
    text = "l (float[n,3] guess, float[n,3] target) => (float[n,3] l) "
    loss = parse(text + "{ d = Sub(guess, target) l = Mul(d, w) }", w=normal(3))
    onnx.save(loss, tmp_path / "loss.onnx")
    x, target = normal(4, 3), normal(4, 3, seed=1)
    found = evaluate(model("n,3"), str(tmp_path / "loss.onnx"), x=x, target=target)
    assert found["loss"] == pytest.approx(((x - target) * normal(3)).mean(), rel=1e-5)
    np.testing.assert_allclose(found["d_x"], np.tile(normal(3) / 12, (4, 1)), rtol=1e-5)


def test_a_loss_may_be_an_output_of_the_model():
    source = parse("m (float[4] x) => (float cost) { cost = ReduceSumSquare<keepdims = 0>(x) }")
    np.testing.assert_allclose(evaluate(source, "cost", x=normal(4))["d_x"], 2 * normal(4))
    with pytest.raises(OrtgradError, match="cannot leave out the rows"):
        attach(load(source), "cost", rows=ROWS)


TWO_OUTPUTS = parse("m (float[n,5] x) => (float[n,5] a, float[n,5] b) { a = Neg(x) b = Abs(x) }")
TAKEN = parse("m (float[n,5] target) => (float[n,5] y) { y = Neg(target) }")


@pytest.mark.parametrize(
    ("source", "loss", "message"),
    [
        (model("n,5"), "cross_entopy", 'Did you mean "cross_entropy"'),
        (model("n,5"), 3, "A loss is a name"),
        (model("n,1"), "cross_entropy", "use bce_with_logits"),
        (model("n,5"), "causal_lm", r"\[batch, tokens, vocabulary\]"),
        (model("n,5", "Softmax"), "bce_with_logits", "Use cross_entropy"),
        (model("n,5,h,w"), "contrastive", "Pool it"),
        (model("n,5"), losses.CrossEntropy(weight=[1, 2]), "5 numbers long"),
        (TWO_OUTPUTS, "mse", '"a" and "b"'),
        (TAKEN, "mse", "another name"),
        (model("n,1"), lambda y, target: y.squeeze(1) - target, "every row with every other"),
        (model("n,5"), lambda y, target: losses.CrossEntropy()(y, target), 'Target."int64"'),
        (model("n,5"), lambda guess, target: guess - target, "No parameter"),
        (model("n,5"), lambda y: 1.0, "one float tensor"),
        (model("n,5"), lambda y: op.ArgMax(y), "one float tensor"),
        (model("n,5"), lambda y: y.numpy(), "raised AttributeError"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused(source, loss, message):
    with pytest.raises(OrtgradError, match=message):
        attach(load(source), loss)
