"""The oracle is the model itself, run with one row changed and with each row alone."""

import numpy as np
import pytest

import ortgrad
from models.zoo import ARCHITECTURES
from ortgrad import OrtgradError, losses, op
from ortgrad.autodiff.interaction import refuse_interacting_rows
from ortgrad.graph.normalize import load
from tests.graphs import normal, parse
from tests.oracle import session
from tests.trainer.common import assert_same, trainer

X = normal(4, 4, 4)  # equal sizes let the rows land anywhere
CONSTANTS = {
    **{f"at{i}": np.array([i]) for i in range(3)},
    **{f"just{i}": np.array(i) for i in range(3)},
    "rest": np.array([-1]),
    "four": np.array([4]),
    "before": np.array([-(2**62)]),
    "shift": np.array([1, -1]),
    "order": np.array([0, 0, 0, 0]),
    "w": normal(4, 4, seed=1),
    "cell": normal(1, 4, 4, seed=2),
    "kernel": normal(4, 4, 3),
    "one": np.ones((), "f"),
}
SIZES = "n = Shape<end=1>(x)  count = Squeeze(n, at0)  numbers = Range(just0, count, just1)"


def branch(body):
    return f"branch () => (float[?, ?, ?] r) {{ {body} }}"


def looping(body, inputs="int64 i, bool go, float[?, ?, ?] s", going="on = Identity(go)"):
    return f"body ({inputs}) => (bool on, float[?, ?, ?] r) {{ {going}  {body} }}"


# Each makes $y of $x, both with three axes. A and B are two of those, and P is an order of them.
LAYERS = [
    "$y = Transpose<perm=P>($x)",
    "$t = Transpose<perm=P>($x)  $y = Add($x, $t)",
    "$t = Transpose<perm=P>($x)  $s = Shape($x)  $y = Reshape($t, $s)",
    "$s = Shape($x)  $f = Flatten<axis=A>($x)  $m = Softmax<axis=-1>($f)  $y = Reshape($m, $s)",
    "$s = Concat<axis=0>(n, four, rest)  $y = Reshape($x, $s)",
    "$s = Concat<axis=0>(four, n, rest)  $y = Reshape($x, $s)",
    "$s = Concat<axis=0>(rest, four, four)  $y = Reshape($x, $s)",
    "$s = Concat<axis=0>(rest, at1, four)  $y = Reshape($x, $s)",
    "$y = Softmax<axis=A>($x)",
    "$y = CumSum($x, justA)",
    "$m = ReduceMean($x, atA)  $y = Sub($x, $m)",
    "$m = ReduceMax<keepdims=0>($x, atA)  $u = Unsqueeze($m, atB)  $y = Mul($x, $u)",
    "$m = ArgMax<axis=A>($x)  $c = Cast<to=1>($m)  $y = Add($x, $c)",
    "$y = MeanVarianceNormalization<axes=[A]>($x)",
    "$y = LayerNormalization<axis=A>($x, one)",
    "$y = LpNormalization<axis=A>($x)",
    "$y = MatMul($x, w)",
    "$y = MatMul(w, $x)",
    "$t = Transpose<perm=P>($x)  $y = MatMul($x, $t)",
    '$y = Einsum<equation="ijk,ilk->ijl">($x, $x)',
    '$y = Einsum<equation="ijk,ljk->ijk">($x, $x)',
    '$y = Einsum<equation="...j,jk->...k">($x, w)',
    "$y = Trilu($x)",
    "$y = AveragePool<kernel_shape=[3], pads=[1, 1]>($x)",
    "$y = Conv<pads=[1, 1]>($x, kernel)",
    "$r = RNN<hidden_size=4>($x, cell, cell)  $y = Squeeze($r, at1)",
    "$y = Slice($x, rest, before, atA, rest)",
    "$y = Slice($x, at0, n, atA)",
    "$f = Slice($x, at0, at1, atA)  $y = Add($x, $f)",
    '$y = Pad($x, shift, "", atA)',
    "$y = Gather<axis=A>($x, order)",
    "$y = Gather<axis=A>($x, numbers)",
    "$u = Unsqueeze(numbers, at1)  $y = GatherND($x, $u)",
    "$u = Unsqueeze(numbers, at1)  $t = Tanh($x)  $y = ScatterND($x, $u, $t)",
    "$i = ArgMax<axis=A>($x)  $g = GatherElements<axis=B>($x, $i)  $y = Add($x, $g)",
    "$y = Concat<axis=A>($x, $x)",
    "$c = Cast<to=1>(n)  $y = Div($x, $c)",
    "$c = Cast<to=1>(numbers)  $y = Add($x, $c)",
    "$s = Shape<start=A>($x)  $z = ConstantOfShape($s)  $y = Add($x, $z)",
    "$s = Shape($x)  $e = Expand(w, $s)  $y = Mul($x, $e)",
    "$q = SplitToSequence<axis=A, keepdims=0>($x)  $y = ConcatFromSequence<axis=B, new_axis=1>($q)",
    "$s = Shape($x)  $l = Gather($s, justA)  $c = Greater($l, just1)  $y = If($c) "
    f"<then_branch={branch('r = Softmax<axis=B>($x)')}, else_branch={branch('r = Neg($x)')}>",
    f'$y = Loop(just2, "", $x) <body={looping("r = Softmax<axis=A>(s)")}>',
    f'$y = Loop(just2, "", $x) <body={looping("t = Transpose<perm=P>(s)  r = Add(t, $x)")}>',
    "$y = Scan($x) <num_scan_inputs=1, scan_input_axes=[A], scan_output_axes=[B], "
    "body=body (float[?, ?] s) => (float[?, ?] r) { r = Softmax<axis=1>(s) }>",
]


