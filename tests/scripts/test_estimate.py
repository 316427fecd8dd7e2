"""The estimate's arithmetic on closed forms, and what the benchmark's bf16 steps hold."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

import pytest
import torch

from gradient_builders import traits
from gradient_builders.core import DataType, op
from ortgrad.compiler import kernels
from ortgrad.compiler.pipeline import compile
from scripts.benchmark.workloads import WORKLOADS
from scripts.estimate import ours, pytorch, steps, work
from scripts.estimate.work import ON_HOST, Work, seconds_by_kind
from tests.compiler.native import floats, traced

US = 1e-6


def total(queue, field):
    return sum(getattr(part, field) for part in queue)


def test_an_operation_takes_as_long_as_its_slowest_resource():
    second = {"bytes": 2.55e12, "flops": 632e12, "instructions": 0.7 * 132 * 128 * 1.755e9}
    for name, amount in second.items():
        slowest = Work("any", **second | {name: 3 * amount})
        assert slowest.seconds == pytest.approx(3 + 2 * US, rel=1e-12)


def test_launches_count_only_while_the_card_has_nothing_queued():
    short, long = Work("short"), Work("long", bytes=98 * US * work.BANDWIDTH)
    assert sum(seconds_by_kind([short] * 10).values()) == pytest.approx((10 * 5 + 2) * US)
    hidden = {"long": 100 * US, "short": 20 * US, ON_HOST.kind: 5 * US}
    assert seconds_by_kind([long, *[short] * 10]) == pytest.approx(hidden)
    after_a_read = seconds_by_kind([replace(long, waits=True), ON_HOST, short])
    assert after_a_read[ON_HOST.kind] == pytest.approx((5 + 1 + 5) * US)


def our_queue(function, *shapes, half=None):
    """With the first axis open, as a batch's is. Each loop takes 7 instructions an element."""
    opened = [("rows", *shapes[0][1:]), *shapes[1:]]
    graph, feeds = traced(function, *(floats(*shape) for shape in shapes), shapes=opened)
    compiled = compile(graph, replace(steps.options_for(steps.H100), half=half)).graph
    batch = {name: array.shape for name, array in feeds.items()}
    step = steps.CompiledStep.of(graph, compiled, batch, steps.H100)
    return [part for part in ours.queue(step, defaultdict(lambda: 7)) if part.launches]


def their_queue(function, *shapes):
    inputs = [torch.empty(shape, device="meta") for shape in shapes]
    with pytorch.Recorder() as recorder:
        function(*inputs)
    return [part for part in recorder.queue if part.launches]


def test_both_sides_are_charged_alike_for_a_matmul():
    shapes = (128, 96), (96, 192)
    *uploads, product = our_queue(lambda a, b: a @ b, *shapes)
    assert total(uploads, "bytes") == 4 * (128 * 96 + 96 * 192)
    assert (product.flops, product.bytes) == (2 * 128 * 96 * 192, 4 * (320 * 96 + 128 * 192))
    (theirs,) = their_queue(lambda a, b: a @ b, *shapes)
    assert replace(theirs, label="") == replace(product, label="")


def test_a_fused_loop_reads_each_input_once_and_pytorch_s_operators_do_not():
    shapes, elements = ((50, 64), (64,)), 50 * 64
    *_, loop = our_queue(lambda x, gain: op.Tanh(x * gain) + x, *shapes)
    assert (loop.bytes, loop.instructions) == (4 * (2 * elements + 64), 7 * elements)
    theirs = their_queue(lambda x, gain: torch.tanh(x * gain) + x, *shapes)
    assert total(theirs, "bytes") == 4 * ((2 + 2 + 3) * elements + 64)


def test_a_loop_over_a_slice_is_charged_for_that_slice():
    *_, loop = our_queue(lambda x: op.Exp(x.slice(1, 16, 32)), (50, 64))
    assert (loop.bytes, loop.instructions) == (2 * 4 * 50 * 16, 7 * 50 * 16)


def test_a_sum_of_matmuls_reads_its_result_back():
    shapes = (128, 96), (96, 192), (96, 192)
    queue = our_queue(lambda x, v, w: x @ v + x @ w, *shapes, half=DataType.BFLOAT16)
    products = [part for part in queue if part.flops]
    assert total(products, "flops") == 2 * 2 * 128 * 96 * 192
    assert total(products, "bytes") == 2 * (2 * 320 * 96 + 3 * 128 * 192)


