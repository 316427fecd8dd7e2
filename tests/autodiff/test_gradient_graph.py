import gc
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from models import mlp
from ortgrad import OrtgradError, gradient_graph
from ortgrad.autodiff import gradient_graph as module
from tests.graphs import gradients, normal, operators, parse
from tests.oracle import assert_gradients, session

W, V, X, DY = normal(4, 3), normal(4, 2), normal(5, 4), normal(5, 3)
HEADS = parse(
    """m (float[n, 4] x, float[k] idle) => (float[n, 3] y, float[n, 2] aux, int64[n, 1] label) {
        z = MatMul(x, w)  y = Sin(z)  aux = MatMul(x, v)  label = ArgMax<axis = 1>(y)
    }""",
    w=W,
    v=V,
)
FEED = {"x": X, "idle": normal(7)}
DZ = DY * np.cos(X @ W)


def names(values):
    return [value.name for value in values]


def test_defaults_order_and_metadata():
    built = gradient_graph(HEADS)
    assert built.seeds == {"y": "y_grad", "aux": "aux_grad"}
    assert built.grads == {"w": "w_grad", "v": "v_grad"}
    graph = built.model.graph
    assert names(graph.input) == ["x", "idle", "y_grad", "aux_grad"]
    assert names(graph.output) == ["y", "aux", "label", "w_grad", "v_grad"]
    assert {"w", "v"} <= set(names(graph.initializer))
    metadata = {entry.key: json.loads(entry.value) for entry in built.model.metadata_props}
    assert (metadata["ortgrad.seeds"], metadata["ortgrad.grads"]) == (built.seeds, built.grads)
    assert (built.model.ir_version, built.model.opset_import[0].version) == (10, 21)
    onnx.checker.check_model(built.model, full_check=True)


def test_inputs_weights_and_inner_tensors():
    grads = gradients(gradient_graph(HEADS, "y", ["x", "w", "z", "y"]), FEED, y=DY)
    for name, value in {"x": DZ @ W.T, "w": X.T @ DZ, "z": DZ, "y": DY}.items():
        assert_allclose(grads[name], value, atol=1e-5)


def test_an_inner_tensor_summed_with_ones():
    built = gradient_graph(HEADS, "z", "w", seed_with_ones=True)
    assert built.seeds == {}
    assert_allclose(gradients(built, FEED)["w"], X.T @ np.ones((5, 3)), atol=1e-5)


def test_what_nothing_reaches_is_zeros_or_none():
    full, lean = (
        gradient_graph(HEADS, "y", ["w", "v", "idle"], materialize_grads=flag)
        for flag in (True, False)
    )
    zeros, nones = gradients(full, FEED, y=DY), gradients(lean, FEED, y=DY)
    assert_array_equal(zeros["v"], np.zeros_like(V), strict=True)
    assert_array_equal(zeros["idle"], np.zeros(7, np.float32), strict=True)
    assert lean.grads == {"w": "w_grad", "v": None, "idle": None}
    assert_array_equal(nones["w"], zeros["w"])
    alone = gradient_graph(HEADS, "y", "w")
    assert operators(lean.model) == operators(alone.model)


def test_stop_blocks_what_comes_before_it_and_no_other_path():
    model = parse("m (float[3] x) => (y) { s = Sin(x)  y = Mul(s, x) }")
    x = normal(3)
    built = gradient_graph(model, wrt=["x", "s"], stop="s", seed_with_ones=True)
    grads = gradients(built, {"x": x})
    assert_allclose(grads["x"], np.sin(x), rtol=1e-5)
    assert_allclose(grads["s"], x)


def test_names_exact_before_globs_and_made_unique():
    model = parse(
        'm (float[2] "a*", float[2] ab, float[2] y_grad) => (y) { y = Sum("a*", ab, y_grad) }'
    )
    assert list(gradient_graph(model, wrt="a*").grads) == ["a*"]
    built = gradient_graph(model, wrt="a?")
    assert list(built.grads) == ["a*", "ab"]
    assert built.seeds == {"y": "y_grad_1"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"of": "auks"}, 'Did you mean "aux"'),
        ({"wrt": "idel"}, 'Did you mean "idle"'),
        ({"stop": "zz"}, 'Did you mean "z"'),
        ({"of": "label"}, "has no gradient"),
        ({"wrt": []}, "Name an input or a weight"),
        ({"order": 9}, "from 1 to 8"),
        ({"target": "gpu"}, "Unknown target"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(OrtgradError, match=message):
        gradient_graph(HEADS, **options)


def test_weights_as_inputs():
    built = gradient_graph(HEADS, "y", "w", weights_as_inputs=True)
    assert names(built.model.graph.input) == ["x", "idle", "y_grad", "w", "v"]
    grads = gradients(built, FEED | {"w": 0 * W, "v": V}, y=DY)
    assert_allclose(grads["w"], X.T @ DY, atol=1e-5)


def test_every_form_of_model_gives_one_result_and_is_left_unchanged(tmp_path):
    data, path = HEADS.SerializeToString(), tmp_path / "model.onnx"
    path.write_bytes(data)
    loaded = ir.load(path)
    before = ir.to_proto(loaded)
    results = [gradient_graph(m).model for m in (HEADS, data, path, str(path), loaded)]
    assert all(result == results[0] for result in results)
    assert HEADS.SerializeToString() == path.read_bytes() == data
    assert ir.to_proto(loaded) == before
    gradient_graph(path).save(tmp_path / "gradient.onnx")
    assert onnx.load(tmp_path / "gradient.onnx") == results[0]


def test_threads_share_a_model_and_keep_their_own_rules():
    model = ir.from_proto(mlp.build())

    def build(factor):
        return gradient_graph(model, rules={"Relu": lambda ctx, dy: dy * factor}).model

    factors = [2.0, 3.0, 4.0, 5.0] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build, factors)) == list(map(build, factors))


