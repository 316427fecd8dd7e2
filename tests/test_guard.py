"""No write of the library or of the command line takes the place of a file that the run reads."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortgrad
from models import mlp
from ortgrad import LoRA, OrtgradError
from ortgrad.callbacks import Callback, JsonLog, Profiler
from ortgrad.cli import main
from ortgrad.compat import api, artifacts
from tests.graphs import normal, parse
from tests.trainer.common import DATA, assert_same, stored, trainer

LOSS = """loss (float[N, 10] y, int64[N] target) => (float z) {
    z = SoftmaxCrossEntropyLoss(y, target) }"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp.build(), "model.onnx", save_as_external_data=True, location="model.onnx.data")
    onnx.save(parse(LOSS), "loss.onnx")
    Path("link").symlink_to("model.onnx")
    Path("npy").mkdir()
    for name, array in DATA.items():
        np.save(f"npy/{name}.npy", array)
    for name in ("data", "held_out", "test"):
        np.savez(name, **DATA)
    Path("hard").hardlink_to("npy/x.npy")
    Path("rules.py").touch()
    Path("run.toml").write_text("materialize-grads = true")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(write, paths):
    before = contents()
    for path in paths:
        with pytest.raises(OrtgradError, match="also an input"):
            write(path)
    assert contents() == before


@pytest.mark.slow
def test_a_trainer_spares_all_that_it_has_read():
    ortgrad.load_rules("rules.py")
    trainer("model.onnx", lora=LoRA(2)).export_adapter("adapter")
    made = trainer("model.onnx", "loss.onnx", lora="adapter", profile=True)
    made.save_checkpoint("checkpoint")
    made.load_checkpoint("checkpoint")
    made.fit("npy", validation="held_out.npz")
    made.evaluate("data.npz")
    made.predict("test.npz")
    inputs = ["model.onnx", "model.onnx.data", "link", "loss.onnx", "rules.py", "npy/target.npy"]
    inputs += ["hard", "held_out.npz", "data.npz", "test.npz"]
    assert_refused(made.save_checkpoint, [*inputs, "adapter"])
    assert_refused(made.export_adapter, [*inputs, "checkpoint"])
    inputs += ["adapter", "checkpoint"]
    assert_refused(made.export, inputs)
    assert_refused(made.end_profiling().save_trace, inputs)
    assert_refused(lambda path: made.fit(DATA, callbacks=[JsonLog(path)]), inputs)
    assert_refused(lambda path: made.fit(DATA, callbacks=[Profiler(path)]), inputs)

    made.save_checkpoint("checkpoint")
    made.export_adapter("adapter")
    assert_same(trainer("model.onnx", lora="adapter").parameters, made.parameters)


@pytest.mark.slow
def test_images_and_tokenizers_are_inputs():
    from PIL import Image
    from tokenizers import Tokenizer, models

    for name in "ab":
        Path("images", name).mkdir(parents=True)
        Image.new("L", (2, 2)).save(f"images/{name}/0.png")
    text = "g (float[N,1,2,2] x) => (float[N,2] y) { f = Flatten(x) y = MatMul(f, w) }"
    made = trainer(parse(text, w=normal(4, 2)))
    assert_refused(
        lambda path: made.fit("images", checkpoint=path, image_mean="imagenet"), ["images/b/0.png"]
    )

    Tokenizer(models.WordLevel({"a": 0}, "a")).save("npy/tokenizer.json")
    Path("texts.jsonl").write_text('{"text": "a"}')
    text = "g (int64[N,T] input_ids) => (float[N,T,2] y) { y = Gather(w, input_ids) }"
    made = trainer(parse(text, w=normal(2, 2)), "causal_lm")
    made.predict("texts.jsonl", tokenizer="npy")
    assert_refused(made.export, ["texts.jsonl", "npy/tokenizer.json"])


def test_fit_refuses_before_it_trains():
    made = trainer()
    assert_refused(lambda path: made.fit("npy", callbacks=[JsonLog(path)]), ["npy/x.npy"])
    with pytest.raises(OrtgradError, match="two outputs"):
        made.fit(DATA, callbacks=[JsonLog("run")], checkpoint="run")
    assert made.steps == 0


