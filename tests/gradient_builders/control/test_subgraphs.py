"""What finite differences cannot show about If, Loop, Scan and sequences."""

import numpy as np
import onnx
import pytest

import ortgrad
from tests.gradient_builders.sample import Sample, floats
from tests.gradient_builders.samples import control, sequences
from tests.oracle import assert_close, assert_gradients, is_float, session

ROW = floats(8)
HEADER = '<ir_version: 10, opset_import: ["" : 21, "my" : 1]>'
# Each applies `%s`, which makes `out` from `s`, to `x`: the loops do so twice.
HOLDERS = {
    "If": """y = If(c) <then_branch = t () => (float[?] out) { s = Identity(x) %s },
                        else_branch = e () => (float[?] same) { same = Identity(x) }>""",
    "Loop": """y = Loop(n, c, x) <body = b (int64 i, bool go, s) => (bool on, float[?] out) {
                   on = Identity(go) %s }>""",
    "Scan": "y = Scan(x, steps) <num_scan_inputs = 1, body = b (s, i) => (float[?] out) { %s }>",
}


def holding(holder, body, **more):
    source = f"{HEADER} g () => (y) <bool yes = {{1}}, float half = {{0.5}}> {{ %s }}"
    inputs = {"x": ROW, "c": np.array(True), "n": np.array(2), "steps": np.arange(2), **more}
    return Sample.text(holder, source % (HOLDERS[holder] % body), **inputs)


def every_node(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from every_node(attribute.g)


def operators(model):
    return [node.op_type for node in every_node(model.graph)]


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    "body",
    [
        "noise = RandomNormalLike(x) out = Mul(s, noise)",
        "noise = RandomUniform<shape = [8]>() e = Exp(noise) out = Mul(s, e)",
        "out = Dropout(s, half, yes)",
        HOLDERS["If"].replace("s = Identity(x) ", "").replace("out", "o").replace("y =", "out =")
        % "noise = RandomNormalLike(s) o = Mul(s, noise)",
    ],
    ids=["like", "no_inputs", "dropout", "nested"],
)
def test_the_backward_pass_sees_what_the_forward_pass_drew(holder, body):
    sample = holding(holder, body)
    built = ortgrad.gradient_graph(sample.model(), "y", "x", seed_with_ones=True)
    for optimize in (False, True):
        results = session(built.model, optimize)(sample.feed())
        assert_close(results["x_grad"], results["y"] / ROW, 1e-5)  # y is x times what was drawn


def test_each_iteration_draws_anew():
    source = """g () => (y) { y = Scan(x) <num_scan_inputs = 1, body = b (s) => (out) {
        noise = RandomUniform<shape = [4]>() out = Mul(s, noise) }> }"""
    sample = Sample.text("Scan", source, x=floats(2, 4))
    built = ortgrad.gradient_graph(sample.model(), "y", "x", seed_with_ones=True)
    first, second = session(built.model)(sample.feed())["x_grad"]
    assert not np.allclose(first, second)


DRAW_OF_ANY_SHAPE = """some = Compress(s, keep) noise = RandomNormalLike(some)
    m = Mul(some, noise) square = Mul(m, m) total = ReduceSum(square) out = Add(total, x)"""


def test_a_draw_that_a_scan_cannot_stack_is_refused():
    sample = holding("Scan", DRAW_OF_ANY_SHAPE, keep=ROW > 0)
    with pytest.raises(ortgrad.OrtgradError, match=r"RandomNormalLike.*drawing again"):
        ortgrad.gradient_graph(sample.model(), "y", "x")


def test_a_loop_keeps_draws_of_any_shape():
    sample = holding("Loop", DRAW_OF_ANY_SHAPE, keep=ROW > 0, n=np.array(1))
    built = ortgrad.gradient_graph(sample.model(), "y", "x", seed_with_ones=True)
    results = session(built.model)(sample.feed())
    total = (results["y"] - ROW).mean()  # it is quadratic in x, so x . its gradient is twice it
    assert np.vdot(results["x_grad"] - 1, ROW) == pytest.approx(2 * len(ROW) * total, rel=1e-4)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_capture_that_no_gradient_reaches_is_none(holder):
    sample = holding(holder, "size = Shape(w) e = Expand(s, size) out = Sin(e)", w=ROW)
    built = ortgrad.gradient_graph(sample.model(), "y", ["x", "w"], materialize_grads=False)
    assert built.grads == {"x": "x_grad", "w": None}


TWO_STATES = f"""{HEADER} g () => (y, z) {{
    y, z = Loop(n, "", a, b)
        <body = l (int64 i, bool go, s, t) => (bool on, float[?] p, float[?] q) {{
        on = Identity(go) p = Mul(s, v) m = Mul(t, w) q = my.Unknown(m)
    }}>
}}"""


