"""Files whose names a run derives, and the records of earlier runs."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import ortgrad
from models import mlp
from ortgrad import LoRA, OrtgradError
from ortgrad.artifacts import convert as converting
from ortgrad.artifacts.ort_training.checkpoint import Checkpoint
from ortgrad.callbacks import JsonLog, LossCurve
from ortgrad.cli import main
from tests.trainer.common import DATA, trainer

TRAIN = "train model.onnx --data data.npz --threads 1 --kernels portable -o out.onnx --log log "


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp.build(), "model.onnx")
    np.savez("data.npz", **DATA)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def adapter(path, kind):
    return f"--lora 2 --save-adapter {path} --adapter-format {kind}"


@pytest.mark.parametrize(
    ("flags", "mine", "message"),
    [
        (adapter("out.onnx_adapter", "onnx"), "", "two outputs"),
        (adapter("a", "onnx") + " -o a/model.onnx", "", "two outputs"),
        (adapter("out.onnx", "peft"), "", "two outputs"),
        (adapter("model.onnx_adapter", "onnx"), "", "untrained base"),
        (adapter("a.onnx_adapter", "onnx"), "a.onnx", "untrained base"),
        (adapter("a", "onnx"), "a/model.onnx", "untrained base"),
        *[
            (adapter("file/a", kind), "file", "Cannot write")
            for kind in ("ortgrad", "peft", "onnx")
        ],
        (adapter("a", "peft") + " --head 10", "", "lacks the new head"),
        (adapter("a", "onnx") + " --train fc1.bias", "", "only LoRA's matrices"),
        ("", "out.checkpoint.safetensors", "did not name"),
        ("-o v1.5-chat", "v1.5-chat.checkpoint.safetensors", "did not name"),
        ("--profile", "out.trace.json", "did not name"),
        ("--tensorboard out.onnx", "", "two outputs"),
    ],
)
def test_every_output_is_checked_before_training(flags, mine, message, capsys):
    if mine:
        Path(mine).parent.mkdir(exist_ok=True)
        Path(mine).write_text("mine")
    before = contents()
    assert main(shlex.split(TRAIN + flags)) == 2
    assert message in capsys.readouterr().err
    assert contents() == before


@pytest.mark.slow
def test_a_command_may_replace_what_it_wrote_before():
    trainer("model.onnx", lora=LoRA(2)).save_checkpoint("out.checkpoint.safetensors")
    for _ in range(2):
        assert main(shlex.split(f"{TRAIN} --profile {adapter('a.onnx_adapter', 'onnx')}")) == 0


@pytest.mark.parametrize(("path", "base"), [("a.onnx_adapter", "a.onnx"), ("a", "a/model.onnx")])
def test_a_base_replaces_a_base_and_no_trained_model(path, base):
    made = trainer(lora=LoRA(2))
    made.export_adapter(path, "onnx")
    first = contents()
    made.step(DATA)
    made.export_adapter(path, "onnx")
    assert contents() != first and contents().keys() == first.keys()
    made.export(base)
    before = contents()
    with pytest.raises(OrtgradError, match="untrained base"):
        made.export_adapter(path, "onnx")
    assert contents() == before


@pytest.mark.slow
def test_forgetting_to_resume_keeps_the_log_and_the_plot():
    def run(epochs, **options):
        callbacks = [JsonLog("log.jsonl"), LossCurve("loss.svg")]
        trainer().fit(DATA, epochs, checkpoint="run", callbacks=callbacks, **options)

    run(2)
    run(3, resume=True)
    assert not [*Path().glob("*previous*")]
    before = contents()
    run(1)
    for name in (Path("log.jsonl"), Path("loss.svg")):
        assert name.with_stem(f"{name.stem}.previous").read_bytes() == before[name]
    assert {json.loads(line)["epoch"] for line in Path("log.jsonl").read_text().splitlines()} == {1}


@pytest.mark.parametrize("kind", ["onnx", "ort-training"])
def test_a_converted_step_is_replaced_whole(kind, monkeypatch):
    save, saved = converting.save, []

    def fill_the_disk(model, path):
        if saved:
            raise OSError(28, "No space left on device")
        saved.append(save(model, path))

    ortgrad.convert("model.onnx", "step", format=kind)
    before = contents()
    for module in ("convert", "ort_training.artifacts"):
        monkeypatch.setattr(f"ortgrad.artifacts.{module}.save", fill_the_disk)
    with pytest.raises(OrtgradError, match="No space"):
        ortgrad.convert(mlp.build(1), "step", "mse", "sgd", format=kind)
    assert contents() == before


@pytest.mark.parametrize("kind", ["onnx", "ort-training"])
def test_converting_again_keeps_a_state_that_was_trained(kind):
    for _ in range(2):
        state = ortgrad.convert("model.onnx", "step", format=kind).state
    assert not Path("step/previous").exists()
    if kind == "onnx":
        save_file(load_file(state) | {"step": np.array(5)}, state)
    else:
        Checkpoint({n: x + 1 for n, x in Checkpoint.load(state).trained.items()}, {}).save(state)
    trained = state.read_bytes()
    ortgrad.convert("model.onnx", "step", format=kind)
    assert Path("step/previous", state.name).read_bytes() == trained != state.read_bytes()


def test_convert_replaces_no_other_model():
    onnx.save(mlp.build(1), "eval.onnx")
    with pytest.raises(OrtgradError, match="did not name"):
        ortgrad.convert("model.onnx", ".")
