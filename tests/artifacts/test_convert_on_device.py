"""The format "ort-training", as far as it needs no old wheel. See also tests/ort_training."""

import contextlib

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad.artifacts.ort_training.checkpoint import Checkpoint, OptimizerProgress
from ortgrad.optim import SGD, Adam, AdamW, Lion, Schedule
from tests.graphs import normal, parse

LINEAR = parse("m (float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=normal(3, 2))


@pytest.mark.parametrize(
    "optimizer",
    [
        SGD(momentum=0.9),
        Adam(weight_decay=0.1),
        AdamW(amsgrad=True),
        AdamW(schedule=Schedule(warmup_steps=2)),
        AdamW(groups={"w": {"lr": 0.1}}),
        SGD(clip_value=1.0),
        Lion(),
    ],
)
def test_an_optimizer_that_it_lacks_is_refused(tmp_path, optimizer):
    with pytest.raises(ortgrad.OrtgradError, match="only plain sgd"):
        ortgrad.convert(LINEAR, tmp_path, "mse", optimizer, format="ort-training")
    assert not list(tmp_path.iterdir())


def test_other_refusals(tmp_path):
    with pytest.raises(ortgrad.OrtgradError, match="Unknown format"):
        ortgrad.convert(LINEAR, tmp_path, "mse", format="ort")
    with pytest.raises(ortgrad.OrtgradError, match="for a gradient"):
        ortgrad.convert(LINEAR, tmp_path, "mse", format="ort-training", target="y_grad")
    for precision in ("fp16", "bf16"):
        with pytest.raises(ortgrad.OrtgradError, match="mixed precision"):
            ortgrad.convert(LINEAR, tmp_path, "mse", format="ort-training", precision=precision)


def test_it_says_that_the_app_must_set_the_rate(tmp_path, caplog):
    ortgrad.convert(LINEAR, tmp_path, "mse", SGD(0.25), format="ort-training")
    assert "set_learning_rate(0.25)" in caplog.text


def test_its_checkpoint_goes_back_into_the_model(tmp_path):
    Checkpoint({"w": normal(3, 2, seed=1)}, {}).save(tmp_path / "checkpoint")
    ortgrad.export_state(LINEAR, tmp_path / "checkpoint", tmp_path / "out.onnx")
    (weight,) = onnx.load(tmp_path / "out.onnx").graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), normal(3, 2, seed=1))


def test_a_damaged_checkpoint_raises_nothing_but_our_error(tmp_path):
    path, w = tmp_path / "checkpoint", normal(2)
    Checkpoint({"w": w}, {}, OptimizerProgress(moments={"w": {"momentum0": w}}), {"epoch": 1}).save(
        path
    )
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        with contextlib.suppress(ortgrad.OrtgradError):
            Checkpoint.load(path)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ortgrad.OrtgradError, match="Use another copy"):
        Checkpoint.load(path)
