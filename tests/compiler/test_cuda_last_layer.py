"""The last layer on CUDA against its portable definition: emulated, or with --device on a card."""

import ctypes
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from gradient_builders.core import DataType, constant, op, targets
from ortgrad.compiler import pipeline
from ortgrad.compiler.forms import cross_entropy
from ortgrad.compiler.kernels import cublas
from ortgrad.losses import CrossEntropy
from tests.compiler import native
from tests.compiler import test_linear_cross_entropy as on_cpu
from tests.compiler.native import (
    RNG,
    assert_close,
    assert_gradients_equal_portable,
    floats,
    functions_run,
    loaded,
    traced,
    with_gradients,
)
from tests.compiler.test_cuda_kernels import cuda  # noqa: F401 (a fixture)
from tests.compiler.test_linear_cross_entropy import CLASSES, KERNELS, LAYERS, SIZE, loss_of

pytestmark = pytest.mark.slow

HALVES = [DataType.FLOAT16, DataType.BFLOAT16]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CHUNK_ROWS", 16)


def compiled_with(**changes):
    """Within it, `loaded` compiles with these options."""

    def compile(graph, options):
        if "tf32" in changes:
            target = replace(options.target, gpu=replace(options.gpu, **changes))
            return pipeline.compile(graph, replace(options, target=target))
        return pipeline.compile(graph, replace(options, **changes))

    return mock.patch.object(native, "compile", compile)


def both_ways(loss, arrays, wrt, **changes):
    """The loss and its gradients by the kernel, and node by node in float32."""
    graph, feeds = traced(with_gradients(loss, wrt), *arrays)
    with compiled_with(**changes):
        run, nodes = loaded(graph)
    assert functions_run(nodes) >= KERNELS
    plain, _ = traced(with_gradients(loss, wrt, False), *arrays)
    return run(feeds), loaded(plain, "portable")[0](feeds), nodes


def rounded(x, half):
    return x.astype(half.numpy()).astype(np.float32)


@pytest.mark.parametrize("name", LAYERS)
def test_each_layout_in_several_chunks(name):
    on_cpu.test_each_form_is_recognised(name, length=13)


@pytest.mark.parametrize("wrt", [[0], [1], [2]])
def test_only_the_wanted_gradients_are_computed(wrt):
    loss = loss_of(LAYERS["gemm"], weight=RNG.random(CLASSES))
    assert_gradients_equal_portable(loss, on_cpu.operands(7, 0), wrt, KERNELS)


def test_capped_logits():
    on_cpu.test_scaled_and_capped_logits("capped")


@pytest.mark.parametrize("length", [0, 4])
def test_without_a_label_all_is_zero(length):
    on_cpu.test_without_a_label_all_is_zero(length)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite(odd):
    on_cpu.test_a_logit_that_is_not_finite(odd)


@pytest.mark.parametrize("name", ["bias first", "tied"])
def test_an_adapter_is_a_second_term(name):
    w, b = constant(floats(SIZE, CLASSES)), constant(floats(CLASSES))
    loss = on_cpu.adapted(lambda x: LAYERS[name](x, w, b))
    assert_gradients_equal_portable(loss, on_cpu.adapter_operands(13), range(3), KERNELS)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, "none"), (4, "floats"), (4, "packed"), (8, "packed")]
)
def test_a_quantized_layer(bits, zeros):
    scales, layer = on_cpu.packed(bits, zeros)
    loss = on_cpu.adapted(lambda x: layer(x, constant(scales)))
    kernels = {*KERNELS, "unpack"}
    assert_gradients_equal_portable(loss, on_cpu.adapter_operands(7), range(3), kernels)


@pytest.mark.parametrize("half", HALVES)
def test_a_quantized_layer_is_unpacked_straight_to_half_precision(half):
    scales, layer = on_cpu.packed(4, "none")
    x, _, _, labels, dy = on_cpu.operands(7)
    loss = lambda x, labels: CrossEntropy(axis=-1)(layer(x, constant(scales)), labels)  # noqa: E731
    found, expected, nodes = both_ways(loss, [x, labels, dy], [0], half=half)
    assert_close(found, expected, 4 * float(half.eps))
    assert {y.dtype for n in nodes for y in n.outputs if y.shape == (CLASSES, SIZE)} == {half}


