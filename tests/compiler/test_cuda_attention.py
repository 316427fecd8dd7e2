"""Attention by cuDNN against its portable definition: emulated, or with --device on a card."""

import itertools
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

from gradient_builders.core import DataType, arange, constant, emitting, op, targets
from gradient_builders.formulas import shared_among
from models.decoder import Decoder
from models.zoo import ARCHITECTURES
from ortgrad import LoRA, OrtgradError, Trainer
from ortgrad.compiler import frozen_weights
from ortgrad.compiler.pipeline import compile
from ortgrad.model.dropout import with_masks
from ortgrad.runtime import session_options
from ortgrad.sessions import open_session
from tests.compiler import native
from tests.compiler.native import RNG, assert_close, floats, functions_run, traced, with_gradients
from tests.compiler.test_attention import LOWEST, dropped, hiding, operands, safe_softmax
from tests.compiler.test_cuda_kernels import cuda  # noqa: F401 (a fixture)

pytestmark = pytest.mark.slow

BF16, FP16 = DataType.BFLOAT16, DataType.FLOAT16
TOLERANCES = {BF16: 2**-6, FP16: 2**-9}  # of the largest element: four units in the last place
KERNELS = {"cudnn_attention", "cudnn_attention_gradient"}


def in_half(graph, half):
    """A function from feeds to a list of outputs, and the hand-written kernels that it runs."""
    options = session_options(native.DEVICE, tf32=False, kernels="native")
    compiled = compile(graph, replace(native.compile_options(options), keep_inputs=None, half=half))
    session = open_session(compiled, options, optimize=False)
    return lambda feeds: list(session.run(feeds).values()), functions_run(compiled.graph.nodes)


def assert_by_cudnn(attend, arrays, shapes, wrt=range(3), half=BF16, kernels=KERNELS):
    graph, feeds = traced(with_gradients(attend, wrt), *arrays, shapes=shapes)
    plain, _ = traced(with_gradients(attend, wrt, False), *arrays, shapes=shapes)
    run, found = in_half(graph, half)
    assert found == kernels
    assert_close(run(feeds), native.loaded(plain, "portable")[0](feeds), TOLERANCES[half])


def assert_near(found, expected):
    for name, x in expected.items():
        assert np.linalg.norm(found[name] - x) <= 0.01 * np.linalg.norm(x), name


def attention_with(weigh):
    def attend(q, k, v, *masks):
        return weigh(q @ shared_among(k, q).mT * 0.25, *masks) @ shared_among(v, q)

    return attend


def self_attention(batch, length, heads=4, key_heads=2, size=16):
    arrays, dy, _ = operands(batch, heads, key_heads, length, length, size, size)
    return arrays, dy, [("b", x.shape[1], "n", size) for x in arrays]


@pytest.mark.parametrize(
    ("sizes", "half"),
    [((2, 4, 2, 128, 128, 16, 16), BF16), ((3, 3, 1, 70, 9, 24, 8), FP16)],
    ids=["as they lie", "rounded up"],
)
def test_grouped_heads(sizes, half):
    arrays, dy, shapes = operands(*sizes)
    assert_by_cudnn(attention_with(op.Softmax), [*arrays, dy], [*shapes, dy.shape], half=half)


def test_a_window_with_padding_on_either_side():
    """On the left it leaves queries that see no key, which give zeros."""

    def attend(q, k, v, is_real):
        gap = arange(q.size(2)).unsqueeze(1) - arange(k.size(2))
        allowed = (gap >= 0) & (gap < 20) & is_real.unsqueeze([1, 2])
        return attention_with(lambda x: safe_softmax(x + hiding(allowed, -np.inf)))(q, k, v)

    arrays, dy, shapes = self_attention(3, 70)
    is_real = np.stack([np.arange(70) >= 5, np.arange(70) < 33, np.arange(70) % 3 != 1])
    assert_by_cudnn(attend, [*arrays, is_real, dy], [*shapes, ("b", "n"), dy.shape])


