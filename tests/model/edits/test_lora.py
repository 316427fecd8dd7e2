"""LoRA equals the same layer with `W + alpha / rank * A @ B`, however it is exported."""

import json

import numpy as np
import pytest
import safetensors.numpy

import ortgrad
from models import mlp
from ortgrad import Head, LoRA, OrtgradError
from ortgrad.graph.serde import to_proto
from ortgrad.model.edits import Edits, load_edited
from ortgrad.model.parameters import find_parameters
from ortgrad.trainer.adapters import export_adapter
from tests.evaluation import built, predict
from tests.graphs import gradients, normal, operators, parse

LORA = LoRA(rank=2, alpha=6)


def layer(body, x, opset=17, **weights):
    sizes = ",".join(map(str, x.shape))
    anything = ",".join("?" * x.ndim)
    return parse(f"m (float[{sizes}] x) => (float[{anything}] y) {{ {body} }}", opset, **weights)


def trained(graph):
    return {n: normal(*graph.tensors[n].shape, seed=7) for n in find_parameters(graph)}


def assert_adapters_turn_off(edited, source, feed):
    edited.assign_frozen(trained(edited.graph))
    views = edited.inference(), edited.inference(adapters=False)
    on, off = (predict(built(view, view.outputs), feed) for view in views)
    np.testing.assert_allclose(off, predict(source, feed), rtol=1e-5, atol=1e-5)
    assert abs(on - off).max() > 0.1


def grouped(a, b):
    halves = zip(np.split(a, 2), np.split(b, 2), strict=True)
    return np.concatenate([np.einsum("or,rihw->oihw", up[..., 0, 0], down) for down, up in halves])


@pytest.mark.parametrize(
    ("body", "x", "w", "change"),
    [
        ("y = MatMul(x, w)", normal(2, 3, 4), normal(4, 5), np.matmul),
        ("t = Transpose(w) y = MatMul(x, t)", normal(3, 4), normal(5, 4), lambda a, b: (a @ b).T),
        ("h = MatMul(x, w) y = MatMul(h, w)", normal(3, 4), normal(4, 4, seed=1), np.matmul),
        (
            "y = Gemm<alpha = 0.5, transA = 1, transB = 1>(x, w)",
            normal(4, 3),
            normal(5, 4),
            lambda a, b: (a @ b).T,
        ),
        (
            "y = Conv<group = 2, pads = [1, 0, 1, 0], strides = [2, 1]>(x, w)",
            normal(2, 4, 5, 5),
            normal(6, 2, 3, 2),
            grouped,
        ),
    ],
    ids=["MatMul", "transposed", "called_twice", "Gemm", "Conv"],
)
@pytest.mark.parametrize("opset", [11, 21])
def test_a_layer_merged_and_not(body, x, w, change, opset):
    source = layer(body, x, opset, w=w)
    edited, feed = load_edited(source, Edits(lora=LORA)), {"x": x}
    np.testing.assert_array_equal(predict(edited.exported({}), feed), predict(source, feed))

    weights = trained(edited.graph)
    assert list(weights) == ["w.lora_A", "w.lora_B"]
    expected = predict(layer(body, x, opset, w=w + 3 * change(*weights.values())), feed)
    for merge in (False, True):
        model = to_proto(edited.exported(weights, merge_lora=merge))
        np.testing.assert_allclose(predict(model, feed), expected, rtol=1e-4, atol=1e-4)
    assert set(operators(model)) <= set(operators(source))
    if len(source.graph.node) == 1:
        assert [x.name for x in model.graph.initializer] == ["w"]
    assert_adapters_turn_off(edited, source, feed)


INTEGERS = np.random.default_rng(0).integers(-60, 60, (16, 3)).astype(np.int8)
QUANTIZED = {
    "QDQ": "d = DequantizeLinear(w, scale) y = MatMul(x, d)",
    "MatMulInteger": "q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) "
    "f = Cast<to = 1>(i) both = Mul(s, scale) y = Mul(f, both)",
    "MatMulNBits": "y = com.microsoft.MatMulNBits<K = 16, N = 3, bits = 4, block_size = 16>"
    "(x, packed, scales)",
}


@pytest.mark.parametrize("form", QUANTIZED)
def test_over_a_quantized_layer(form):
    x, stored = normal(2, 16), {"w": INTEGERS, "scale": np.float32(0.02)}
    if form == "MatMulNBits":
        stored = {"packed": INTEGERS[:8].astype(np.uint8).reshape(3, 1, 8), "scales": normal(3)}
    source = layer(QUANTIZED[form], x, **stored)
    source.opset_import.add(domain="com.microsoft", version=1)
    edited = load_edited(source, Edits(lora=LORA))
    weights = trained(edited.graph)
    (name_a, a), (_, b) = weights.items()

    model = edited.exported(weights)
    expected = predict(source, {"x": x}) + 3 * x @ a @ b
    np.testing.assert_allclose(predict(model, {"x": x}), expected, rtol=1e-4, atol=1e-4)
    seed = normal(2, 3)
    found = gradients(ortgrad.gradient_graph(model, wrt=name_a), {"x": x}, y=seed)
    np.testing.assert_allclose(found[name_a], 3 * x.T @ seed @ b.T, rtol=1e-4, atol=1e-5)
    assert_adapters_turn_off(edited, source, {"x": x})


def test_targets_choose_layers_and_the_head_trains_whole():
    edited = load_edited(mlp.build(), Edits(lora=LoRA(targets="fc2*")))
    assert find_parameters(edited.graph) == ["fc2.lora_A", "fc2.lora_B"]
    graph = load_edited(mlp.build(), Edits(lora=LoRA(), head=Head(3))).graph
    assert set(find_parameters(graph)) == {"head.weight", "head.bias", "fc1.lora_A", "fc1.lora_B"}
    with pytest.raises(OrtgradError, match='Did you mean "fc2"'):
        load_edited(mlp.build(), Edits(lora=LoRA(targets="fc3")))


@pytest.fixture
def adapter(tmp_path):
    edited = load_edited(mlp.build(), Edits(lora=LORA, head=Head(3)))
    path, weights = tmp_path / "adapter.safetensors", trained(edited.graph)
    export_adapter(edited, weights, path, "ortgrad", edited.settings)
    return path, edited.exported(weights)


def test_an_adapter_can_be_applied_again(adapter):
    (path, expected), feed = adapter, {"x": normal(2, 64)}
    assert len(safetensors.numpy.load_file(path)) == 4
    again = load_edited(mlp.build(), Edits(lora=path)).exported({})
    np.testing.assert_array_equal(predict(again, feed), predict(expected, feed))


def test_a_wrong_adapter_is_refused(adapter):
    path, _ = adapter
    with safetensors.safe_open(path, "numpy") as file:
        edits = json.loads(file.metadata()["ortgrad.adapter"])
    weights = safetensors.numpy.load_file(path)
    for tensors, changes, message in [
        (weights | {"fc1.lora_A": normal(2, 64)}, {}, "does not fit"),
        (weights, {"version": 3}, "Upgrade ortgrad"),
        (weights, {"lora": None}, "damaged"),
    ]:
        safetensors.numpy.save_file(tensors, path, {"ortgrad.adapter": json.dumps(edits | changes)})
        with pytest.raises(OrtgradError, match=message):
            load_edited(mlp.build(), Edits(lora=path))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(OrtgradError, match="damaged"):
        load_edited(mlp.build(), Edits(lora=path))