@pytest.mark.slow
def test_what_is_no_input_of_the_run_can_be_written_again():
    class Inspecting(Callback):
        def on_epoch(self, made, report):
            made.export("npy/best.onnx")
            ortgrad.Function("npy/best.onnx")

    for _ in range(2):
        made = trainer("model.onnx")
        made.fit("npy", 2, callbacks=[Inspecting(), JsonLog("npy/log")], checkpoint="npy/run")
        assert_same(trainer("npy/best.onnx").parameters, made.parameters)


@pytest.mark.parametrize("build", ["gradient_graph", "jvp", "hvp", "jacobian"])
def test_a_gradient_graph_spares_its_model(build):
    assert_refused(getattr(ortgrad, build)("link").save, ["model.onnx", "model.onnx.data"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "inputs"),
    [
        ("train --data npy --validation data.npz --threads 1 -o {}", "npy/target.npy data.npz"),
        (
            "train --data npy --config run.toml --loss loss.onnx -o out --log {}",
            "run.toml loss.onnx",
        ),
        ("grad --rules rules.py -o {}", "rules.py model.onnx.data link"),
        ("export --state state --adapter adapter -o {}", "state adapter model.onnx.data"),
        ("convert --loss {0}/eval.onnx -o {0}", "npy"),
    ],
)
def test_commands(command, inputs, capsys):
    made = trainer("model.onnx", lora=LoRA(2))
    made.save_checkpoint("state")
    made.export_adapter("adapter")
    shutil.copy("loss.onnx", "npy/eval.onnx")
    before = contents()
    for path in inputs.split():
        assert main([*shlex.split(command.format(path)), "model.onnx"]) == 2
        said = capsys.readouterr().err
        assert "also an input" in said and "Epoch" not in said
    assert contents() == before


@pytest.mark.parametrize(
    ("copy", "given"), [("copy.onnx", "copy.onnx"), ("copy", "copy"), ("copy.onnx", None)]
)
def test_replacing_a_two_file_model_leaves_the_data_that_a_copy_reads(copy, given):
    shutil.copy("model.onnx", copy)
    made = trainer(given)
    made.step(DATA)
    made.export("model.onnx")
    assert_same(stored(copy), stored(mlp.build()))
    assert_same(stored("model.onnx"), made.parameters)


@pytest.mark.slow
def test_compat_spares_its_models():
    def generate(model):
        loss, optimizer = artifacts.LossType.CrossEntropyLoss, artifacts.OptimType.SGD
        artifacts.generate_artifacts(model, ["fc1.bias"], loss=loss, optimizer=optimizer)

    shutil.copy("model.onnx", "training_model.onnx")
    assert_refused(generate, ["training_model.onnx"])
    generate("model.onnx")
    state = api.CheckpointState.load_checkpoint("checkpoint")
    module = api.Module("training_model.onnx", state, "eval_model.onnx")
    api.Optimizer("optimizer_model.onnx", module)
    models = ["training_model.onnx", "eval_model.onnx", "optimizer_model.onnx"]
    assert_refused(
        lambda path: module.export_model_for_inferencing(path, ["logits"]), [*models, "checkpoint"]
    )
    assert_refused(lambda path: api.CheckpointState.save_checkpoint(state, path), models)
    state.properties["epoch"] = 3
    api.CheckpointState.save_checkpoint(state, "checkpoint")
    assert api.CheckpointState.load_checkpoint("checkpoint").properties["epoch"] == 3


@pytest.mark.slow
def test_a_torch_module_that_is_exported_in_place_keeps_the_original(caplog):
    from ortgrad.torch import OnnxModule

    module = OnnxModule("model.onnx", device="cpu")
    assert_refused(module.export, ["model.onnx.data"])
    module.onnx_weights()["fc1.bias"].data.fill_(7)
    for _ in range(2):
        module.export("model.onnx")
    assert (stored("model.onnx")["fc1.bias"] == 7).all()
    assert [path.name for path in Path().glob("*original*")] == ["model.original.onnx"]
    assert_same(stored("model.original.onnx"), stored(mlp.build()))
    assert "model.original.onnx" in caplog.text
