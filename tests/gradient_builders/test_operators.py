"""Python's operators on symbolic tensors, against NumPy's."""

import operator
from dataclasses import replace

import numpy as np
import pytest

import ortgrad
from gradient_builders.core import DataType, Spec, constant, dims, placeholder
from ortgrad.graph.normalize import load
from tests.evaluation import built
from tests.graphs import parse
from tests.oracle import session

A = np.array([7, -7, 7, -7, 6, 0, -1, 1])
B = np.array([2, 2, -2, -2, -3, 5, 4, 3])


def computed(function, *arrays):
    inputs = [placeholder(Spec(constant(x).dtype, x.shape), f"x{i}") for i, x in enumerate(arrays)]
    empty = load(parse("m (float unused) => (float same) { same = Identity(unused) }"))
    model = built(replace(empty, inputs={}), {"y": function(*inputs)}, *inputs)
    return session(model)({x.name: array for x, array in zip(inputs, arrays, strict=True)})["y"]


def assert_as_numpy(function, *arrays):
    found, expected = computed(function, *arrays), function(*arrays)
    assert found.dtype.kind == expected.dtype.kind
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod])
def test_division_rounds_down(divide, dtype):
    a, b = A.astype(dtype), B.astype(dtype)
    assert_as_numpy(divide, a, b)
    assert_as_numpy(lambda x: divide(x, -3), a)
    assert_as_numpy(lambda x: divide(-5, x), b)


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod])
def test_a_quotient_just_under_a_whole_number_and_an_infinite_divisor(divide):
    assert_as_numpy(divide, np.float32([1, -1, 2.5, 3]), np.float32([0.1, 0.1, 0.75, np.inf]))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: 2**x, np.float32([0.5, -1.5])),
        (lambda x: 0.1**x, np.float64([0.5, -1.5])),
        (lambda x: 2**x, np.int32([0, 5])),
        (lambda x: 0.5**x, np.int64([1, 2])),
        (lambda x: x**0.5, np.int64([2, 3])),
        (lambda x: x**2, np.int64([2, -3])),
        (lambda x: (x & 6) | (1 ^ ~x), A),
        (lambda x: (True & (x > 0)) ^ ~(x < -1), A),
    ],
)
def test_powers_and_bits(function, x):
    assert_as_numpy(function, x)


def test_dividing_a_size_stays_one_node():
    size = placeholder(Spec(DataType.FLOAT, (dims.named("n"),))).size(0)
    assert (size // 2).node.inputs[0] is size


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda x: x / 2, "Cast to a float"),
        (lambda x: x.mean(), "Cast to a float"),
        (lambda x: x * (x != 0), "x.equal(y)"),
        (lambda x: ortgrad.op.Where(x == 0, 1, x), "x.equal(y)"),
    ],
)
def test_what_still_differs_is_reported(function, remedy, caplog):
    function(placeholder(Spec(DataType.INT64, (3,))))
    assert remedy in caplog.text
