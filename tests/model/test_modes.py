"""Dropout's masks and BatchNormalization's statistics."""

import itertools

import numpy as np
import pytest

from gradient_builders.core import DataType, Spec, placeholder
from ortgrad import OrtgradError
from ortgrad.graph.normalize import load
from ortgrad.losses.attach import attach
from ortgrad.model.export import with_weights
from ortgrad.model.modes import inference_mode, training_mode
from tests.evaluation import built, predict, with_gradients
from tests.graphs import normal, operators, parse
from tests.oracle import session

SEED, STEP = (placeholder(Spec(DataType.INT64, ()), name) for name in ("seed", "step"))
RATE = 0.3
SETTINGS = {"rate": np.array(RATE, np.float32), "on": np.array(True)}


def dropouts(shape="n,m", flag=", on"):
    return parse(
        f"m (float[{shape}] x) => (float[{shape}] a, float[{shape}] b) "
        f"{{ a = Dropout(x, rate{flag}) b = Dropout(x, rate{flag}) }}",
        **SETTINGS,
    )


def runner(source, **options):
    graph, updates = training_mode(load(source), seed=SEED, step=STEP, **options)
    updates = {f"{name}.next": y for name, y in updates.items()}
    run = session(built(graph, {**graph.outputs, **updates}, SEED, STEP))
    return lambda x, seed=0, step=0: run({"x": x, "seed": np.array(seed), "step": np.array(step)})


def deviations(kept, share):
    """How many standard deviations the share of `kept` is from what chance would give."""
    return abs(kept.mean() - share) / np.sqrt(share * (1 - share) / kept.size)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [("n,m", (400, 500)), ("n", (200_000,)), ("n,50,8,4", (125, 50, 8, 4)), ("n,1", (200_000, 1))],
)
def test_masks_are_independent_across_nodes_steps_seeds_and_positions(declared, shape):
    run, ones = runner(dropouts(declared)), np.ones(shape, np.float32)
    first = run(ones)
    np.testing.assert_allclose(np.unique(first["a"]), [0, 1 / (1 - RATE)], rtol=1e-6)
    np.testing.assert_array_equal(run(ones)["a"], first["a"])
    results = first["a"], first["b"], run(ones, step=1)["a"], run(ones, seed=1)["a"]
    masks = [y > 0 for y in results]
    masks += [np.roll(masks[0], 1, axis) for axis, size in enumerate(shape) if size > 1]
    for count in (1, 2, 3):
        for group in itertools.combinations(masks, count):
            assert deviations(np.all(group, axis=0), (1 - RATE) ** count) < 4.5


def test_rows_and_columns_of_a_mask_are_as_unlike_as_random_ones():
    kept = runner(dropouts())(np.ones((500, 500), np.float32))["a"] > 0
    for vectors in (kept, kept.T):
        assert vectors.mean(1).var() == pytest.approx(RATE * (1 - RATE) / 500, rel=0.25)
        correlations = np.corrcoef(vectors)[np.triu_indices(500, 1)] * np.sqrt(500)
        assert correlations.std() == pytest.approx(1, rel=0.02) and abs(correlations).max() < 5.5


def test_the_gradient_uses_the_same_mask():
    graph, _ = training_mode(load(dropouts()), seed=SEED, step=STEP)
    step = with_gradients(graph, attach(graph, lambda a: (a * a).sum() / 2), ["x"], SEED, STEP)
    x = normal(4, 6)
    found = session(step)({"x": x, "seed": np.array(0), "step": np.array(0)})
    np.testing.assert_allclose(found["d_x"], runner(dropouts())(x)["a"] / (1 - RATE), rtol=1e-6)
    assert "Dropout" not in operators(step)


@pytest.mark.parametrize(
    ("flag", "dropout", "drops"),
    [(", on", None, True), (", on", False, False), ("", None, False), ("", True, True)],
)
def test_dropout_follows_the_export_unless_told(flag, dropout, drops):
    y = runner(dropouts(flag=flag), dropout=dropout)(np.ones((8, 8), np.float32))["a"]
    assert (y != 1).all() if drops else (y == 1).all()


@pytest.mark.parametrize(
    "node",
    [
        "y = Scan<num_scan_inputs = 1, body = b (float[m] r) => (float[m] o) "
        "{ o = Dropout(r, rate, on) }>(x)",
        "y = Loop<body = b (int64 i, bool c) => (bool d, float[m] o) "
        "{ d = Identity(c) r = Gather(x, i) o = Dropout(r, rate, on) }>(two, on)",
    ],
    ids=["Scan", "Loop"],
)
def test_each_iteration_draws_its_own_mask(node):
    source = parse(f"m (float[2,m] x) => (float[2,m] y) {{ {node} }}", two=np.array(2), **SETTINGS)
    kept = runner(source)(np.ones((2, 10_000), np.float32))["y"] > 0
    assert deviations(kept.all(0), (1 - RATE) ** 2) < 4