def model_of(body):

    return parse(f"g (float[N, 4, 4] x) => (y) {{ {SIZES}  {body} }}", **CONSTANTS)


def random_model(random):
    layers = ["h0y = Identity(x)"]
    for i in range(1, random.integers(2, 5)):
        layer = LAYERS[random.integers(len(LAYERS))].replace("$x", f"h{i - 1}y")
        for before in ("=", "[", "at", "just"):
            layer = layer.replace(f"{before}A", f"{before}{random.integers(3)}")
            layer = layer.replace(f"{before}B", f"{before}{random.integers(3)}")
        layers.append(
            layer.replace("=P", f"={random.permutation(3).tolist()}").replace("$", f"h{i}")
        )
    ending = f"flat = Concat<axis=0>(n, rest)  y = Reshape(h{i}y, flat)"
    return model_of("  ".join([*layers, ending]))


def is_proved(model):
    graph = load(model, None)
    try:
        refuse_interacting_rows([graph.outputs["y"]], {graph.inputs["x"]: 0})
    except OrtgradError:
        return False
    return True


def interacts(run):
    """None, if the model does not run."""
    changed = X.copy()
    changed[1] = normal(4, 4, seed=3)
    try:
        whole, other = (run({"x": x})["y"] for x in (X, changed))
        if not np.allclose(whole[[0, 2, 3]], other[[0, 2, 3]], equal_nan=True):
            return True
        alone = np.concatenate([run({"x": row[None]})["y"] for row in X])
    except Exception:  # the runtime raises one narrower
        return None
    return alone.shape != whole.shape or not np.allclose(alone, whole, 1e-3, 1e-3, equal_nan=True)


# The random models whose rows do not interact, though the analysis cannot prove it.
UNPROVED = [11, 48, 49, 106, 112, 122, 124, 159, 170, 173, 201, 247, 381, 405, 413, 452]


@pytest.mark.slow
def test_no_random_model_whose_rows_interact_passes_and_most_others_do():
    random, proved = np.random.default_rng(0), {True: {}, False: {}}
    for index in range(500):
        model = random_model(random)
        try:
            run = session(model)
        except Exception:  # its shapes do not fit
            continue
        if (truth := interacts(run)) is not None:
            proved[truth][index] = is_proved(model)
            assert not (truth and proved[truth][index]), model.graph
    assert min(map(len, proved.values())) > 100
    assert [index for index, passed in proved[False].items() if not passed] == UNPROVED


@pytest.mark.parametrize(
    "body",
    [
        "y = MeanVarianceNormalization<axes=[0]>(x)",
        'y = Einsum<equation="ijk,ljk->ijk">(x, x)',
        "t = Transpose(x)  s = Shape(x)  y = Reshape(t, s)",
        "t = Transpose(x)  p = AveragePool<kernel_shape=[3], pads=[1, 1]>(t)  y = Transpose(p)",
        "f = Flatten(x)  y = Trilu(f)",
        "i = ArgMax<axis=0>(x)  c = Cast<to=1>(i)  y = Add(x, c)",
        "c = Cast<to=1>(n)  y = Div(x, c)",
        "i = Add(numbers, rest)  y = Gather(x, i)",
        "f = Flatten<axis=2>(x)  k = Mul(numbers, four)  i = Add(k, rest)  y = Gather(f, i)",
    ],
)
def test_a_jacobian_of_each_example_is_refused(body):
    model = model_of(body)
    assert interacts(session(model))
    with pytest.raises(OrtgradError, match="interact in"):
        ortgrad.jacobian(model, "y", "x", per_example=True)