def test_what_has_no_cost_is_an_error():
    def unknown_kernel(x):
        kernel = kernels.cuda_kernel("flatten.c", "another", "", steps.H100)
        return kernels.launch(kernel, [x], [x.spec], {"count": 0, "padded_sizes": []})

    with pytest.raises(NotImplementedError, match="kernel another"):
        our_queue(unknown_kernel, (4, 4))
    with pytest.raises(NotImplementedError, match="Trilu"):
        our_queue(op.Trilu, (4, 4))
    with pytest.raises(NotImplementedError, match="triu"):
        their_queue(torch.triu, (4, 4))


def test_the_policy_of_autocast_is_pytorch_s_own():
    """If cross-entropy had a policy of its own, its softmax would run in float32."""

    def has_policy(name):
        return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA")

    assert all(map(has_policy, ["linear", "conv2d", "layer_norm", "nll_loss"]))
    assert not any(map(has_policy, ["cross_entropy_loss", "batch_norm", "gelu", "silu"]))


# The benchmark's rows.


@cache
def step_of(row):
    return steps.compiled_step(steps.shallow(WORKLOADS[row]))


def made_by(step):
    """The nodes that store something, each with its results."""
    return [(n, ours.results_of(n)) for n in step.nodes if n.operator not in traits.VIEW]


def function_of(node):
    return kernels.kernel_of(node).function if node.domain == traits.KERNELS else node.op_type


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "kind"), [("resnet50", "convolutions"), ("bert-base", "attention")]
)
def test_both_sides_are_charged_the_same_arithmetic(row, kind):
    queues = (
        ours.queue(step_of(row), defaultdict(int)),
        pytorch.queue(steps.shallow(WORKLOADS[row])),
    )
    found = [total((part for part in queue if part.kind == kind), "flops") for queue in queues]
    # ResNet-50 has 4.09 billion multiply-adds. Its first layer, of 0.118, has no input gradient,
    # and its 3 channels are padded to 8.
    resnet = 2 * 128 * (3 * (4.087e9 - 0.118e9) + 2 * 0.118e9 * 8 / 3)
    bert = 2 * 7 * 2 * 32 * 512 * 512 * 768  # two layers of seven matmuls
    assert found == pytest.approx([resnet if row == "resnet50" else bert] * 2, rel=1e-3)


@pytest.mark.slow
def test_resnet_transposes_no_activation_but_its_images_and_keeps_them_in_bf16():
    step, images = step_of("resnet50"), 128 * 3 * 224 * 224
    large = [
        (node, y)
        for node, results in made_by(step)
        for y in results
        if step.shape(y)[:1] == (128,) and step.elements(y) >= 128 * 512 * 7 * 7
    ]
    turned = [y for node, y in large if function_of(node) in ("Transpose", "rotate_axes")]
    assert [step.elements(y) for y in turned] == [images]
    assert {y.dtype for _, y in large} == {DataType.BFLOAT16, DataType.UINT8}
    assert sum(function_of(node) == "convolution" for node in step.nodes) == 3 * 53 - 1


@pytest.mark.slow
def test_resnet_s_batch_norms_and_update_take_the_fewest_loops():
    step = step_of("resnet50")
    loops = [ours.results_of(node) for node in step.nodes if function_of(node) == "loops"]
    assert [len(ys) for ys in loops if step.shape(ys[0]) == (25_557_032,)] == [3]
    # In each pass a layer has its sums, what follows from them for each channel, and its result.
    # A filter's cast may be a seventh.
    assert len(loops) <= 7 * 53


@pytest.mark.slow
@pytest.mark.parametrize("row", ["bert-base", "llama-1b-lora"])
def test_a_transformer_holds_no_scores_dense_mask_or_logits(row):
    step, workload = step_of(row), steps.shallow(WORKLOADS[row])
    functions = [function_of(node) for node in step.nodes]
    assert functions.count("cudnn_attention") == functions.count("cudnn_attention_gradient") == 2
    for _, results in made_by(step):
        for y in results:
            # Llama's width equals its length, so the sizes' names tell them apart.
            sizes = zip(step.shape(y), y.spec.shape or (), strict=False)
            open_sizes = [n for n, size in sizes if n != size]
            assert open_sizes.count(workload.length) < 2 and workload.length**2 not in open_sizes
            assert step.shape(y)[-1:] != (workload.classes,) or workload.classes == 2
    assert total(ours.queue(step, defaultdict(int)), "flops")  # every node has a cost
