"""The machine code of generated loops, and which of their kernels is launched.

tests/compiler/test_cuda_loops.py checks their values.
"""

import os
from dataclasses import replace

import numpy as np
import pytest

from gradient_builders import traits
from gradient_builders.core import DataType, op, targets
from ortgrad.compiler.kernels import library
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from scripts import sass
from tests.compiler import native
from tests.compiler.native import floats, loaded, traced, with_gradients
from tests.cuda.observe import trace

H100 = targets.Gpu(90, 13, tf32=True)
needs_disassembler = pytest.mark.skipif("NVDISASM" not in os.environ, reason="CUDA 12 has none")


def loops_of(layer, width):
    """Those over the activations of both passes, in bf16, with `layer` between two matmuls."""

    def network(x, w, scale, bias):
        return op.Tanh(layer(x @ w, scale, bias) @ w.mT)

    shapes = [("rows", 8), (8, width), (width,), (width,), ("rows", 8)]
    graph, _ = traced(with_gradients(network, [1, 2, 3]), *[floats(1)] * 5, shapes=shapes)
    target = replace(targets.CUDA, runtime=(1, 32), has_kernels=True, gpu=H100)
    nodes = compile(graph, CompileOptions(target, half=DataType.BFLOAT16)).graph.nodes
    sources = {key: kernel.helpers for kernel, key in library._keys.items()}

    def is_activation(x):
        return x.rank == 2 and not isinstance(x.shape[0], int) and x.shape[1] == width

    launches = [node for node in nodes if node.domain == traits.KERNELS]
    return [
        (sources[node.attrs["key"]].source, [x.dtype for x in moved])
        for node in launches
        if (moved := [x for x in (*node.inputs, *node.outputs) if is_activation(x)])
    ]


def batch_norm(x, scale, bias):
    return op.BatchNormalization(x, scale, bias, bias, scale, training_mode=1, outputs=3)[0]


def assert_is_at_full_width(source):
    accesses = {x.text.split()[0] for x in sass.main_loops(source, H100) if ".E" in x.text[:5]}
    assert accesses <= {"LDG.E.128", "STG.E.128"}
    assert_does_not_spill(source)


def assert_does_not_spill(source):
    for code in sass.disassembled(source, H100).values():
        assert not [x for x in code if x.text.startswith(("LDL", "STL", "ATOM", "RED"))]


@needs_disassembler
@pytest.mark.parametrize("width", [64, 2048])
def test_batch_norm_takes_at_most_ten_instructions_an_element(width):
    """Its kernels: the statistics, the result, the gradient's sums, and the gradient."""
    loops = loops_of(batch_norm, width)
    assert [moved for _, moved in loops] == [[DataType.BFLOAT16] * n for n in (1, 2, 2, 3)]
    for source, _ in loops:
        assert 2 < sass.instructions_per_element(source, H100) <= 10
        assert_is_at_full_width(source)


@needs_disassembler
def test_a_relu_after_batch_norm_moves_no_more_bytes():
    loops = loops_of(lambda *inputs: op.Relu(batch_norm(*inputs)), 256)
    assert [moved for _, moved in loops] == [[DataType.BFLOAT16] * n for n in (1, 2, 2, 3)]
    counts = [sass.instructions_per_element(source, H100) for source, _ in loops]
    assert max(counts[:2]) <= 10
    assert max(counts) <= 16  # the backward pass computes the mask again
    for source, _ in loops:
        assert_is_at_full_width(source)


@needs_disassembler
@pytest.mark.parametrize("width", [768, 4096])
def test_layer_norm_reads_each_row_once(width):
    forward, backward = loops_of(lambda *inputs: op.LayerNormalization(*inputs), width)
    for (source, _), vectors in [(forward, 1), (backward, 2)]:
        code = sass.main_loops(source, H100)
        assert sum(x.text.startswith("LDG.E.128") for x in code) == vectors
        assert_does_not_spill(source)


@pytest.mark.parametrize(
    ("rows", "columns", "launched"),
    [
        (8, 64, ["loops"]),
        (8, 63, ["narrow_loops"]),
        (4000, 64, ["loops", "add_copies"]),
    ],
)
def test_the_run_chooses_the_kernel(rows, columns, launched, monkeypatch):
    monkeypatch.setattr(native, "DEVICE", "cuda")
    x = np.zeros((rows, columns), np.float32)
    graph, feeds = traced(lambda x: op.Exp(x).sum(0), x, shapes=[("rows", "columns")])
    run, _ = loaded(graph)
    with trace() as seen:
        run(feeds)
    assert [call.name for call in seen.of("launch")] == launched