def test_weights_are_not_copied_while_building():
    weight = np.zeros((2048, 2048), np.float32)
    model = ir.from_proto(parse("m (float[n, 2048] x) => (y) { y = MatMul(x, w) }", w=weight[:1]))
    model.graph.initializers["w"].const_value = ir.Tensor(weight, name="w")
    gradient_graph(HEADS)  # imports and caches
    tracemalloc.start()
    written = gradient_graph(model, wrt=["x", "w"], order=2).to_ir()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 8
    assert np.shares_memory(written.graph.initializers["w"].const_value.numpy(), weight)


@pytest.mark.parametrize(
    "parts",
    [
        "a = Slice(x, zero, two, one)  b = Slice(x, two, end, one)",
        "a = Gather<axis = 1>(x, first)  b = Gather<axis = 1>(x, second)",
    ],
    ids=["slices", "gathers"],
)
def test_parts_that_tile_a_tensor_are_concatenated(parts):
    indices = {"zero": [0], "one": [1], "two": [2], "end": [2**62], "first": 0, "second": -1}
    width = 4 if "Slice" in parts else 2
    model = parse(
        f"m (float[n, {width}] x) => (float[] y) {{ {parts}  y = Mul(a, b) }}",
        **{name: np.array(value) for name, value in indices.items() if name in parts},
    )
    built = gradient_graph(model, wrt="x")
    assert "Concat" in operators(built.model)
    assert not {"Add", "Pad", "Expand", "ScatterElements"} & set(operators(built.model))
    assert_gradients(model, {"x": normal(3, width)})


def test_a_chain_deeper_than_pythons_stack():
    body = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(1501))
    built = gradient_graph(parse(f"m (float[2] t0) => (t1501) {{ {body} }}"), wrt="t0")
    assert_array_equal(gradients(built, {"t0": X[0, :2]}, t1501=X[1, :2])["t0"], -X[1, :2])


def test_a_gradient_graph_is_valid_input_also_by_its_seeds():
    first = gradient_graph(HEADS, "y", "x")
    assert gradient_graph(first, "x_grad").grads.keys() == {"w", "v"}
    second = gradient_graph(first, "x_grad", "y_grad")
    grads = gradients(second, FEED | {"y_grad": DY}, x_grad=X)
    assert_allclose(grads["y_grad"], X @ W * np.cos(X @ W), atol=1e-5)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_order_with_ones_gives_the_closed_form(order):
    model = parse("m (double[3] x) => (y) { y = Sin(x) }")
    x = normal(3, dtype=np.float64)
    built = gradient_graph(model, wrt="x", order=order, seed_with_ones=True)
    assert_allclose(gradients(built, {"x": x})["x"], np.sin(x + order * np.pi / 2), atol=1e-12)


@pytest.mark.parametrize("materialize", [True, False])
def test_orders_past_the_last_that_is_not_zero(materialize):
    model = parse("m (float[2] x) => (y) { y = Neg(x) }")
    options = {"seed_with_ones": True, "materialize_grads": materialize}
    gradient = gradients(gradient_graph(model, wrt="x", order=3, **options), {"x": X[0, :2]})["x"]
    assert list(gradient) == [0, 0] if materialize else gradient is None


def test_a_graph_that_grows_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(module, "MAX_NODES_TO_REPEAT", 20)
    with pytest.raises(OrtgradError, match="Ask for a lower order"):
        gradient_graph(HEADS, order=8)


@pytest.mark.slow
@pytest.mark.parametrize("order", [3, 4])
def test_high_derivatives_equal_pytorchs(order):
    import torch

    model = parse(
        """m (double[b, n, 4] x, double[4, 3] w, double[k, 3] z) => (y) {
            p = MatMul(x, w)  s = Add(p, z)  y = Sigmoid(s)
        }"""
    )
    shapes = {"x": (2, 5, 4), "w": (4, 3), "z": (1, 3)}
    feed = {name: normal(*shape, dtype=np.float64) for name, shape in shapes.items()}
    x, w, z = leaves = [torch.tensor(value, requires_grad=True) for value in feed.values()]
    built = gradient_graph(model, wrt=list(shapes), order=order)
    seed_names, results = iter(built.seeds.values()), [torch.sigmoid(x @ w + z)]
    for level in range(order):
        seeds = [normal(*r.shape, seed=level + 1, dtype=np.float64) for r in results]
        feed |= {next(seed_names): seed for seed in seeds}
        results = torch.autograd.grad(
            results, leaves, list(map(torch.tensor, seeds)), create_graph=True
        )
    outputs = session(built.model)(feed)
    for name, result in zip(shapes, results, strict=True):
        assert_allclose(outputs[built.grads[name]], result.detach(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_a_failed_build_leaves_the_cycle_collector_as_it_was(switch):
    switch()
    try:
        with pytest.raises(OrtgradError):
            gradient_graph(b"")
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()