def test_a_state_that_no_gradient_reaches_needs_no_rule_and_no_work():
    sample = Sample.text("Loop", TWO_STATES, n=np.array(2), a=ROW, b=ROW, v=ROW, w=ROW)
    built = ortgrad.gradient_graph(sample.model(), "y", list("abvw"), materialize_grads=False)
    assert [name for name, grad in built.grads.items() if grad is None] == ["b", "w"]


def test_missing_rules_in_bodies_are_listed_with_the_rest():
    source = f"""{HEADER} g () => (y) {{
        first = my.Before(x)
        second = If(c) <then_branch = t () => (float[?] p) {{ p = my.Then(first) }},
                        else_branch = e () => (float[?] q) {{ q = my.Else(first) }}>
        y, z = Loop(n, "", second, x)
            <body = b (int64 i, bool go, s, u) => (bool on, float[?] v, float[?] w) {{
            on = Identity(go) a = my.Direct(s) v = Add(a, u) w = my.Carried(u)
        }}>
    }}"""
    sample = Sample.text("", source, x=ROW, c=np.array(True), n=np.array(2))
    with pytest.raises(ortgrad.OrtgradError, match='between "x" and "y"') as caught:
        ortgrad.gradient_graph(sample.model(), "y", "x")
    for name in ("Before", "Then", "Else", "Direct", "Carried"):
        assert str(caught.value).count(f"my::{name}") == 1


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_users_rule_applies_inside_a_body(holder):
    sample = holding(holder, "out = Round(s)")
    rules = {"Round": lambda ctx, dy: 3 * dy}
    built = ortgrad.gradient_graph(sample.model(), "y", "x", seed_with_ones=True, rules=rules)
    expected = np.full(8, 3.0 if holder == "If" else 9.0)
    assert_close(session(built.model)(sample.feed())["x_grad"], expected, 1e-6)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_weight_stored_in_a_body_is_a_parameter(holder):
    sample = holding(holder, "w = Constant<value = float[1] {1.5}>() out = Mul(s, w)")
    built = ortgrad.gradient_graph(sample.model(), "y", "w", seed_with_ones=True)
    feed = sample.feed() | {"x": abs(ROW)}
    expected = abs(ROW).sum(keepdims=True) * (1 if holder == "If" else 2 * 1.5)
    assert_close(session(built.model)(feed)["w_grad"], expected, 1e-6)


def test_the_gradient_of_an_inner_tensor_that_a_loop_reads_and_starts_from():
    source = """g () => (y) { h = Exp(x)
        y = Loop(n, "", h) <body = b (int64 i, bool go, s) => (bool on, out) {
            on = Identity(go) out = Mul(s, h) }> }"""
    sample = Sample.text("Loop", source, x=ROW, n=np.array(2))
    built = ortgrad.gradient_graph(sample.model(), "y", "h", seed_with_ones=True)
    assert_close(session(built.model)(sample.feed())["h_grad"], 3 * np.exp(2 * ROW), 1e-5)


def test_third_order():
    sample = Sample.text(
        "Scan", control.SCAN % "", h=floats(1, 1), xs=floats(2, 1, 1), w=floats(1, 1), v=floats(1)
    )
    assert_gradients(sample.model(dtype=np.float64), sample.feed(np.float64), order=3)


@pytest.mark.parametrize(
    ("sample", "gone"),
    [
        (Sample.text("If", control.GUARDED_SQUEEZE, x=floats(2, 1, 3)), "If"),
        (
            Sample.text("Loop", control.LOOP, n=np.array(3), c=True, h=control.H, w=control.W),
            "Loop",
        ),
        (
            Sample.text("unbind", sequences.PICK % "<keepdims = 0>(x)", x=floats(3, 2), at=1),
            "Sequence",
        ),
        (
            Sample.text(
                "stack", sequences.APPEND % "axis = 0, new_axis = 1", x=floats(3, 8), h=ROW
            ),
            "Sequence",
        ),
        (Sample.text("Optional", sequences.OPTIONAL, x=ROW), "Optional"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_what_can_be_proved_needless_is_gone(sample, gone):
    built = ortgrad.gradient_graph(
        sample.model(), wrt=[n for n, x in sample.feed().items() if is_float(x)]
    )
    assert not [name for name in operators(built.model) if gone in name]


def test_a_sequence_may_be_an_input_and_an_output():
    model = onnx.parser.parse_model(f"""{HEADER}
        g (seq(float[8]) given, float[8] x) => (seq(float[8]) longer, float[?] y) {{
            e = Exp(x) longer = SequenceInsert(given, e) y = ConcatFromSequence<axis = 0>(longer)
        }}""")
    built = ortgrad.gradient_graph(model, wrt="x", seed_with_ones=True)
    results = session(built.model)({"given": [ROW, ROW], "x": ROW})
    assert len(results["longer"]) == 3
    assert_close(results["x_grad"], np.exp(ROW), 1e-6)