@pytest.mark.parametrize("is_trained", [False, True])
def test_any_other_mask_is_a_bias(is_trained):
    def weigh(scores, bias, allowed):
        return op.Softmax(scores + bias + hiding(allowed, LOWEST))

    arrays, dy, shapes = operands(2, 2, 2, 33, 65, 8, 8)
    arrays += [floats(1, 2, 33, 65) / 4, floats(2, 1, 33, 65) > -0.5, dy]
    shapes += [(1, 2, "n", "m"), ("b", 1, "n", "m"), dy.shape]
    assert_by_cudnn(attention_with(weigh), arrays, shapes, range(3 + is_trained))


def test_dropout_is_the_same_in_both_passes():
    """cuDNN draws its own mask. With the identity for values, the result shows which."""
    (q, k, _), dy, shapes = self_attention(2, 64, 2, 2, 64)
    v = np.broadcast_to(np.eye(64, dtype=np.float32), k.shape).copy()
    attend = attention_with(lambda x: dropped(op.Softmax(x / 4)))
    graph, feeds = traced(with_gradients(attend, range(3)), q, k, v, dy, shapes=[*shapes, dy.shape])
    run, kernels = in_half(graph, BF16)
    found = run(feeds)
    kept = found[0] != 0
    assert kernels == KERNELS
    assert abs(kept.mean() - 0.7) < 0.02

    attend = attention_with(lambda x: op.Softmax(x / 4) * constant((kept / 0.7).astype(np.float32)))
    plain, _ = traced(with_gradients(attend, range(3), False), q, k, v, dy)
    assert_close(found, native.loaded(plain, "portable")[0](feeds), TOLERANCES[BF16])


def test_each_layer_and_each_step_has_a_dropout_mask_of_its_own():
    (q, k, _), _, shapes = self_attention(2, 64, 2, 2, 64)
    v = np.broadcast_to(np.eye(64, dtype=np.float32), k.shape).copy()

    def two_layers(q, k, v, step):
        def layer(name):
            with emitting(name=name):
                return op.Dropout(op.Softmax(q @ k.mT / 16), 0.3) @ op.Relu(v)

        return with_masks(constant(3), step, everywhere=True)([layer("first"), layer("second")])

    graph, feeds = traced(two_layers, q, k, v, np.array(0), shapes=[*shapes, ()])
    run, kernels = in_half(graph, BF16)
    masks = [y != 0 for step in (0, 1, 0) for y in run(feeds | {"x3": np.array(step)})]
    assert kernels == {"cudnn_attention"}
    np.testing.assert_array_equal(masks[:2], masks[4:])
    for a, b in itertools.combinations(masks[:4], 2):
        assert abs((a == b).mean() - (0.7**2 + 0.3**2)) < 0.03


@pytest.mark.parametrize("widens_softmax", [False, True])
def test_a_model_that_is_stored_in_half_precision(widens_softmax):
    def attend(q, k, v, is_real, dtype=FP16):
        gap = arange(q.size(2)).unsqueeze(1) - arange(k.size(2))
        mask = op.Where((gap >= 0) & is_real.unsqueeze([1, 2]), constant(0, dtype), -65504)
        inner = DataType.FLOAT if widens_softmax else dtype
        weigh = attention_with(lambda x: op.Softmax((x + mask).cast(inner)).cast(dtype))
        return weigh(*(x.cast(dtype) for x in (q, k, v))).cast(DataType.FLOAT)

    arrays, dy, shapes = self_attention(2, 40)
    arrays += [np.arange(40) < np.array([[40], [25]]), dy]
    shapes += [("b", "n"), dy.shape]
    exact = with_gradients(partial(attend, dtype=DataType.FLOAT), range(3), False)
    with mock.patch.object(targets, "CPU", targets.CUDA):  # whose patterns differentiation uses
        graph, feeds = traced(with_gradients(attend, range(3)), *arrays, shapes=shapes)
    run, kernels = in_half(graph, None)
    assert kernels == KERNELS
    expected = native.loaded(traced(exact, *arrays, shapes=shapes)[0], "portable")[0](feeds)
    assert_close(run(feeds), expected, TOLERANCES[FP16])


