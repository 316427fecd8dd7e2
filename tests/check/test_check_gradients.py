import numpy as np
import pytest

import ortgrad
from models.zoo import ARCHITECTURES
from ortgrad import GradientCheckError, OrtgradError, check_gradients, op
from tests.graphs import normal, parse

# Softplus has no kernel for float64, so the second is checked in float32.
LAST = {"float64": "Tanh", "float32": "Softplus"}


def network(precision, middle="Sin"):
    body = f"z = MatMul(x, w)  h = {middle}(z)  y = {LAST[precision]}(h)"
    return parse(f"m (float[n, 4] x) => (y) {{ {body} }}", w=normal(4, 3))


def unary(body, shape="6"):
    return parse(f"m (float[{shape}] x) => (y) {{ {body} }}")


def statuses(report):
    return {(finding.order, finding.status) for finding in report.findings}


@pytest.mark.parametrize("precision", LAST)
def test_right_rules_pass_at_third_order(precision):
    # Not Sin, whose gradient the oldest runtime cannot widen to float64.
    report = check_gradients(network(precision, "Sigmoid"), order=3)
    assert statuses(report) == {(1, "passed"), (2, "passed"), (3, "passed")}
    assert report.findings[0].precision == precision
    assert [f.wrt for f in report.findings if f.order == 2] == ["x", "w", "y_grad"]


@pytest.mark.parametrize("precision", LAST)
@pytest.mark.parametrize("seed", range(3))
def test_it_catches_a_rule_that_is_a_thousandth_off(precision, seed):
    rules = {"Sin": lambda ctx, dy: 1.001 * dy * op.Cos(ctx.inputs[0])}
    with pytest.raises(GradientCheckError, match=r'failed .*"x" at order 1 is off by 1.0e-03'):
        check_gradients(network(precision), rules=rules, random_seed=seed)


@pytest.mark.parametrize("precision", LAST)
@pytest.mark.parametrize("seed", range(3))
def test_it_catches_a_rule_whose_own_derivative_is_a_thousandth_off(precision, seed):
    def sine(ctx, dy):
        (x,) = ctx.inputs
        frozen = op.Floor(x * 2.0**40) / 2.0**40  # equal to x, with no derivative
        half = op.Sin((x + 0.001 * (x - frozen)) / 2)  # the oldest runtime has no float64 Cos
        return dy * (1 - 2 * half * half)

    model = unary(
        f"h = Sin(x)  s = Constant<value = float {{9}}>()  z = Add(h, s)  y = {LAST[precision]}(z)"
    )
    if precision == "float64":
        model = unary("y = Sin(x)")
    report = check_gradients(
        model, order=2, rules={"Sin": sine}, raise_on_failure=False, random_seed=seed
    )
    assert {(f.order, f.wrt) for f in report.findings if f.status != "passed"} == {(2, "x")}
    assert report.status == "failed" and not report
    assert report.findings[0].precision == precision


@pytest.mark.parametrize("precision", LAST)
@pytest.mark.parametrize(
    "rule",
    [
        lambda ctx, dy: None,
        lambda ctx, dy: dy * float("nan"),
        lambda ctx, dy: dy * op.Cos(ctx.inputs[0]) * [1.0, 1.0, 0.0],
    ],
    ids=["nothing", "nan", "a part missing"],
)
def test_it_catches_what_a_gradient_lacks(precision, rule):
    model = unary(f"h = Sin(x)  y = {LAST[precision]}(h)", "4, 3")
    assert check_gradients(model, rules={"Sin": rule}, raise_on_failure=False).status == "failed"


def test_kinks_close_to_the_point_are_stepped_around():
    assert check_gradients(unary("y = Relu(x)", "4"), {"x": [1e-5, -1e-5, 1, -1]}, order=2)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y = Relu(x)", [0, 0, 0, 0, 1, -1]),
        ("c = Constant<value = float {1e6}>()  e = Softplus(x)  y = Add(e, c)", normal(6)),
    ],
    ids=["on a kink", "lost in rounding"],
)
def test_what_cannot_be_measured_is_neither_a_pass_nor_a_failure(body, x):
    with pytest.raises(GradientCheckError, match="inconclusive") as caught:
        check_gradients(unary(body), {"x": x})
    assert caught.value.report.status == "inconclusive"


def test_a_steep_function_is_not_judged_by_long_steps():
    assert check_gradients(unary("c = Constant<value = float {3e3}>() z = Mul(x, c) y = Sin(z)"))


def test_gradients_that_are_zero():
    model = parse(
        "m (float[3, 5] x, float[2] idle) => (y) { z = Add(x, b) s = Softmax(z) y = Softplus(s) }",
        b=normal(3, 1),
    )
    assert len(check_gradients(model, wrt=["x", "idle", "b"]).findings) == 3


def test_inner_tensors_narrow_a_fault_down():
    rules = {"Sin": lambda ctx, dy: dy}
    report = check_gradients(
        network("float64"), wrt=["z", "h"], rules=rules, raise_on_failure=False
    )
    assert {f.wrt: f.status for f in report.findings} == {"z": "failed", "h": "passed"}


def test_inputs_are_made_up_within_their_domains():
    model = parse(
        """m (int64[n, t] ids, int64[n, t] mask, float[n, t, 3] x) => (y) {
            e = Gather(table, ids)  l = Log(x)  p = Mul(e, l)
            m = Cast<to = 1>(mask)  total = ReduceMin(m)  y = Div(p, total)
        }""",
        table=normal(5, 3),
    )
    assert check_gradients(model)
    assert check_gradients(model, {"ids": [[4, 4, 0]]})


def test_half_precision_is_checked_in_a_wider_type():
    report = check_gradients(parse("m (float16[4] x) => (y) { y = Tanh(x) }"), order=2)
    assert report.findings[0].precision == "float64"


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("r = RandomUniformLike(x)  y = Mul(x, r)", {}, "differs from run to run"),
        ("y = Log(x)", {"inputs": {"x": -np.ones(6)}}, "not finite"),
        ("y = Sin(x)", {"inputs": {"xx": np.ones(6)}}, 'Did you mean "x"'),
        ("y = Sin(x)", {"order": 0}, "order must be"),
        ("y = Sin(x)", {"tolerance": -1}, "tolerance must"),
    ],
)
def test_what_cannot_be_checked_is_refused(body, options, message):
    with pytest.raises(OrtgradError, match=message):
        ortgrad.check_gradients(unary(body), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"), [("resnet_inference", "float32"), ("gpt2", "float64")]
)
def test_real_architectures_with_made_up_inputs(name, precision):
    """The runtime has no Conv in float64."""
    path = ARCHITECTURES[name].export("torchscript")
    first = check_gradients(path, threads=1).findings[0]
    assert (first.status, first.precision) == ("passed", precision)
    rules = {"Add": ortgrad.Rule(lambda ctx, dy: (1.001 * dy, 1.001 * dy), broadcasts=True)}
    with pytest.raises(GradientCheckError, match="failed"):
        check_gradients(path, wrt=first.wrt, rules=rules, threads=1)
