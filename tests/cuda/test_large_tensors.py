"""Sizes at which the runtime's kernels go wrong with no error, and how steps avoid them."""

import numpy as np
import pytest

import ortgrad
from gradient_builders.core import DataType, Spec, constant, dims, op, placeholder
from ortgrad import OrtgradError
from ortgrad.compiler.pipeline import compile
from ortgrad.graph.graph import Graph
from ortgrad.graph.write import to_ir
from ortgrad.runtime import Buffer, Session, choose_device, session_options
from ortgrad.runtime.diagnosis import VERSION
from ortgrad.sessions import compile_options, open_session
from tests.cuda.observe import faults, trace
from tests.cuda.test_last_layer import language_model, tokens
from tests.runtime.graphs import parse

F, H, I = DataType.FLOAT, DataType.FLOAT16, DataType.INT64  # noqa: E741
ODD = (97, 257, 673)  # 2^24 + 1 elements
HUGE = (8193, 2**18)

HAVE_A_FORM = {
    "Transpose": (op.Transpose, (F, ODD)),
    "Gather": (op.Gather, (F, (5, 673)), (I, (97, 257))),
    "Pad": (lambda x: op.Pad(x, [0, 1]), (F, (2**24,))),
    "Pad of images": (lambda x: op.Pad(x, [*[0] * 7, 1]), (F, (1, 97, 257, 672))),
    "Clip": (lambda x: op.Clip(x, 0.0, 1.0), (F, ODD)),
    "Trilu": (op.Trilu, (F, (4097, 4097))),
}
SKIPPING = HAVE_A_FORM | {
    "Shrink": (op.Shrink, (F, ODD)),
    "OneHot": (lambda x: op.OneHot(x, constant(673, I), constant([1, 2], F)), (I, ODD[:2])),
    "InstanceNormalization": (lambda x, s: op.InstanceNormalization(x, s, s), (F, ODD), (F, [257])),
    "Softmax": (lambda x: op.Softmax(x, axis=0), (F, ODD)),
    "Einsum": (lambda x: op.Einsum(x, equation="abc->cba"), (F, ODD)),
    "ScatterND": (op.ScatterND, (F, [5]), (I, (2**24 + 1, 1)), (F, [2**24 + 1])),
    "Resize": (lambda x: op.Resize(x, None, None, [1, *ODD], mode="linear"), (F, (1, 97, 5, 5))),
}
OVERFLOWING = {
    "GatherElements": (lambda x, i: op.GatherElements(x, i, axis=1), (H, HUGE), (I, (8193, 1))),
    "Gather from a table": (op.Gather, (H, HUGE), (I, [2])),
    "Where": (op.Where, (DataType.BOOL, (8193, 1)), (H, (1, 2**18)), (H, [1])),
}
FAULTY = SKIPPING | OVERFLOWING
MENDED = {"Resize": FAULTY.pop("Resize")} if VERSION >= (1, 32) else {}
REPLACED = "InstanceNormalization"  # at every size


def case(function, *specs, is_open=False):
    """A graph, and its inputs on the device. Nothing touches their memory."""
    inputs, feeds = {}, {}
    for i, (dtype, shape) in enumerate(specs):
        sizes = (dims.named(f"n{i}"), *shape[1:]) if is_open else tuple(shape)
        inputs[f"x{i}"] = placeholder(Spec(dtype, sizes), f"x{i}")
        feeds[f"x{i}"] = Buffer.empty(shape, dtype.numpy(), choose_device("cuda"))
    return Graph(inputs, {"y": function(*inputs.values())}), feeds


def compiled_session(graph):
    options = session_options("cuda", kernels="portable")
    return open_session(compile(graph, compile_options(options)), options)


@pytest.mark.parametrize("name", FAULTY)
def test_the_stand_ins_catch_the_bare_operator(name):
    graph, feeds = case(*FAULTY[name])
    fault = "skips its last elements" if name in SKIPPING else "overflows its 32-bit offsets"
    with pytest.raises(OrtgradError, match=fault):
        Session(to_ir(graph), "cuda").run_on_device(feeds)
    faults().value = 0


@pytest.mark.parametrize("name", [*HAVE_A_FORM, *MENDED, REPLACED])
def test_with_fixed_sizes_another_form_runs(name):
    graph, feeds = case(*SKIPPING[name])
    (y,) = compiled_session(graph).run_on_device(feeds).values()
    assert y.shape == graph.outputs["y"].shape


@pytest.mark.parametrize("name", [name for name in FAULTY if name != REPLACED])
def test_any_other_case_is_refused_before_a_kernel_runs(name):
    graph, feeds = case(*FAULTY[name], is_open=True)
    remedy = "skips .* another batch size" if name in SKIPPING else r"2\^31 .* a smaller batch"
    with trace() as seen, pytest.raises(OrtgradError, match=remedy):
        compiled_session(graph).run_on_device(feeds)
    assert not seen.launch


@pytest.mark.parametrize(
    "options",
    [
        {"kernels": "portable", "loss": "causal_lm"},
        {"kernels": "native", "loss": ortgrad.losses.CausalLM(label_smoothing=0.1)},
    ],
    ids=["portable", "native, with whole logits"],
)
def test_a_step_of_2_to_the_31_logits_is_refused_and_a_smaller_one_runs(options):
    with ortgrad.Trainer(language_model(2**18), device="cuda", **options) as made:
        with pytest.raises(OrtgradError, match=r"2\^31 elements"):
            made.step(tokens(4, 2048))
        made.step(tokens(1, 8))
        assert made.steps == 1


@pytest.mark.parametrize("kernels", ["portable", "native"])
def test_a_step_with_a_weight_of_an_unlucky_size_runs(kernels):
    text = "(float[N,673] x) => (y) { t = Transpose(w)  c = Clip(t, low)  y = MatMul(x, c) }"
    model = parse(text, w=np.zeros((97 * 257, 673), np.float32), low=np.float32(0))
    with ortgrad.Trainer(model, "mse", "sgd", train="w", device="cuda", kernels=kernels) as made:
        made.step(
            {"x": np.ones((2, 673), np.float32), "target": np.ones((2, 97 * 257), np.float32)}
        )
