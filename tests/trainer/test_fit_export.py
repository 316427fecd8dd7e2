"""`fit(export=...)`, and `protect_files`."""

import signal
from pathlib import Path

import pytest

import ortgrad
from ortgrad import Export, LoRA, OrtgradError, Trainer, optim
from tests.trainer.common import DATA, assert_same, stored, trainer


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_export_holds_the_best_epoch():
    made = trainer(optimizer=optim.SGD(0.1, maximize=True))
    made.fit(DATA, 3, validation=DATA, keep_best=True, export="out.onnx")
    assert made.best_epoch.epoch == 1
    assert_same(stored("out.onnx"), made.parameters)


def test_a_signal_waits_for_the_model_and_its_adapters(monkeypatch, interruptible):
    export = Trainer.export

    def interrupted(made, path):
        signal.raise_signal(signal.SIGINT)
        export(made, path)

    monkeypatch.setattr(Trainer, "export", interrupted)
    made = trainer(lora=LoRA(2))
    with pytest.raises(KeyboardInterrupt):
        made.fit(DATA, export=Export("out.onnx", "adapter"))
    assert Path("out.onnx").exists()
    assert_same(trainer(lora="adapter").parameters, made.parameters)


@pytest.mark.parametrize(
    ("export", "message"),
    [
        ("run", "two outputs"),
        (".", "folder"),
        (3, "no path"),
        (Export("out.onnx", "adapter"), "LoRA"),
        (Export("out.onnx", "adapter", "gguf"), "peft"),
    ],
)
def test_a_bad_export_is_refused_before_training(export, message):
    made = trainer()
    with pytest.raises(OrtgradError, match=message):
        made.fit(DATA, checkpoint="run", export=export)
    assert made.steps == 0 and not [*Path().iterdir()]


def test_protect_files_spares_what_the_users_own_code_reads():
    Path("labels").write_text("mine")
    made = trainer()
    with ortgrad.protect_files(["labels"]), pytest.raises(OrtgradError, match="also an input"):
        made.export("labels")
    with pytest.raises(OrtgradError, match="Cannot write"), ortgrad.protect_files([], ["labels/a"]):
        pytest.fail("The block ran.")
    assert Path("labels").read_text() == "mine"
