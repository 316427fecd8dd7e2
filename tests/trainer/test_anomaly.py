"""A step that is not finite says how to find the cause, and `detect_anomaly` names it."""

import numpy as np
import onnx
import pytest

from ortgrad import DivergedError, op
from ortgrad.cli import main
from tests.graphs import parse
from tests.trainer.common import DATA, assert_same, stateful, trainer


def model(nodes, w=(1, 2), rows="N"):
    """Each node is named after its output."""
    text = f"g (float[{rows}, 2] x) => (float[{rows}, 2] y) {{ h = Mul(x, w) {nodes} }}"
    made = parse(text, w=np.array(w, "f"))
    for node in made.graph.node:
        node.name = node.output[0]
    return made


def batch(*x):
    return {"x": np.array([x], "f"), "target": np.ones((1, 2), "f")}


def detecting(made, loss="mse", **options):
    return trainer(made, loss, "sgd", train="w", detect_anomaly=True, **options)


MASKED = """zero = Constant<value_float=0.0>() is_positive = Greater(h, zero)
    harmless = Log(h) a = Where(is_positive, harmless, h) y = Acosh(a)"""
THROUGH_A_SEQUENCE = """a = Acosh(h) s = SequenceConstruct(a, h)
    first = Constant<value_int=0>() y = SequenceAt(s, first)"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "x", "cause"),
    [
        ("a = Log(h) y = Sqrt(a)", (-1, 3), r'forward pass of Log \(node "a"\) made a NaN\.'),
        ("a = Log(h) y = Sqrt(a)", (0.5, 3), r'forward pass of Sqrt \(node "y"\) made a NaN\.'),
        ("a = Exp(h) y = Neg(a)", (99, 1), r'forward pass of Exp \(node "a"\) made an infinity\.'),
        ("a = Exp(h) y = Sin(a)", (99, 1), r"Sin .* a NaN, after the forward pass of Exp"),
        ("a = Acos(h) y = Neg(a)", (1, 0), r'backward pass of Acos \(node "a"\) made an infinity'),
        ("a = Acosh(h) y = Mul(a, a)", (1, 3), r'backward pass of Acosh \(node "a"\) made a NaN'),
        ("y = Tanh(h)", (np.nan, 1), 'The batch\'s "x" holds a NaN'),
        ("y = Neg(h)", (1e12, 1), 'gradient of "w" is so large'),
        (MASKED, (-1, 9), r'forward pass of Acosh \(node "y"\)'),
        (THROUGH_A_SEQUENCE, (0, 9), r'forward pass of Acosh \(node "a"\)'),
    ],
)
def test_the_first_node_at_fault_is_named(nodes, x, cause):
    made = detecting(model(nodes))
    for call in (made.step, made.gradients, lambda data: made.fit(data, allow_nan=True)):
        with pytest.raises(DivergedError, match=cause):
            call(batch(*x))
    assert made.steps == 0 and made.parameters["w"].tolist() == [1, 2]


@pytest.mark.slow
def test_a_weight_the_loss_and_a_padded_batch():
    with pytest.raises(DivergedError, match='The weight "w" holds a NaN'):
        detecting(model("y = Neg(h)", w=(np.nan, 1))).step(batch(1, 1))
    with pytest.raises(DivergedError, match=r'forward pass of Log \(node "loss/'):
        detecting(model("y = Neg(h)"), lambda y, target: op.Log(y) * target).step(batch(1, 1))
    with pytest.raises(DivergedError, match=r'backward pass of Acos \(node "loss/'):
        detecting(model("y = Neg(h)"), lambda y, target: op.Acos(y) * target).step(batch(1, 0))
    with pytest.raises(DivergedError, match="forward pass of Log"):
        detecting(model("y = Log(h)", rows=3)).step(batch(-1, 1))


@pytest.mark.slow
def test_the_second_run_drops_the_same_elements():
    nodes = "d = Dropout(h) y = Log(d)"
    plain = trainer(model(nodes), "mse", "sgd", train="w", dropout=True)
    made, outcomes = detecting(model(nodes), dropout=True), []
    for seed in range(12):
        plain._state.seed = made._state.seed = seed
        outcomes.append(np.isfinite(plain.gradients(batch(1, 1))["w"]).all())
        if not outcomes[-1]:
            with pytest.raises(DivergedError, match="forward pass of Log"):
                made.gradients(batch(1, 1))
    assert set(outcomes) == {True, False}


@pytest.mark.slow
def test_float16_may_lower_its_loss_scale_but_not_overflow_for_good():
    text = "g (float[N, 2] x) => (float[N, 2] y) { [product] y = MatMul(x, w) }"
    made = detecting(parse(text, w=np.eye(2, dtype="f")), precision="fp16")
    scale = made.loss_scale
    with pytest.warns(RuntimeWarning, match="loss scale"):
        made.step(batch(30, 30))
    assert made.loss_scale == scale / 2
    made.parameters["w"] = 300 * np.eye(2)
    with pytest.raises(DivergedError, match=r"forward pass of MatMul .* made an infinity"):
        made.step(batch(300, 300))


@pytest.mark.slow
def test_a_sound_run_is_the_same():
    plain, watched = (trainer(stateful(), detect_anomaly=on) for on in (False, True))
    assert plain.fit(DATA, 2, 8) == watched.fit(DATA, 2, 8)
    assert_same(plain.parameters, watched.parameters)


def test_a_skipped_step_says_how_to_find_the_cause(caplog):
    made = trainer(model("y = Log(h)"), "mse", train="w")
    with pytest.warns(RuntimeWarning, match="detect_anomaly=True"):
        made.step(batch(-1, 1))
    with pytest.raises(DivergedError, match="--detect-anomaly"):
        made.fit(batch(-1, 1))
    assert "--detect-anomaly" in caplog.text


@pytest.mark.slow
def test_the_flag(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(model("y = Log(h)"), "m.onnx")
    np.savez("d.npz", **batch(-1, 1))
    line = "train m.onnx --data d.npz --loss mse --train w -o out.onnx --detect-anomaly"
    assert main(line.split()) == 1
    assert 'Log (node "y") made a NaN' in capsys.readouterr().err