def test_any_function_of_the_log_probabilities():
    def loss(x, w, b, labels, mask):
        log_p = on_cpu.picked(LAYERS["gemm"](x, w, b), labels).squeeze(-1)
        scores = (log_p * mask).sum(1) / 100
        return op.Softplus(scores[1:] - scores[:1]).sum()

    *arrays, dy = on_cpu.operands(9, ignored=0)
    mask = (RNG.random((3, 9)) < 0.7).astype(np.float32)
    shapes = [(3, "n", SIZE), (SIZE, CLASSES), (CLASSES,), (3, "n"), (3, "n"), ()]
    nodes = assert_gradients_equal_portable(loss, [*arrays, mask, dy], range(3), KERNELS, shapes)
    assert not on_cpu.holds_logits(nodes)


@pytest.mark.parametrize("wrt", [[], [0]], ids=["evaluating", "training"])
def test_the_accuracy_takes_the_first_of_equal_logits(wrt):
    on_cpu.test_the_accuracy_takes_the_first_of_equal_logits(wrt)


@pytest.mark.parametrize("label", [-1, CLASSES, 2**32])
def test_a_label_outside_the_classes_spoils_the_step(label):
    """Only a batch that is already on the device gets this far."""
    graph, feeds = traced(with_gradients(loss_of(LAYERS["gemm"]), [1]), *on_cpu.operands(4))
    feeds["x3"][1, 1] = label
    assert all(np.isnan(y).all() for y in loaded(graph)[0](feeds))


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("name", ["bias first", "gemm"])
def test_in_half_precision_only_the_factors_are_rounded(name, half):
    x, w, *others = on_cpu.operands(13)
    arrays = [rounded(x, half), rounded(w / 4, half), *others]
    found, expected, _ = both_ways(loss_of(LAYERS[name]), arrays, range(3), half=half)
    assert_close(found[:1], expected[:1], 1e-6)
    assert_close(found[1:], expected[1:], float(half.eps))


def test_a_model_that_is_stored_in_half_precision():
    def layer(*tensors):
        return LAYERS["bias first"](*(x.cast(DataType.FLOAT16) for x in tensors))

    x, w, b, *others = on_cpu.operands(13)
    arrays = [*(rounded(a, DataType.FLOAT16) for a in (x, w / 4, b)), *others]
    with mock.patch.object(targets, "CPU", targets.CUDA):  # whose patterns differentiation uses
        graph, feeds = traced(with_gradients(loss_of(layer), range(3)), *arrays)
    plain, _ = traced(with_gradients(loss_of(LAYERS["bias first"]), range(3), False), *arrays)
    run, nodes = loaded(graph)
    assert functions_run(nodes) >= KERNELS
    assert_close(run(feeds), loaded(plain, "portable")[0](feeds), 2 * float(DataType.FLOAT16.eps))


@pytest.mark.parametrize("weight", [1e-12, 1, 1e12])
def test_in_float16_gradients_of_any_size_keep_their_digits(weight):
    """Even those of the classes that are no label, which are a thousand times as small."""

    def loss(x, w, labels):
        return on_cpu.picked(x @ w, labels).sum() * weight

    x, w, _, labels, dy = on_cpu.operands(7, ignored=0)
    arrays = [rounded(abs(x), DataType.FLOAT16), rounded(w / 8, DataType.FLOAT16), labels * 0, dy]
    found, expected, _ = both_ways(loss, arrays, [1], half=DataType.FLOAT16)
    np.testing.assert_allclose(found[1], expected[1], rtol=float(DataType.FLOAT16.eps))


def test_tf32_is_used_where_it_is_allowed():
    arrays = on_cpu.operands(7)
    found, expected, _ = both_ways(loss_of(LAYERS["gemm"]), arrays, [0], tf32=True)
    assert 1e-5 < np.abs(found[1] - expected[1]).max() / np.abs(expected[1]).max() < 1e-2


@pytest.mark.parametrize("name", ["bias first", "tied"])
def test_odd_sizes_stay_on_the_fast_kernels(name, device):
    """Neither the classes, the hidden size, the adapter's rank nor the rows are a multiple of 8."""
    if device != "cpu":
        pytest.skip("only the stand-in counts what cuBLAS is asked")

    def loss(x, w, low, up, labels):
        logits = LAYERS[name](x, w, constant(floats(CLASSES))) + low @ up
        return CrossEntropy(axis=-1)(logits, labels)

    x, _, *others = on_cpu.adapter_operands(13)
    arrays = [x, floats(SIZE, CLASSES), floats(3, 13, 5), *others]
    every, slow = (
        ctypes.c_int64.in_dll(cublas._cublas(0), n) for n in ("products", "slow_products")
    )
    every.value = slow.value = 0
    both_ways(loss, arrays, range(4), half=DataType.BFLOAT16)
    assert every.value and slow.value <= every.value * (CLASSES % 8) / CLASSES
