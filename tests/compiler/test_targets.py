"""What a target's record decides."""

from dataclasses import replace

import pytest

from gradient_builders.core import DataType, Spec, placeholder
from gradient_builders.core.targets import CPU, CUDA
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.graph.graph import Graph


def operators(function, dtype, target):
    x = placeholder(Spec(dtype, (3, 3)), "x")
    graph = compile(Graph({"x": x}, {"y": function(x)}), CompileOptions(target)).graph
    return {node.op_type for node in graph.nodes}


@pytest.mark.parametrize(
    ("target", "function", "dtype", "workaround"),
    [
        (CPU, lambda x: x.mT @ x.unsqueeze(0), DataType.DOUBLE, "Neg"),
        (CUDA, lambda x: x.equal(x * x), DataType.FLOAT, "And"),
        (CUDA, lambda x: x.max(0), DataType.FLOAT, "ArgMax"),
    ],
)
@pytest.mark.parametrize(
    ("runtime", "is_needed"), [(None, True), ((1, 26), True), ((1, 32), False)]
)
def test_a_workaround_is_for_files_and_old_runtimes(
    target, function, dtype, workaround, runtime, is_needed
):
    found = operators(function, dtype, replace(target, runtime=runtime))
    assert (workaround in found) == is_needed


def test_a_target_runs_only_the_passes_that_it_lists():
    without = replace(CUDA, portable_passes=("memory",))
    assert operators(lambda x: x.equal(x * x), DataType.FLOAT, without) == {"Mul", "Equal"}
