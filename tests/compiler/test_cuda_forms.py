"""The forms for CUDA compute what the nodes do. Their placement is tested in tests/cuda."""

import numpy as np
import pytest

from gradient_builders.core import DataType, Spec, dims, op, placeholder
from gradient_builders.core.targets import CUDA
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Session

X = np.random.default_rng(0).normal(size=(3, 2, 4)).astype(np.float32)
ODD = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1.0], np.float32)
SCALE, BIAS, MEAN, VARIANCE = np.array([[2, -3], [1, 4], [0.5, -1], [9, 0.25]], np.float32)


def on_cuda(function, x):
    """The result of the CUDA form, which runs on the CPU here, and that form's nodes."""
    given = placeholder(Spec(DataType.from_numpy(x.dtype), dims.unknown(x.ndim)), "x")
    model = compile(Graph({"x": given}, {"y": function(given)}), CompileOptions(CUDA)).to_ir()
    return Session(model, threads=1).run({"x": x})["y"], list(model.graph)


def normalized(x):
    scale, bias, mean, variance = (t[:, None] for t in (SCALE, BIAS, MEAN, VARIANCE))
    return (x - mean) / np.sqrt(variance + 0.5) * scale + bias


CASES = [
    ("Size", op.Size, np.size, X),
    ("Size", op.Size, np.size, X[:0]),
    *(
        ("Equal", lambda x: x.unsqueeze(1).equal(x), lambda x: x[:, None] == x, x)
        for x in (ODD, np.array([True, False]), np.array([2**62, 2**62 + 1, -1]))
    ),
    ("ReduceMax", lambda x: x.max(), np.max, X),
    ("ReduceMax", lambda x: x.max([2, 0]), lambda x: x.max((0, 2)), X),
    ("ReduceMax", lambda x: x.max(), np.max, np.full(2, -np.inf, np.float32)),
    ("ReduceMin", lambda x: op.ReduceMin(x, [-2]), lambda x: x.min(1, keepdims=True), X),
    (
        "BatchNormalization",
        lambda x: op.BatchNormalization(x, SCALE, BIAS, MEAN, VARIANCE, epsilon=0.5),
        normalized,
        X,
    ),
]


@pytest.mark.parametrize(("operator", "function", "reference", "x"), CASES)
def test_a_replaced_operator_keeps_its_values(operator, function, reference, x):
    y, nodes = on_cuda(function, x)
    assert operator not in {node.op_type for node in nodes}
    assert y.shape == np.shape(reference(x))
    np.testing.assert_allclose(y, reference(x), atol=1e-5)


@pytest.mark.parametrize("x", [X, X[:0], X[:1, :1]])
@pytest.mark.parametrize("axes", [None, (0,), (-1, 0)])
def test_a_sum_keeps_axes_that_may_be_empty_and_drops_them_afterwards(axes, x):
    y, nodes = on_cuda(lambda given: given.sum(axes), x)
    sums = [n.attributes["keepdims"].value for n in nodes if n.op_type == "ReduceSum"]
    assert sums == [1] * len(axes or [0])  # axes that lie apart are summed one after the other
    assert y.shape == x.sum(axes).shape
    np.testing.assert_allclose(y, x.sum(axes), atol=1e-5)
