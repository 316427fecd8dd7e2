import itertools

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ortgrad
from ortgrad import OrtgradError
from ortgrad.function.passes import MAX_PATTERNS
from tests.graphs import normal, parse
from tests.oracle import finite_differences, session

W, A, B = normal(4, 4), normal(4, 2), normal(4, 3)
HEADS = parse(
    """heads (float[n, 4] x) => (float[n, 2] a, float[n, 3] b, int64[n, 1] label) {
        z = MatMul(x, w)
        h = Tanh(z)
        a = MatMul(h, wa)
        u = MatMul(h, wb)
        b = Sin(u)
        label = ArgMax<axis = 1>(a)
    }""",
    w=W,
    wa=A,
    wb=B,
)
X, DA, DB = normal(5, 4), normal(5, 2), normal(5, 3)


def expected(x, da, db):
    h = np.tanh(x @ W)
    du = db * np.cos(h @ B)
    return {"w": x.T @ ((da @ A.T + du @ B.T) * (1 - h * h)), "wa": h.T @ da, "wb": h.T @ du}


def backward_operators(function, *seeded):
    return [
        node.op_type
        for node in function._passes_for({}).backward_for(frozenset(seeded)).graph.nodes
    ]


@pytest.mark.parametrize("materialize", [True, False])
@pytest.mark.parametrize("rows", [1, 5])
def test_each_pattern_of_seeds_gives_the_closed_form(materialize, rows, device):
    function = ortgrad.Function(HEADS, materialize_grads=materialize, device=device, tf32=False)
    x, da, db = X[:rows], DA[:rows], DB[:rows]
    outputs, backward = function.vjp({"x": x})
    assert_allclose(outputs["a"], np.tanh(x @ W) @ A, atol=1e-5)
    for has_a, has_b in itertools.product([True, False], repeat=2):
        grads = backward({"a": da if has_a else None} | ({"b": db} if has_b else {}))
        reached = {"w": has_a or has_b, "wa": has_a, "wb": has_b}
        for name, value in expected(x, da * has_a, db * has_b).items():
            if reached[name] or materialize:
                assert_allclose(grads[name], value, atol=1e-4)
            else:
                assert grads[name] is None


def test_an_unused_head_does_none_of_its_work_and_the_forward_pass_is_not_repeated():
    function = ortgrad.Function(HEADS, materialize_grads=False)
    both, one = backward_operators(function, "a", "b"), backward_operators(function, "a")
    assert "Cos" in both and not {"Tanh", "Sin"} & set(both)
    assert not {"Cos", "Add", "Expand"} & set(one)
    assert sum(name in ("MatMul", "Gemm") for name in one) == 3


@pytest.mark.parametrize(
    "body",
    [
        "h = Sin(x)  a, p = Split<axis = 1, num_outputs = 2>(h)  b = Exp(p)  c = Tanh(h)",
        "a = Sin(x)  b = Tanh(a)  c = Mul(a, b)",
        "a = Sin(x)  b = Identity(a)  c = Add(a, x)",
        """i = Constant<value = int64[2] {0, 0}>()  h = Sin(x)  a = Gather(h, i)
           j = Constant<value = int64 {1}>()  b = Gather<axis = 1>(h, j)  c = Cos(b)""",
    ],
)
def test_pruning_is_right_wherever_branches_meet(body):
    model = parse(f"m (float[n, 4] x) => (a, b, c) {{ {body} }}")
    feed = {"x": normal(3, 4)}
    outputs, backward = ortgrad.Function(model, "x", materialize_grads=False).vjp(feed)
    for names in ("a", "b", "c", "ab", "ac", "bc", "abc"):
        seeds = {name: normal(*outputs[name].shape, seed=ord(name)) for name in names}
        reference = finite_differences(session(model), feed, seeds, "x")
        assert_allclose(backward(seeds)["x"], reference, atol=1e-3, err_msg=names)


def test_only_what_backward_reads_is_kept():
    model = parse(
        """m (float[n, 1000] x) => (y) {
            a = Neg(x)  b = Tanh(a)  c = Flatten<axis = 0>(b)  d = Neg(c)  y = ReduceSum(d)
        }"""
    )
    x = normal(10, 1000)
    _, backward = ortgrad.Function(model, "x").vjp({"x": x})
    assert x.nbytes <= backward.saved_bytes < x.nbytes + 100  # b, and some shapes
    assert_allclose(backward({"y": np.ones((1, 1))})["x"], 1 - np.tanh(x) ** 2, atol=1e-5)


