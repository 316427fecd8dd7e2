"""A trainer computes only the position that a Gather reads, where that changes no result."""

import numpy as np
import pytest

import ortgrad
from gradient_builders.core import topological
from tests.graphs import normal, parse
from tests.oracle import assert_close, finite_differences, session
from tests.trainer.common import trainer

WEIGHTS = {"w": normal(4, 4), "v": normal(4, 4, seed=1), "b": normal(4), "at": normal(3, 1)}
CONSTANTS = """
    first = Constant<value_int = 0>()  last = Constant<value_int = -1>()
    tokens = Constant<value_ints = [1]>()  channels = Constant<value_ints = [-1]>()
    two = Constant<value_float = 2.0>()
"""
# What follows `h = MatMul(x, w)`, and how many positions the products are left with.
CASES = {
    "a block": (
        """n = LayerNormalization(h, b, b)  f = MatMul(n, v)  g = Tanh(f)  r = Add(g, n)
        y = Gather<axis = 1>(r, first)""",
        [1, 1],
    ),
    "spelled out": (
        """m = ReduceMean(h, channels)  c = Sub(h, m)  s = Pow(c, two)  e = ReduceMean(s, channels)
        d = Add(e, two)  r = Sqrt(d)  n = Div(c, r)  y = Gather<axis = -2>(n, last)""",
        [1],
    ),
    "a weight for each position": ("g = Mul(h, at)  y = Gather<axis = 1>(g, last)", [1]),
    "after mixing": (
        "s = Softmax<axis = 1>(h)  f = MatMul(s, v)  y = Gather<axis = 1>(f, first)",
        [3, 1],
    ),
    "a mean over positions": (
        "m = ReduceMean(h, tokens)  c = Sub(h, m)  y = Gather<axis = 1>(c, first)",
        [3],
    ),
    "a norm over positions": (
        "n = LayerNormalization<axis = 1>(h, table)  y = Gather<axis = 1>(n, first)",
        [3],
    ),
    "two positions": (
        "p = Gather<axis = 1>(h, first)  q = Gather<axis = 1>(h, last)  y = Mul(p, q)",
        [3],
    ),
    "a channel": ("y = Gather<axis = 2>(h, first)", [3]),
}


def model_of(body):
    text = f"g (float[N, 3, 4] x) => (y) {{ {CONSTANTS} h = MatMul(x, w)  {body} }}"
    weights = {**WEIGHTS, "table": normal(3, 4)}
    used = text.replace(",", " ").replace(")", " ").split()
    return parse(text, **{name: w for name, w in weights.items() if name in used})


def positions(made):
    nodes = topological([made._state.step.backward.loss])
    return [node.input().shape[1] for node in nodes if node.op_type == "MatMul"]


@pytest.mark.parametrize(("body", "expected"), CASES.values(), ids=list(CASES))
def test_products_shrink_and_the_gradients_stay(body, expected):
    model, x = model_of(body), normal(2, 3, 4)
    weights = {w.name: WEIGHTS.get(w.name, normal(3, 4)) for w in model.graph.initializer}
    made = trainer(model, "mse", train=list(weights))
    assert positions(made) == expected

    inputs = "".join(f", float{list(w.shape)} {name}" for name, w in weights.items())
    text = f"g (float[N, 3, 4] x{inputs}) => (y) {{ {CONSTANTS} h = MatMul(x, w)  {body} }}"
    forward, feed = session(parse(text)), {"x": x, **weights}
    y = forward(feed)["y"]
    gradients = made.gradients({"x": x, "target": np.zeros_like(y)})
    for name in weights:
        wanted = finite_differences(forward, feed, {"y": 2 * y / y.size}, name)
        assert_close(gradients[name], wanted, 1e-3, name)


def test_a_stopped_tensor_and_a_node_with_a_users_rule_stay_whole():
    model = model_of("g = Tanh(h)  f = MatMul(g, v)  y = Gather<axis = 1>(f, first)")
    stopped = trainer(model, "mse", stop="g")
    assert positions(stopped) == [3, 1] and stopped.unreached == ["w"]
    ruled = trainer(model, "mse", rules={"Tanh": ortgrad.Rule(lambda ctx, dy: dy)})
    assert positions(ruled) == [3, 1]


def test_a_size_that_may_be_broadcast_is_not_cut():
    text = f"""g (float[N, T, 4] x, float[N, S, 4] z) => (y) {{ {CONSTANTS}
        h = MatMul(x, w)  s = Add(h, z)  y = Gather<axis = 1>(s, last) }}"""
    x, z, w = normal(2, 1, 4), normal(2, 3, 4), WEIGHTS["w"]
    made = trainer(parse(text, w=w), "mse")
    y = x[:, 0] @ w + z[:, -1]
    gradient = made.gradients({"x": x, "z": z, "target": np.zeros_like(y)})["w"]
    assert_close(gradient, x[:, 0].T @ y * 2 / y.size, 1e-5, "w")