@pytest.mark.parametrize(
    "body",
    [
        # torch.nn.MultiheadAttention puts the rows second, and merges them with either neighbour
        "t = Transpose<perm=[1, 0, 2]>(x)  f = Flatten<axis=2>(t)  h = MatMul(f, w)  "
        "m = Mul(n, at2)  s = Concat<axis=0>(four, m, at2)  r = Reshape(h, s)  "
        "p = Softmax<axis=0>(r)  y = Transpose<perm=[1, 0, 2]>(p)",
        # DeBERTa repeats each head's positions for each row
        "s = Concat<axis=0>(rest, four)  f = Reshape(x, s)  k = Shape<end=1>(f)  m = Div(k, four)  "
        "r = Concat<axis=0>(m, at1)  t = Tile(w, r)  y = Mul(f, t)",
        # x[arange(rows), at], by each of PyTorch's exporters
        "f = Flatten<axis=2>(x)  k = Mul(numbers, four)  i = Add(k, at2)  y = Gather(f, i)",
        "u = Unsqueeze(numbers, at1)  s = Shape(u)  j = Expand(at2, s)  "
        "i = Concat<axis=1>(u, j)  y = GatherND(x, i)",
        # x[x > 1] = 1
        "m = Greater(x, one)  z = NonZero(m)  i = Transpose(z)  s = Shape<end=1>(i)  "
        "u = Expand(one, s)  y = ScatterND(x, i, u)",
    ],
)
def test_what_exporters_write_for_independent_rows_passes(body):
    run = session(model := model_of(body))
    alone = np.concatenate([run({"x": row[None]})["y"] for row in X])
    np.testing.assert_allclose(run({"x": X})["y"], alone, 1e-5, 1e-6)
    assert is_proved(model)


def test_a_jacobian_of_each_example_has_the_closed_form():
    built = ortgrad.jacobian(model_of("y = MatMul(x, w)"), "y", "x", per_example=True)
    found = session(built.model)({"x": X})[built.grads["x"]]
    expected = np.einsum("ik,lj->ijkl", np.eye(4), CONSTANTS["w"])
    np.testing.assert_allclose(found, [expected] * 4, atol=1e-6)


def test_an_unknown_operator_is_refused_unless_the_model_takes_one_row():
    assert not is_proved(parse("g (float[N, 4] x) => (float[N, 4] y) { y = my.Warp(x) }"))
    assert is_proved(parse("g (float[1, 4] x) => (float[1, 4] y) { y = my.Warp(x) }"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "exporter"),
    [(n, e) for n, a in ARCHITECTURES.items() for e in a.exporters if not a.training],
)
def test_real_architectures_pass(name, exporter):
    graph = load(ARCHITECTURES[name].export(exporter), None)
    refuse_interacting_rows([*graph.outputs.values()], dict.fromkeys(graph.inputs.values(), 0))


LINEAR = parse("g (float[N, 4, 4] x) => (float[N, 4, 4] y) { y = MatMul(x, w) }", w=CONSTANTS["w"])


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, x: ((y - x) ** 2).sum() / (x > -9).sum().astype("float32"),
        lambda y, x: (y[x > -9] ** 2).mean() + 0.1 * abs(y).mean(),
        lambda y, x: (y.reshape(-1, 4) ** 2).sum(1).mean() / 2,
        lambda y, x: losses.CrossEntropy(label_smoothing=0.1)(y, x.argmax(-1)),
        lambda y, x: losses.CausalLM()(y, x.argmax(-1)) + losses.Focal()(y, x.argmax(-1)),
        lambda y, x: losses.KLDivergence()(y, x) + losses.BCEWithLogits()(y, op.Sigmoid(x)),
        lambda y, x: losses.CTC()(y, x[:, :2, 1:].argmax(-1) + 1),
        lambda y, x, parameters: losses.Huber()(y, x) + (parameters["w"] ** 2).sum(),
        lambda y, x: (ortgrad.grad((y**2).sum(), x) ** 2).mean(),
    ],
)
def test_a_loss_may_be_a_weighted_sum_of_the_rows(loss):
    with trainer(LINEAR, loss, kernels="portable") as made:
        mean = {name: g.mean(0) for name, g in made.per_example_gradients({"x": X}).items()}
        assert_same(mean, made.gradients({"x": X}), 1e-4)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: op.Sqrt((y**2).mean()),
        lambda y: (y**2).mean() - y.mean() * y.mean(),
        lambda y: y.max(),
        lambda y: (y * y.sum()).mean(),
        lambda y, x: ((y - x.mean(0)) ** 2).mean(),
        lambda y, x: ((y / abs(x).sum()) ** 2).mean(),
        lambda y: y.sum() / abs(y).sum(),
    ],
)
def test_any_other_loss_of_the_whole_batch_is_refused(loss):
    with trainer(LINEAR, loss, kernels="portable") as made:
        each = [made.gradients({"x": row[None]})["w"] for row in X]
        assert not np.allclose(np.mean(each, 0), made.gradients({"x": X})["w"], 1e-2)
        with pytest.raises(OrtgradError, match="interact in"):
            made.per_example_gradients({"x": X})


def test_a_teacher_whose_rows_interact_is_refused():
    teacher = parse("g (float[N, 4, 4] x) => (float[N, 4, 4] y) { y = Softmax<axis=0>(x) }")
    with (
        trainer(LINEAR, "mse", teacher=teacher, kernels="portable") as made,
        pytest.raises(OrtgradError, match=r"interact in .*Softmax"),
    ):
        made.per_example_gradients({"x": X})
