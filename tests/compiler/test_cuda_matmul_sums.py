"""Sums of matmuls by cuBLAS, against float32: emulated, or with --device on a card."""

import numpy as np
import pytest

from gradient_builders.core import DataType, op
from models.zoo import ARCHITECTURES
from ortgrad import LoRA, OrtgradError, Trainer
from ortgrad.trials import comparison
from tests.compiler.emulation import emulated_cuda
from tests.compiler.native import assert_close, floats, functions_run, loaded, traced, watching
from tests.compiler.test_cuda_kernels import cuda  # noqa: F401 (a fixture)
from tests.compiler.test_cuda_last_layer import compiled_with, rounded
from tests.compiler.test_trials import CARD

pytestmark = pytest.mark.slow

ROWS = ("batch", "length")
X, LOW, RESIDUAL = (*ROWS, 24), (*ROWS, 4), (*ROWS, 40)
W, UP, TRANSPOSED, BIAS = (24, 40), (4, 40), (40, 24), (40,)


def compiled(function, shapes, half, batch=3):
    sizes = {"batch": batch, "length": 7}
    arrays = [rounded(floats(*(sizes.get(n, n) for n in shape)), half) for shape in shapes]
    graph, feeds = traced(function, *arrays, shapes=shapes)
    with compiled_with(half=half):
        run, nodes = loaded(graph)
    return graph, feeds, run, nodes


def assert_equals_float32(function, shapes, half=DataType.FLOAT16, batch=3):
    """Each of up to three partial sums is rounded once."""
    graph, feeds, run, nodes = compiled(function, shapes, half, batch)
    tolerance = 3 * float(half.eps) / 2
    assert_close(run(feeds), loaded(graph, "portable")[0](feeds), tolerance)
    return nodes


@pytest.mark.parametrize("half", [DataType.FLOAT16, DataType.BFLOAT16])
@pytest.mark.parametrize("batch", [3, 0])
def test_products_among_other_terms_become_one_kernel(half, batch):
    def layer(x, w, bias, low, up, residual, transposed):
        return (x @ w + bias) + (residual + low @ up) + x @ transposed.mT

    nodes = assert_equals_float32(layer, [X, W, BIAS, LOW, UP, RESIDUAL, TRANSPOSED], half, batch)
    assert functions_run(nodes) == {"matmul_sum"}
    assert not {"MatMul", "Gemm"} & {node.op_type for node in nodes}


APART = {
    "a product that is read again": (lambda x, w, low, up: [(y := x @ w) + low @ up, y], X, W),
    "a sum that is read again": (
        lambda x, w, low, up: [(y := x @ w + 1) + low @ up, y],
        X,
        W,
    ),
    "a product that is broadcast": (lambda x, w, low, up: x @ w + low @ up, ("length", 24), W),
    "a batch of matrices": (lambda x, w, low, up: x @ w + low @ up, X, ("batch", *W)),
    "a scaled product": (
        lambda x, w, low, up: op.Gemm(x, w, alpha=0.5) + (low @ up).reshape([21, 40]),
        (21, 24),
        W,
    ),
    "other columns": (
        lambda x, w, low, up: (x @ w).reshape([21, 40]) + (low @ up).reshape([21, 40]),
        (42, 24),
        (24, 20),
    ),
}


@pytest.mark.parametrize(("function", "x", "w"), APART.values(), ids=APART)
def test_what_the_kernel_cannot_add_stays_apart(function, x, w):
    assert not functions_run(assert_equals_float32(function, [x, w, LOW, UP]))


def test_rows_that_differ_are_an_error():
    shapes = [X, W, LOW, UP]
    _, feeds, run, _ = compiled(lambda x, w, low, up: x @ w + low @ up, shapes, DataType.FLOAT16)
    with pytest.raises(OrtgradError, match="do not fit together"):
        run(feeds | {"x2": np.zeros((2, 7, 4), np.float32)})


def test_its_trial_passes():
    with emulated_cuda():
        assert comparison.first_mismatch("matmul_sum", CARD) is None


@pytest.mark.parametrize("options", [{}, {"recompute": "auto"}], ids=["kept", "recomputed"])
def test_a_decoder_s_adapters_get_the_gradients_of_float32(options, device):
    architecture = ARCHITECTURES["llama"]
    path, inputs = architecture.export("dynamo"), architecture.inputs(3, 9)
    batch, lora = {**inputs, "target": inputs["input_ids"]}, LoRA(4, targets="all-linear")
    portable = Trainer(path, "causal_lm", lora=lora, device="cpu", kernels="portable")
    portable.parameters = {name: floats(*x.shape) / 8 for name, x in portable.parameters.items()}
    with watching() as nodes:
        native = Trainer(
            path,
            "causal_lm",
            lora=lora,
            device=device,
            kernels="native",
            precision="fp16",
            **options,
        )
        native.parameters = portable.parameters
        found, expected = native.gradients(batch), portable.gradients(batch)
    assert "matmul_sum" in functions_run(nodes)
    assert_close([found[name] for name in expected], expected.values(), 2e-2)
