"""Each identity gives a smaller graph with the same values."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from gradient_builders.core import DataType, Spec, dims, emitting, op, placeholder
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.simplify import simplifier
from ortgrad.graph.graph import Graph
from ortgrad.graph.write import to_ir
from tests.oracle import assert_close, session

N = dims.named("n")
SHAPES = {"a": (N, 3), "b": (N, 3), "w": (4, 3), "t": (2, N, 3), "row": (1, 3)}

CASES = {
    "shared": (lambda a, **_: op.Exp(a) + op.Exp(a), {"Exp": 1, "Add": 1}),
    "same sizes": (lambda a, b, **_: a.size(0) * b.size(0), {"Shape": 1, "Mul": 1}),
    "fixed sizes": (lambda a, w, **_: a * op.Size(w).cast(a.dtype), {"Mul": 1}),
    "times one": (lambda a, **_: op.Exp(1 * a / 1), {"Exp": 1}),
    "one that broadcasts": (lambda row, **_: row * np.ones((2, 3)), {"Mul": 1}),
    "almost one": (lambda a, **_: a * 0.999995 + 1e-8, {"Mul": 1, "Add": 1}),
    "reshape undone": (lambda t, **_: op.Exp(op.Flatten(t).reshape_like(t)), {"Exp": 1}),
    "transposes": (lambda t, **_: t.transpose(1, 2, 0).transpose(0, 2, 1), {"Transpose": 1}),
    "flags": (lambda a, w, **_: op.Gemm(w.mT, a.mT, transA=1, alpha=2.0), {"Gemm": 1}),
    "product": (lambda a, w, **_: op.Gemm(a, w, transB=1, alpha=2.0).mT, {"Gemm": 1}),
    "tied": (lambda a, w, **_: a @ w.mT, {"Gemm": 1}),
    "expand": (lambda a, row, **_: row.expand_like(a) / a, {"Div": 1}),
    "expand that counts": (
        lambda a, row, **_: row.expand_like(a) - row,
        {"Shape": 1, "Expand": 1, "Sub": 1},
    ),
    "negated": (lambda a, b, **_: -a + b, {"Sub": 1}),
    "negated twice": (lambda a, **_: op.Exp(op.Neg(-a)), {"Exp": 1}),
}


def graph_of(function):
    inputs = {name: placeholder(Spec(DataType.FLOAT, shape)) for name, shape in SHAPES.items()}
    with emitting(internal=True):
        return Graph(inputs, {"y": function(**inputs)})


@pytest.mark.parametrize("case", CASES)
def test_identity(case):
    function, expected = CASES[case]
    graph = graph_of(function)
    simpler = graph.rewritten(simplifier(CompileOptions()))
    assert Counter(node.op_type for node in simpler.nodes) == expected
    rng = np.random.default_rng(0)
    feed = {
        name: rng.uniform(1, 2, [5 if n == N else n for n in shape]).astype(np.float32)
        for name, shape in SHAPES.items()
    }
    before, after = (session(ir.to_proto(to_ir(g)), optimize=False)(feed) for g in (graph, simpler))
    assert_close(after["y"], before["y"], 1e-6)


def test_two_random_draws_stay_two():
    graph = graph_of(lambda a, **_: op.RandomNormalLike(a) - op.RandomNormalLike(a))
    assert len(graph.rewritten(simplifier(CompileOptions())).nodes) == 3
