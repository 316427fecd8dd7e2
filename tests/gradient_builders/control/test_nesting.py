"""Deep nests of loops, whose cost must not double with each level."""

import numpy as np
import pytest

import ortgrad
from gradient_builders.core import Body
from ortgrad.graph import limits
from tests.graphs import gradients, parse
from tests.oracle import ON_OLDEST_RUNTIME

pytestmark = pytest.mark.slow

X, W = np.float32([5, 7]), np.float32([2, 3])
# A second state for each loop: its start, its type, and nodes that make `u` and `s` of `t` and `a`.
STATES = {
    "steady": ("list", "int64[1]", "u# = Identity(t#) s# = Identity(a#)"),
    "growing": ("list", "int64[?]", "u# = Concat<axis = 0>(t#, list) s# = Identity(a#)"),
    "without_seed": ("w", "float[2]", "u# = Neg(t#) s# = Add(a#, t#)"),
}


def nest(depth, state):
    """Each loop runs once, and the innermost multiplies by `w`."""
    start, kind, nodes = STATES[state]
    text = f"y{depth} = Mul(s{depth}, w)"
    for level in range(depth, 0, -1):
        loop = f"""y@, last# = Loop(once, "", s@, {start}) <body = b# (
            int64 i#, bool c#, float[2] a#, {kind} t#) => (bool k#, float[2] y#, {kind} u#) {{
            k# = Identity(c#) {nodes} %s }}>"""
        text = loop.replace("@", str(level - 1)).replace("#", str(level)) % text
    constants = "<int64 once = {1}, int64[1] list = {1}>"
    return parse(f"m (float[2] s0) => (float[2] y0) {constants} {{ {text} }}", w=W)


def checked(depth, state):
    built = ortgrad.gradient_graph(nest(depth, state), wrt=["s0", "w"], seed_with_ones=True)
    found = gradients(built, {"s0": X})
    assert found["s0"].tolist() == W.tolist()
    assert found["w"].tolist() == (X + 2 * depth * W * (state == "without_seed")).tolist()


@pytest.mark.xfail(ON_OLDEST_RUNTIME, run=False, reason="Its loader hangs on so deep a nest.")
def test_the_deepest_nest_allowed():
    checked(limits.MAX_DEPTH - 1, "steady")


@pytest.mark.parametrize("state", ["growing", "without_seed"])
def test_searches_for_fixed_points_do_not_multiply(state, monkeypatch):
    trace, counts = Body.trace, []

    def counted(*arguments):
        counts[-1] += 1
        return trace(*arguments)

    monkeypatch.setattr(Body, "trace", counted)
    for depth in (6, 7):
        counts.append(0)
        checked(depth, state)
    assert counts[1] < 1.7 * counts[0]
