import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ortgrad
from ortgrad import OrtgradError, Rule, gradient_graph, op, register_gradient
from tests.graphs import gradients, normal, operators, parse

pytestmark = pytest.mark.usefixtures("own_registry")

X = normal(2, 4)
CUBE = """
    <domain: "my", opset_import: ["" : 21]>
    Cube <gain: float = 2.0> (a) => (b) {
        g = Constant<value_float: float = @gain>()
        [square] s = Mul(a, a)  c = Mul(s, a)  b = Mul(c, g)
    }"""


def model(body, functions="", opset=21):
    return parse(f"m (float[n, 4] x) => (float[n, 4] y) {{ {body} }} {functions}", opset)


def slope(model, **options):
    return gradients(gradient_graph(model, wrt="x", seed_with_ones=True, **options), {"x": X})["x"]


def times(factor):
    return lambda ctx, dy: dy * factor


def test_which_rule_wins():
    chain = model("[first] r = Round(x)  [second] y = Round(r)")
    assert_array_equal(slope(chain), 0)
    with pytest.raises(OrtgradError, match="override=True"):
        register_gradient("Round")(times(2))
    register_gradient("Round", override=True)(times(2))
    assert_array_equal(slope(chain), 4)
    assert_array_equal(slope(chain, rules={"Round": times(3)}), 9)
    assert_array_equal(slope(chain, rules={"Round": times(3)}, node_rules={"first": times(5)}), 15)
    assert_array_equal(slope(chain, node_rules={"first": times(5), "*": times(7)}), 35)
    assert_array_equal(slope(chain), 4)  # those were for one call


def test_a_second_rule_for_a_custom_operator_needs_override():
    register_gradient("Warp", domain="my")(times(2))
    with pytest.raises(OrtgradError, match="override=True"):
        register_gradient("Warp", domain="my")(times(3))


@pytest.mark.parametrize("key", ["my::Cube", ("my", "Cube")])
def test_a_function_is_inlined_unless_it_has_a_rule(key):
    cubed = model("y = my.Cube(x)", CUBE)
    assert_allclose(slope(cubed), 6 * X**2, rtol=1e-5)
    rules = {key: lambda ctx, dy, *, gain: dy * gain}
    assert "Cube" in operators(gradient_graph(cubed, wrt="x", rules=rules).model)
    assert_array_equal(slope(cubed, rules=rules), 2)


def test_node_rules_reach_calls_and_the_nodes_inside_them():
    cubed = model("[call] y = my.Cube(x)", CUBE)
    assert_array_equal(slope(cubed, node_rules={"ca?l": times(5)}), 5)
    silent = {"call/square": lambda ctx, dy: (None, None)}
    assert_allclose(slope(cubed, node_rules=silent), 2 * X**2, rtol=1e-5)


def test_a_rule_that_emits_its_own_operator_has_every_order():
    def rule(ctx, dy):
        return dy * op.Grow(ctx.inputs[0], domain="my")

    built = gradient_graph(model("y = my.Grow(x)"), wrt="x", order=2, rules={"my::Grow": rule})
    assert "Grow" in operators(built.model)


@pytest.mark.parametrize(
    ("operator", "opset"),
    [("Mish", 21), ("MeanVarianceNormalization<axes = [1]>", 21), ("Softmax", 11), ("Swish", 24)],
)
def test_rules_win_over_lowering(operator, opset):
    lowered = model(f"[it] y = {operator}(x)", opset=opset)
    assert_array_equal(slope(lowered, node_rules={"it": times(5)}), 5)
    assert_array_equal(slope(lowered, rules={operator.partition("<")[0]: times(5)}), 5)


def test_rules_stop_and_wrt_win_over_fusion():
    silu = model("[gate] s = Sigmoid(x)  y = Mul(x, s)")
    sigmoid = 1 / (1 + np.exp(-X))
    assert_allclose(slope(silu, stop="s"), sigmoid, atol=1e-6)
    for options in ({"node_rules": {"gate": times(1)}}, {"rules": {"Sigmoid": times(1)}}):
        assert_allclose(slope(silu, **options), sigmoid + X, atol=1e-6)
    built = gradient_graph(silu, wrt=["x", "s"], seed_with_ones=True)
    assert_array_equal(gradients(built, {"x": X})["s"], X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": {"Rund": times(1)}}, 'no operator of the model. Did you mean "Round"'),
        ({"node_rules": {"runder": times(1)}}, 'no node of the model. Did you mean "rounder"'),
        ({"rules": {"Round": 1}}, "is a function or an ortgrad.Rule"),
    ],
)
def test_rules_that_would_do_nothing_are_errors(options, message):
    with pytest.raises(OrtgradError, match=message):
        slope(model("[rounder] y = Round(x)"), **options)


