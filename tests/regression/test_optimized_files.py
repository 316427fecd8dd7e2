"""Files that ONNX Runtime's own tools have fused or quantized, against PyTorch's float networks."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortgrad
from models import hub
from models.twin import Twin
from models.zoo import ARCHITECTURES
from tests.oracle import session
from tests.regression.compare import (
    assert_same_gradients,
    random_seed,
)

pytestmark = pytest.mark.slow

# The first weights of MiniLM, whose gradients have passed through every layer.
FIRST = ["embeddings.LayerNorm.weight", "embeddings.LayerNorm.bias"]


def fused_by_a_session(path, destination):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(destination)
    ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return onnx.load(destination)


def operators(model):
    return {node.op_type for node in model.graph.node}


def output_and_gradients(model, inputs, wrt, optimize=True):
    built = ortgrad.gradient_graph(model, wrt=wrt)
    (expected,) = session(model, optimize)(inputs).values()
    ((output, seed),) = built.seeds.items()
    results = session(built.model, optimize)(inputs | {seed: random_seed(expected.shape)})
    return expected, results[output], {name: results[g] for name, g in built.grads.items()}


def cosine(actual, expected):
    a, b = (np.concatenate([g[name].ravel() for name in expected]) for g in (actual, expected))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.fixture(scope="module")
def minilm():
    """Inputs, and PyTorch's gradients of the first weights for them."""
    import torch

    module, inputs = hub.minilm_module(), hub.minilm_inputs(3, 7)
    y = module(**{name: torch.from_numpy(x) for name, x in inputs.items()}).last_hidden_state
    weights = [module.get_parameter(name) for name in FIRST]
    gradients = torch.autograd.grad(y, weights, torch.from_numpy(random_seed(tuple(y.shape))))
    return inputs, {name: g.numpy() for name, g in zip(FIRST, gradients, strict=True)}


def assert_matches(model, inputs, expected):
    original, output, gradients = output_and_gradients(model, inputs, list(expected))
    np.testing.assert_allclose(output, original, rtol=1e-3, atol=1e-4)
    assert_same_gradients(gradients, expected)


def test_minilm_fused_by_a_session(minilm, tmp_path):
    model = fused_by_a_session(hub.minilm_path(), tmp_path / "fused.onnx")
    assert {"BiasGelu", "FusedMatMul", "LayerNormalization"} <= operators(model)
    assert_matches(model, *minilm)


@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_minilm_fused_by_the_transformers_tool(minilm, attention):
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = attention == "MultiHeadAttention"
    model = optimizer.optimize_by_fusion(onnx.load(hub.minilm_path()), "bert", 12, 384, options)
    model.topological_sort()
    assert {attention, "EmbedLayerNormalization", "SkipLayerNormalization"} <= operators(
        model.model
    )
    assert_matches(model.model, *minilm)


def test_published_int8_minilm_points_the_way_of_the_float_one(minilm):
    model = onnx.load(hub.minilm_path("onnx/model_quantized.onnx"))
    assert "MatMulInteger" in operators(model)
    inputs, expected = minilm
    original, output, gradients = output_and_gradients(model, inputs, FIRST)
    np.testing.assert_allclose(output, original, atol=1e-4)
    assert cosine(gradients, expected) > 0.9


def test_four_bit_minilm_points_the_way_of_the_float_one(minilm):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(hub.minilm_path()), block_size=32)
    quantizer.process()
    model = quantizer.model.model
    assert "MatMulNBits" in operators(model)
    inputs, expected = minilm
    original, output, gradients = output_and_gradients(model, inputs, FIRST)
    np.testing.assert_allclose(output, original, atol=1e-4)
    assert cosine(gradients, expected) > 0.8


def test_statically_quantized_resnet_points_the_way_of_the_float_one(tmp_path):
    import torch
    from onnxruntime.quantization import quantize_static

    architecture = ARCHITECTURES["resnet_folded"]
    inputs = architecture.inputs(2, 5)
    ((name, images),) = inputs.items()
    calibration = SimpleNamespace(get_next=[None, inputs].pop)
    quantize_static(
        architecture.export("dynamo"), tmp_path / "q.onnx", calibration, per_channel=True
    )
    model = onnx.load(tmp_path / "q.onnx")
    assert "QuantizeLinear" in operators(model)
    x = torch.tensor(images, requires_grad=True)
    y = architecture.module().eval()(x)
    y.backward(torch.from_numpy(random_seed(tuple(y.shape))))
    # With its optimizers, the runtime rounds in other places in the original's integer kernels.
    original, output, gradients = output_and_gradients(model, inputs, name, optimize=False)
    np.testing.assert_array_equal(output, original)
    assert cosine(gradients, {name: x.grad.numpy()}) > 0.9


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("mlp", "FusedGemm"),
        ("mobilenet_v2", "FusedConv"),
        ("llama", "SimplifiedLayerNormalization"),
    ],
)
def test_architectures_fused_by_a_session(name, operator, tmp_path):
    """Fusion changes some weights and renames them. The others must keep their gradients."""
    architecture = ARCHITECTURES[name]
    path, inputs = architecture.export("torchscript"), architecture.inputs(2, 5)
    model = fused_by_a_session(path, tmp_path / "fused.onnx")
    assert operator in operators(model)
    module = architecture.module()
    twin = Twin(module, onnx.load(path))
    y = twin.run(inputs)
    expected = twin.gradients(y, random_seed(y.shape))
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    kept = {
        name: expected[name]
        for name, weight in module.named_parameters()
        if name in stored and np.array_equal(stored[name], weight.detach().numpy())
    }
    assert_matches(model, inputs, kept)
