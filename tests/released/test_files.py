"""What a release stored opens whole: going on from it equals a run that was never interrupted."""

from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import ortgrad
from tests.released import runs
from tests.released.runs import DATA, stepped, trainer
from tests.trainer.common import assert_same, plain_session, stored

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/adapter.safetensors")]
INPUTS = {name: DATA[name] for name in ("ids", "x")}

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.mark.parametrize("name", runs.OPTIMIZERS)
def test_a_checkpoint_goes_on(release, name):
    resumed = trainer(runs.OPTIMIZERS[name])
    resumed.load_checkpoint(release / f"{name}.safetensors")
    whole = stepped(trainer(runs.OPTIMIZERS[name]), 4)
    assert stepped(resumed, 2).steps == 4
    assert_same(resumed.parameters, whole.parameters, 1e-5)
    assert_same(resumed.predict(INPUTS), whole.predict(INPUTS), 1e-5)


def test_a_run_that_was_cut_short_resumes(release, tmp_path):
    checkpoint = tmp_path / "run"
    checkpoint.write_bytes((release / "cut_short.safetensors").read_bytes())
    resumed, whole = runs.long_run(), runs.long_run()
    resumed.load_checkpoint(checkpoint)
    assert 0 < resumed.steps < 6
    resumed.fit(DATA, **runs.FIT, checkpoint=checkpoint, resume=True)
    whole.fit(DATA, **runs.FIT)
    assert (resumed.steps, resumed.loss_scale) == (whole.steps, whole.loss_scale)
    for ours, theirs in zip(resumed.history, whole.history, strict=True):
        assert_same(ours.numbers(), theirs.numbers(), 1e-3)  # float16 rounds the matmuls
    assert_same(resumed.parameters, whole.parameters, 1e-3)


def test_a_trainer_follows_a_checkpoint_that_trained_more(release, caplog):
    path, resumed = release / "frozen_norm.safetensors", runs.frozen_norm()
    assert list(resumed.parameters) == ["w"]
    resumed.load_checkpoint(path)
    assert "also trains" in caplog.text and "bn.bias" in caplog.text
    whole = stepped(runs.frozen_norm(train=["w", "bn.weight", "bn.bias"]), 4)
    assert_same(stepped(resumed, 2).parameters, whole.parameters, 1e-5)
    assert_same(resumed.predict(INPUTS), whole.predict(INPUTS), 1e-5)
    with pytest.raises(ortgrad.OrtgradError, match="Add them to your train"):
        runs.frozen_norm(train="w").load_checkpoint(path)


def test_fit_resumes_from_a_checkpoint_that_trained_more(release, tmp_path):
    path, resumed = tmp_path / "run", runs.frozen_norm()
    path.write_bytes((release / "frozen_norm.safetensors").read_bytes())
    resumed.fit(DATA, batch_size=16, checkpoint=path, resume=True)
    whole = stepped(runs.frozen_norm(train=["w", "bn.weight", "bn.bias"]), 3)
    assert_same(resumed.parameters, whole.parameters, 1e-5)


def test_a_checkpoint_that_does_not_fit_adds_no_parameter(release):
    refusing = runs.frozen_norm(optimizer="sgd")
    with pytest.raises(ortgrad.OrtgradError, match="optimizer"):
        refusing.load_checkpoint(release / "frozen_norm.safetensors")
    assert list(stepped(refusing, 1).parameters) == ["w"]


def test_a_checkpoint_exports(release, tmp_path):
    ortgrad.export_state(runs.model(), release / "lion.safetensors", tmp_path / "theirs.onnx")
    stepped(trainer(runs.OPTIMIZERS["lion"]), 2).export(tmp_path / "ours.onnx")
    assert_same(stored(tmp_path / "theirs.onnx"), stored(tmp_path / "ours.onnx"), 1e-5)


def test_an_adapter_applies(release):
    adapted = trainer(lora=release / "adapter.safetensors")
    trained = stepped(trainer(**runs.ADAPTER), 2)
    assert_same(adapted.parameters, trained.parameters, 1e-5)
    assert_same(adapted.predict(INPUTS), trained.predict(INPUTS), 1e-5)


def test_a_converted_step_trains_and_exports(release, tmp_path):
    session = plain_session(release / "step" / "step.onnx")
    state = load_file(release / "step" / "state.safetensors")
    for _ in range(3):
        following = session.run([f"{name}.next" for name in state], DATA | state)
        state = dict(zip(state, following, strict=True))
    save_file(state, tmp_path / "state")
    ortgrad.export_state(runs.model(), tmp_path / "state", tmp_path / "theirs.onnx")
    stepped(trainer(runs.OPTIMIZERS["adamw"]), 3).export(tmp_path / "ours.onnx")
    assert_same(stored(tmp_path / "theirs.onnx"), stored(tmp_path / "ours.onnx"), 1e-5)


def test_a_converted_steps_own_state_exports(release, tmp_path):
    """Unlike one that a loop has saved again, it has the model's fingerprint."""
    ortgrad.export_state(runs.model(), release / "step" / "state.safetensors", tmp_path / "m.onnx")
    assert_same(stored(tmp_path / "m.onnx"), stored(runs.model()))
