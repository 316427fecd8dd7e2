"""The record of every pinned checkpoint becomes one that could have been written today."""

import json
from pathlib import Path

import pytest
import safetensors.numpy

import ortgrad
from ortgrad.artifacts.checkpoint_file import is_checkpoint, verified_records
from ortgrad.tensor_files import open_tensors
from tests.released import runs, unrepaired

HERE = Path(__file__).parent
FIRST = HERE.parent / "trainer" / "version1.safetensors"
PINNED = [FIRST, *sorted(HERE.rglob("*.safetensors"))]
CHECKPOINTS = [path for path in PINNED if is_checkpoint(safetensors.safe_open(path, "numpy"))]


def records(path):
    with open_tensors(path) as file:
        return verified_records(file, path)


def stored_record(path):
    with open_tensors(path) as file:
        return json.loads(file.metadata()["trainer"])


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    runs.trainer().save_checkpoint(path := tmp_path_factory.mktemp("current") / "run")
    return path


def test_a_current_record_is_read_as_it_is(current):
    assert records(current) == [stored_record(current)]


@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_old_record_gains_the_current_keys_and_keeps_its_values(path, current):
    old, today = stored_record(path), stored_record(current)
    for record in records(path):
        assert record.keys() - {"privacy"} == today.keys()
        assert record["repairs"].keys() == today["repairs"].keys()
        assert record["progress"].keys() <= today["progress"].keys()
        assert record["data"].items() >= old["data"].items()
        assert all(record[key] == old[key] for key in old.keys() - {"data", "progress"})


def test_data_options_that_came_later_are_off():
    data = records(FIRST)[0]["data"]
    assert (data["add_eos"], data["group_by_length"]) == (False, False)


@pytest.mark.parametrize("release", ["6846fe9", "48cdf1c"])
def test_the_best_epoch_is_found_with_its_step_or_without(release):
    resumed = runs.long_run()
    resumed.load_checkpoint(HERE / release / "cut_short.safetensors")
    assert (resumed.best_epoch.epoch, resumed.best_epoch.step) == (1, 2)


def test_a_run_that_shared_weights_alike_needs_no_model_file(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(unrepaired.model("detach").SerializeToString())
    made = ortgrad.Trainer(path, optimizer=unrepaired.OPTIMIZER, device="cpu", threads=1)
    path.unlink()
    folder = HERE / "48cdf1c" / "unrepaired"
    made.load_checkpoint(folder / "detach.safetensors")
    expected = safetensors.numpy.load_file(folder / "logits.safetensors")["detach.4"]
    assert unrepaired.logits_after(made, 2) == pytest.approx(expected, abs=1e-4)