def test_a_plain_call_saves_nothing():
    function = ortgrad.Function(HEADS)
    assert_allclose(function({"x": X})["b"], np.sin(np.tanh(X @ W) @ B), atol=1e-5)
    assert list(function._passes_for({}).plain.graph.outputs) == ["a", "b", "label"]


@pytest.mark.parametrize(
    "body",
    [
        "r = Constant<value_float = 0.5>()  t = Constant<value = bool {1}>()  y = Dropout(x, r, t)",
        "r = RandomUniform<shape = [100]>()  s = Sqrt(r)  y = Mul(x, s)",
    ],
)
def test_backward_uses_the_random_numbers_of_its_own_forward_pass(body):
    onnxruntime.set_seed(2)  # 0 draws one mask twice, and the training wheel takes PyTorch's seed
    function = ortgrad.Function(parse(f"m (float[100] x) => (y) {{ {body} }}"), "x")
    ones = np.ones(100, np.float32)
    calls = [function.vjp({"x": ones}) for _ in range(2)]
    assert not np.array_equal(calls[0][0]["y"], calls[1][0]["y"])
    for outputs, backward in calls * 2:
        assert_allclose(backward({"y": ones})["x"], outputs["y"])


def test_the_caller_may_overwrite_inputs_outputs_and_gradients():
    function = ortgrad.Function(parse("m (float[3] x) => (y) { s = Sin(x) y = Exp(s) }"), "x")
    x = normal(3)
    reference = np.cos(x) * np.exp(np.sin(x))
    outputs, backward = function.vjp({"x": x})
    x[:] = outputs["y"][:] = 0
    for _ in range(2):
        gradient = backward({"y": np.ones(3)})["x"]
        assert_allclose(gradient, reference, rtol=1e-5)
        gradient[:] = 0


def test_the_cache_of_backward_passes_is_bounded():
    body = " ".join(f"{name} = Sin(x)" for name in "abcd")
    model = parse(f"m (float[2] x) => (a, b, c, d) {{ {body} }}")
    function = ortgrad.Function(model, "x", materialize_grads=False)
    _, backward = function.vjp({"x": np.zeros(2)})
    for count in (1, 2):
        for names in itertools.combinations("abcd", count):
            assert_array_equal(backward(dict.fromkeys(names, (1, 1)))["x"], [count, count])
    assert function._passes_for({}).backward_for.cache_info().currsize == MAX_PATTERNS


def test_inner_tensors_stop_and_rules():
    function = ortgrad.Function(HEADS, ["h", "w"], stop="h", rules={"Sin": lambda ctx, dy: 2 * dy})
    grads = function.vjp({"x": X})[1]({"b": DB})
    assert_allclose(grads["h"], 2 * DB @ B.T, atol=1e-5)
    assert_array_equal(grads["w"], np.zeros_like(W))


def test_outputs_that_no_buffer_can_hold():
    model = parse(
        """m (float[2] x) => (float[2] y, string[2] text) { y = Exp(x)  text = Cast<to = 8>(x) }"""
    )
    outputs, backward = ortgrad.Function(model, "x").vjp({"x": [0, 1]})
    assert list(outputs["text"]) == ["0", "1"]
    assert_allclose(backward({"y": [1, 1]})["x"], [1, np.e], rtol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "seeds", "message"),
    [
        ({}, {}, 'needs a value for "x"'),
        ({"x": X, "xx": X}, {}, 'Did you mean "x"'),
        ({"x": X.T}, {}, r"must be float32\[n, 4\]"),
        ({"x": X.astype(str)}, {}, "do not fit"),
        (X, {}, "as a dict"),
        ({"x": X}, {"a": DA[:1]}, r"that output's shape, \[5, 2\]"),
        ({"x": X}, {"label": DA}, "not a float tensor"),
        ({"x": X}, {"aa": DA}, 'Did you mean "a"'),
    ],
)
def test_bad_arguments(inputs, seeds, message):
    with pytest.raises(OrtgradError, match=message):
        ortgrad.Function(HEADS).vjp(inputs)[1](seeds)


def test_sizes_of_one_name_must_be_equal_or_the_gradient_would_miss_a_broadcast():
    model = parse("m (float[n] p, float[n] q) => (y) { y = Add(p, q) }")
    feed = {"p": np.ones(1), "q": np.ones(3)}
    with pytest.raises(OrtgradError, match="input_shapes"):
        ortgrad.Function(model, "p").vjp(feed)
    _, backward = ortgrad.Function(model, "p", input_shapes={"p": ["k"]}).vjp(feed)
    assert_array_equal(backward({"y": np.ones(3)})["p"], [3])
