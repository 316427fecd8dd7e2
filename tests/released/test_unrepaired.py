"""A run from before exports were repaired by default goes on as it was, with no option given."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import ortgrad
from ortgrad import testing
from tests.released import unrepaired
from tests.released.unrepaired import DATA, logits_after, model, trainer
from tests.trainer.common import assert_same, plain_session, stored

FILES = Path(__file__).parent / "48cdf1c" / "unrepaired"
LOGITS = load_file(FILES / "logits.safetensors")


def assert_close(found, expected):
    assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def served(path):
    return plain_session(path).run(None, {"ids": DATA["ids"]})[0]


@pytest.mark.parametrize("name", unrepaired.PARTS)
def test_a_checkpoint_goes_on_as_it_was_trained(name):
    made = trainer(name)
    assert np.abs(logits_after(trainer(name), 4) - LOGITS[f"{name}.4"]).max() > 1e-2
    made.load_checkpoint(FILES / f"{name}.safetensors")
    assert_close(logits_after(made, 2), LOGITS[f"{name}.4"])


@pytest.mark.slow
def test_the_next_checkpoint_does_too_and_a_new_run_stays_repaired(tmp_path):
    made, resumed, repaired = trainer("all"), trainer("all"), trainer("all")
    made.load_checkpoint(FILES / "all.safetensors")
    made.step(DATA)
    made.save_checkpoint(tmp_path / "old")
    resumed.load_checkpoint(tmp_path / "old")
    assert_close(logits_after(resumed, 1), LOGITS["all.4"])

    repaired.step(DATA)
    repaired.save_checkpoint(tmp_path / "new")
    resumed.load_checkpoint(tmp_path / "new")
    assert_close(logits_after(resumed, 1), logits_after(repaired, 1))


@pytest.mark.parametrize("options", [{"tie": True, "untie": True}, {}])
def test_options_that_have_become_the_default_may_be_left_out(options):
    made = trainer("all", **options)
    made.load_checkpoint(FILES / "with_options.safetensors")
    assert_close(logits_after(made, 2), LOGITS["with_options.4"])


def test_an_option_overrules_the_checkpoint():
    made = trainer("tied", tie=True)
    with pytest.raises(ortgrad.OrtgradError, match='has no "copy"'):
        made.load_checkpoint(FILES / "tied.safetensors")


def test_a_head_that_train_left_out_stays_frozen():
    made = trainer("detach", head=ortgrad.Head(3), train="table")
    made.load_checkpoint(FILES / "frozen_head.safetensors")
    assert list(made.parameters) == ["table"]
    assert_close(logits_after(made, 2), LOGITS["frozen_head.4"])


def test_an_adapter_applies_and_trains_on(caplog):
    made = trainer(
        "all", lora=FILES / "adapter.safetensors", train=["*", *unrepaired.LORA["train"]]
    )
    assert_close(logits_after(made, 0), LOGITS["adapter.2"])
    assert_close(logits_after(made, 2), LOGITS["adapter.4"])
    assert not caplog.text


@pytest.mark.parametrize(
    ("file", "logits"), [("all", "all.2"), ("state", "all.2"), ("with_options", "with_options.2")]
)
def test_a_state_exports(file, logits, tmp_path):
    ortgrad.export_state(model("all"), FILES / f"{file}.safetensors", tmp_path / "m.onnx")
    assert_close(served(tmp_path / "m.onnx"), LOGITS[logits])


def test_a_converted_steps_own_state_exports(tmp_path):
    ortgrad.export_state(model("all"), FILES / "first_state.safetensors", tmp_path / "m.onnx")
    assert_same(stored(tmp_path / "m.onnx"), stored(model("all")))


@pytest.mark.slow
def test_a_new_state_exports_with_its_metadata_or_without(tmp_path):
    made, path = trainer("all"), tmp_path / "m.onnx"
    expected = logits_after(made, 2)
    made.save_checkpoint(tmp_path / "checkpoint")
    ortgrad.convert(model("all"), tmp_path / "step", optimizer=unrepaired.OPTIMIZER)
    unrepaired.looped(tmp_path / "step", tmp_path / "state")
    for state in ("checkpoint", "state"):
        ortgrad.export_state(model("all"), tmp_path / state, path)
        assert_close(served(path), expected)


def test_a_bare_state_that_could_be_of_either_kind_needs_the_option(tmp_path):
    table = 2 * stored(model("tied"))["table"]
    save_file({"table": table}, tmp_path / "state")
    arguments = model("tied"), tmp_path / "state", tmp_path / "m.onnx"
    with pytest.raises(ortgrad.OrtgradError, match="--no-tie"):
        ortgrad.export_state(*arguments)
    for tie, copy in ((True, table.T), (False, table.T / 2)):
        ortgrad.export_state(*arguments, tie=tie)
        assert_close(stored(tmp_path / "m.onnx")["copy"], copy)


@pytest.mark.slow
def test_a_baseline_compares_and_a_new_one_is_of_the_repaired_model(tmp_path):
    old = testing.compare(model("all"), FILES / "baseline.safetensors")
    assert old and not old.unmatched
    testing.record(model("all"), tmp_path / "new.safetensors", {"ids": DATA["ids"]})
    assert testing.compare(model("all"), tmp_path / "new.safetensors")
    assert not testing.compare(
        model("all"), tmp_path / "new.safetensors", detach=False, raise_on_failure=False
    )