STATISTICS = {"mean": normal(3, seed=1), "var": 1 + normal(3, seed=2) ** 2}
AFFINE = {"scale": normal(3, seed=3), "shift": normal(3, seed=4)}


def batch_norm(is_training, calls=1, opset=21):
    flag = ", training_mode = 1" if is_training and opset > 13 else ""
    extras = ("m", "v") if opset > 13 else ("m", "v", "saved_m", "saved_v")
    names = ["x", *(f"h{i}" for i in range(calls - 1)), "y"]
    nodes = (
        f"{', '.join([y, *(y + extra for extra in extras if is_training)])} = "
        f"BatchNormalization<momentum = 0.8, epsilon = 0.01{flag}>({x}, scale, shift, mean, var)"
        for x, y in itertools.pairwise(names)
    )
    text = f"m (float[n,3,t] x) => (float[n,3,t] y) {{ {' '.join(nodes)} }}"
    return parse(text, opset, **STATISTICS, **AFFINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exported_training", "mode", "calls", "updates"),
    [
        (True, "auto", 1, True),
        (False, "auto", 1, False),
        (False, "update", 2, True),
        (True, "frozen", 1, False),
    ],
)
def test_batch_norm_is_pytorchs(exported_training, mode, calls, updates):
    import torch

    x = 2 + normal(2, 3, 4)
    found = runner(batch_norm(exported_training, calls), batch_norm=mode)(x)
    y, mean, var, *affine = map(torch.tensor, (x, *STATISTICS.values(), *AFFINE.values()))
    for _ in range(calls):
        y = torch.nn.functional.batch_norm(y, mean, var, *affine, updates, 0.2, 0.01)
    expected = {"y": y} | ({"mean.next": mean, "var.next": var} if updates else {})
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("opset", [11, 21])
def test_inference_and_export_use_the_running_statistics(opset):
    x, graph = normal(2, 3, 4), load(batch_norm(True, opset=opset))
    mean, var, scale, shift = (w[:, None] for w in (*STATISTICS.values(), *AFFINE.values()))
    expected = (x - mean) / np.sqrt(var + 0.01) * scale + shift
    for model in (built(graph, inference_mode(graph).outputs), with_weights(graph, {})):
        np.testing.assert_allclose(predict(model, {"x": x}), expected, rtol=1e-5, atol=1e-6)


def test_inference_and_export_drop_nothing():
    x, graph = normal(4, 6), load(dropouts())
    for model in (built(graph, inference_mode(graph).outputs), with_weights(graph, {})):
        np.testing.assert_array_equal(predict(model, {"x": x}), x)


@pytest.mark.parametrize("mode", ["auto", "update", "frozen"])
@pytest.mark.parametrize("outputs", ["y", "y, m2, v2"])
def test_a_layer_without_running_statistics_always_takes_the_batchs(outputs, mode):
    """As PyTorch exports `track_running_stats=False`, and BiT's standardised weights."""
    text = f"""m (float[n,3] x) => (float[n,3] y) {{
        m = ReduceMean<keepdims = 0>(x, rows)  centred = Sub(x, m)  squares = Mul(centred, centred)
        v = ReduceMean<keepdims = 0>(squares, rows)
        {outputs} = BatchNormalization<training_mode = {int(outputs != "y")}>(x, scale, shift, m, v)
    }}"""
    x, model = normal(5, 3), parse(text, rows=np.array([0]), **AFFINE)
    expected = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * AFFINE["scale"] + AFFINE["shift"]
    found, graph = runner(model, batch_norm=mode)(x), load(model)
    assert found.keys() == {"y"}
    np.testing.assert_allclose(found["y"], expected, rtol=1e-5, atol=1e-6)
    exported = predict(with_weights(graph, {}), {"x": x})
    np.testing.assert_allclose(exported, expected, rtol=1e-5, atol=1e-6)


def test_statistics_that_are_computed_cannot_be_updated():
    text = "m (float[n,3] x) => (float[n,3] y) { v = Abs(w) y = BatchNormalization(x, w, w, w, v) }"
    with pytest.raises(OrtgradError, match='batch_norm="frozen"'):
        runner(parse(text, w=normal(3)), batch_norm="update")