def test_what_a_rule_is_told():
    def rule(ctx, dy, *, alpha, transB):
        assert (alpha, transB, ctx.attrs["beta"]) == (1.0, 1, 1.0)
        assert [t.name for t in (*ctx.inputs, *ctx.outputs)] == ["x", "w", "y"]
        assert ctx.needs_input_grad == (True, False, False)
        return ctx.op.MatMul(dy, ctx.inputs[1]), None

    w = normal(4, 4)
    gemm = parse("m (float[n, 4] x) => (y) { y = Gemm<transB = 1>(x, w) }", w=w)
    assert_allclose(slope(gemm, rules={"Gemm": rule}), np.ones((2, 4)) @ w, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "is_none"),
    [({}, False), ({"materialize_grads": False}, True), ({"nondifferentiable_outputs": [1]}, True)],
)
def test_outputs_without_a_gradient(options, is_none):
    def rule(ctx, da, db):
        assert (db is None) == is_none
        return op.Concat(da, da if is_none else db, axis=1)

    halves = model("a, b = Split<axis = 1, num_outputs = 2>(x)  y = Concat<axis = 1>(a, a)")
    result = slope(halves, rules={"Split": Rule(rule, **options)})
    assert_array_equal(result[0], [2, 2, 2 * is_none, 2 * is_none])


def test_an_output_declared_not_differentiable_needs_no_rules_after_it():
    halves = model("a, b = my.Two(x)  c = my.Unknown(b)  y = Add(a, c)")
    rules = {"my::Two": Rule(lambda ctx, da, db: da, nondifferentiable_outputs=[1])}
    assert gradient_graph(halves, wrt="x", rules=rules).grads == {"x": "x_grad"}


def test_a_rule_may_speak_an_older_opset():
    def rule(ctx, dy):
        return ctx.op.Unsqueeze(ctx.op.ReduceSum(dy, axes=[1], keepdims=0), axes=[1]).expand_like(
            dy
        )

    register_gradient("Round", opset=11, override=True)(rule)
    assert_array_equal(slope(model("y = Round(x)")), 4)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda dy: (dy, dy), "returned 2 results for 1 inputs"),
        (lambda dy: 1.0, "returned a float"),
        (lambda dy: op.Cast(dy, to=11), r"returned float64\[n, 4\] .* float32\[n, 4\]"),
        (lambda dy: dy.sum(0), r"returned float32\[4\] .* float32\[n, 4\]"),
        (lambda dy: dy.slice(1, 1), r"returned float32\[n, 3\]"),
        (lambda dy: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_bad_result_names_the_rule_and_the_node(result, message):
    def faulty(ctx, dy):
        return result(dy)

    with pytest.raises(OrtgradError, match=rf'"faulty" for Round \(node "it"\) {message}'):
        slope(model("[it] y = Round(x)"), rules={"Round": faulty})


def test_a_built_in_rule_is_not_blamed_for_a_broken_export():
    broken = parse("g (float[n,2] x) => (float[n,4] y) { [it] y = MatMul(x, w) }", w=normal(4, 4))
    with pytest.raises(OrtgradError, match=r'shapes at MatMul \(node "it"\) .* export it again'):
        gradient_graph(broken, wrt="w")


def test_missing_rules_are_named_together_and_only_on_the_path():
    blocked = model("[one] a = my.Warp(x)  b = Sin(a)  [two] c = my.Twist(b)  y = Add(c, x)")
    with pytest.raises(OrtgradError, match=r'my::Warp \(node "one"\), my::Twist \(node "two"\)'):
        gradient_graph(blocked, wrt="x")
    assert gradient_graph(blocked, wrt="c").grads == {"c": "c_grad"}
    assert gradient_graph(blocked, wrt="x", stop="c").grads == {"x": "x_grad"}


def test_rules_from_a_file(tmp_path):
    file = tmp_path / "rules.py"
    with pytest.raises(OrtgradError, match="no file of rules"):
        ortgrad.load_rules(file)
    file.write_text("def broken(:")
    with pytest.raises(OrtgradError, match="SyntaxError"):
        ortgrad.load_rules(file)
    file.write_text(
        "import ortgrad\nortgrad.register_gradient('Round', override=True)(lambda ctx, dy: dy)"
    )
    ortgrad.load_rules(file)
    assert_array_equal(slope(model("y = Round(x)")), 1)


@pytest.mark.slow
def test_rules_from_an_installed_package(tmp_path):
    info = tmp_path / "warp-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: warp\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ortgrad.rules]\nwarp = warp_rules\n")
    (tmp_path / "warp_rules.py").write_text(
        "import ortgrad\nortgrad.register_gradient('Warp', domain='my')(lambda ctx, dy: dy)"
    )
    path = tmp_path / "model.onnx"
    path.write_bytes(model("y = my.Warp(x)").SerializeToString())
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    code = f"import ortgrad; ortgrad.gradient_graph({str(path)!r}, wrt='x')"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_a_rule_may_be_a_callable_object():
    @dataclass  # and so has no hash
    class Scaled:
        factor: float

        def __call__(self, ctx, dy, d_mask):  # the node leaves its mask out
            return dy * self.factor

    assert_array_equal(slope(model("y = Dropout(x)"), rules={"Dropout": Scaled(3)}), 3)


def test_a_custom_operator_may_share_a_name_with_a_standard_one():
    cast = parse("m (float[n, 4] x) => (float[n, 4] y) { a = my.Cast(w)  y = Add(x, a) }", w=X)
    assert gradient_graph(cast, wrt="x").grads == {"x": "x_grad"}