def test_odd_heads_and_mild_fills_keep_our_own_kernel():
    own = {"attention", "attention_gradient"}
    arrays, dy, shapes = self_attention(1, 9, size=12)
    assert_by_cudnn(attention_with(op.Softmax), [*arrays, dy], [*shapes, dy.shape], kernels=own)
    arrays, dy, shapes = self_attention(1, 9)
    attend = attention_with(lambda x, allowed: op.Softmax(op.Where(allowed, x, -2.0)))
    arrays += [floats(9, 9) > 0, dy]
    assert_by_cudnn(attend, arrays, [*shapes, ("n", "n"), dy.shape], kernels=own)


def test_sizes_that_are_empty_or_do_not_fit():
    arrays, dy, shapes = operands(2, 2, 1, 5, 6, 8, 8)
    attend = with_gradients(attention_with(op.Softmax), range(3))
    run, _ = in_half(traced(attend, *arrays, dy, shapes=[*shapes, ("b", 2, "n", 8)])[0], BF16)
    for sizes in [(0, 5, 6), (2, 0, 6), (2, 5, 0)]:
        arrays, dy, _ = operands(sizes[0], 2, 1, *sizes[1:], 8, 8)
        results = run({f"x{i}": x for i, x in enumerate([*arrays, dy])})
        assert_close(results, [np.zeros_like(x) for x in (dy, *arrays)], 0)
    with pytest.raises(OrtgradError, match="do not fit"):
        run({"x0": arrays[0], "x1": floats(3, 1, 4, 8), "x2": floats(3, 1, 4, 8), "x3": dy})


@pytest.mark.parametrize(("name", "exporter"), [("llama", "dynamo"), ("t5", "torchscript")])
def test_a_network_s_gradients_are_near_those_in_float32(name, exporter, device):
    architecture = ARCHITECTURES[name]
    path, inputs = architecture.export(exporter), architecture.inputs(3, 9)
    with native.watching() as nodes:
        narrow = Trainer(path, "mse", device=device, precision="fp16", kernels="native")
        exact = Trainer(path, "mse", device="cpu", kernels="portable")
        (y,) = exact.predict(inputs).values()
        batch = {**inputs, "target": floats(*y.shape)}
        found, expected = narrow.gradients(batch), exact.gradients(batch)
    assert functions_run(nodes) >= KERNELS
    assert_near(found, expected)


def test_lora_on_a_4_bit_decoder_is_near_float32(device, tmp_path, monkeypatch):
    """As onnxruntime-genai's builder writes it, and as if it were large."""
    monkeypatch.setattr(frozen_weights, "WORTH_SHARING", 0)
    Decoder(layers=2, width=128, inner=256, heads=4, key_heads=2, tokens=1024).save(
        tmp_path / "m.onnx"
    )
    options = {"loss": "causal_lm", "lora": LoRA(8)}
    with native.watching() as nodes:
        narrow = Trainer(
            tmp_path / "m.onnx", device=device, precision="fp16", kernels="native", **options
        )
    exact = Trainer(tmp_path / "m.onnx", device="cpu", kernels="portable", **options)
    narrow.parameters = exact.parameters = {
        n: floats(*x.shape) / 20 for n, x in exact.parameters.items()
    }
    is_real = np.arange(20) < np.array([[20], [13]])
    batch = {
        "input_ids": RNG.integers(1024, size=(2, 20)),
        "attention_mask": is_real.astype(np.int64),
    }
    batch["target"] = np.where(is_real, batch["input_ids"], -100)
    assert functions_run(nodes) >= {*KERNELS, "unpack", "linear_cross_entropy"}
    assert any(node.attrs.get("awaited") for node in nodes)
    assert_near(narrow.gradients(batch), exact.gradients(batch))
