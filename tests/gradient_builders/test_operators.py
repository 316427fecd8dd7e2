"""Python's operators on symbolic tensors, against NumPy's."""

import operator
from dataclasses import replace

import numpy as np
import pytest

import ortgrad
from gradient_builders.core import DataType, Spec, constant, dims, emitting, placeholder
from ortgrad.graph.normalize import load
from tests.evaluation import built
from tests.graphs import gradients, parse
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


FLOATS, HALVES = np.float32([0.5, -1, 7, 2, 0, 3, -1, 1]), np.float16(B) / 2


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (lambda x: x == -1, [FLOATS]),
        (lambda x: x != x, [np.float32([1, np.nan])]),
        (lambda x: -1 != x, [A]),  # noqa: SIM300
        (lambda x: np.arange(8) == x, [A]),
        (lambda x: x == 0.5, [A]),
        (lambda x: x != -1, [np.uint8([0, 255])]),
        (lambda x, y: x == y, [A, FLOATS]),
        (lambda x: (x > 0) == (x < 7), [A]),
        (lambda x: (x > 0) > (x < 7), [A]),
        (lambda x: x[x != -1], [FLOATS]),
        (lambda x: x * (x != -1), [FLOATS]),
        (lambda x: x / 10, [A]),
        (lambda x: 3 / x, [B]),
        (lambda x, y: x / y, [A, B.astype(np.int32)]),
        (lambda x: (x > 0).sum() / (x != 0).sum(), [A]),
        (lambda x: (x > 0) / (x != 9), [A]),
        (lambda x: x.mean(), [B]),
        (lambda x: x.sum(), [np.int8([100, 100])]),
        (lambda x: x.cumsum(), [np.int32([2**30, 2**30])]),
        (lambda x: (x > -9).prod(), [A]),
        (lambda x: x * 2.0, [A]),
        (lambda x: x * 0.5, [A]),
        (lambda x: x * np.linspace(0, 1, 8), [A]),
        (lambda x: x > 0.5, [A]),
        (lambda x: x // 1.5, [A]),
        (lambda x, y: x % y, [FLOATS, B]),
        (lambda x: x.clip(-0.5, 2.5), [A]),
        (lambda x, y: x.clip(y), [FLOATS, B]),
        (lambda x: 1 - (x > 0), [A]),
        (lambda x: (x > 0) ** 2, [A]),
        (lambda x: (x > 0) + (x < 7), [A]),
        (lambda x: (x > 0) * (x < 7), [A]),
        (lambda x: sum([x > 0, x < 7]), [A]),
        (lambda x, y: x + y, [FLOATS, HALVES]),
        (lambda x, y: x @ y, [FLOATS, A]),
    ],
)
def test_in_a_users_function_types_mix_and_elements_compare(function, arrays):
    found = computed(emitting(by_user=True)(function), *arrays)
    assert found.dtype.kind == function(*arrays).dtype.kind
    np.testing.assert_allclose(found, function(*arrays), rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 1 if x == 0 else 2,
        lambda x: x in [x + 1],
        lambda x: 3 in x,
        lambda x: x.size(0) == 3 and x,
        lambda x: max(x, x + 1),
        lambda x: (x > 0) - (x > 1),
        lambda x: x**-1,
        lambda x: ortgrad.op.Max(x, np.float32([0.5])),
    ],
)
def test_what_a_graph_cannot_say_is_refused(function):
    x = placeholder(Spec(DataType.INT64, (dims.named("n"),)))
    with emitting(by_user=True), pytest.raises(ortgrad.OrtgradError):
        function(x)


def test_tensors_stay_keys_in_a_users_function_and_compare_identity_outside():
    x, y = (placeholder(Spec(DataType.FLOAT, (3,))) for _ in range(2))
    with emitting(by_user=True):
        assert {x: 1, y: 2}[y] == 2 and None not in [x, y]
    assert x != y and [x, y].index(y) == 1


def test_a_users_rule_compares_elements():
    source = parse("m (float[8] x) => (float[8] y) { y = Relu(x) }")
    rules = {"Relu": lambda ctx, dy: dy * (ctx.inputs[0] != -1) / (ctx.inputs[0] == -1).sum()}
    found = gradients(ortgrad.gradient_graph(source, wrt="x", rules=rules), {"x": FLOATS}, y=FLOATS)
    np.testing.assert_allclose(found["x"], FLOATS * (FLOATS != -1) / 2)
