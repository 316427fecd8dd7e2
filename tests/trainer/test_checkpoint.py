import json
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import ortgrad
from models import mlp
from ortgrad import LoRA, OrtgradError, optim
from ortgrad.artifacts import checkpoint_file
from ortgrad.tensor_files import open_tensors
from ortgrad.trainer import checkpoint
from tests.graphs import normal, parse
from tests.trainer.common import DATA, assert_same, checkpoint_bytes, stateful, trainer

VERSION_1 = Path(__file__).with_name("version1.safetensors")


@pytest.fixture
def saved(tmp_path):
    made = trainer(freeze="fc1.bias")
    made.fit(DATA, validation=0.2, keep_best=True, checkpoint=tmp_path / "saved")
    return tmp_path / "saved"


def test_version_1_still_loads():
    """It was saved after one step on the gradient [1, -2], with the rate set to 0.1."""
    model = parse("g (float[N, 2] x) => (float[N, 2] y) {y = Mul(x, w)}", w=np.ones(2, "f"))
    made = trainer(model, "mse", "adam", train="w")
    made.load_checkpoint(VERSION_1)
    assert (made.steps, made.learning_rate) == (1, 0.1)
    first, second = np.array([1.0, -2.0]), np.array([3.0, 1.0])
    made.apply_gradients({"w": second})
    mean = (0.9 * first + second) / 1.9
    square = (0.999 * first**2 + second**2) / 1.999
    assert_same(made.parameters, {"w": [0.9, 1.1] - 0.1 * mean / np.sqrt(square)}, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": stateful(), "freeze": None}, 'another model: this one has no "fc1.weight"'),
        ({"model": mlp.build(seed=1)}, "frozen weights differ"),
        ({"freeze": None}, 'disagree on "fc1.bias"'),
        ({"optimizer": "sgd"}, 'optimizer "AdamW", not "SGD"'),
        ({"optimizer": optim.AdamW(amsgrad=True)}, "largest_moment"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused(options, message, saved):
    with pytest.raises(OrtgradError, match=message):
        trainer(**{"freeze": "fc1.bias", **options}).load_checkpoint(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": "3"}, "newer release"), ({"format": "pt"}, "no checkpoint")],
)
def test_other_formats_are_refused(change, message, saved):
    with safetensors.safe_open(saved, "numpy") as file:
        metadata = file.metadata()
    other = saved.with_name("other")
    safetensors.numpy.save_file(safetensors.numpy.load_file(saved), other, metadata | change)
    with pytest.raises(OrtgradError, match=message):
        trainer().load_checkpoint(other)


def test_a_damaged_checkpoint_is_refused_and_changes_nothing(saved, tmp_path):
    made, whole, rng = trainer(freeze="fc1.bias"), saved.read_bytes(), np.random.default_rng(0)
    made.load_checkpoint(saved)
    before, header = checkpoint_bytes(made, tmp_path), 8 + int.from_bytes(whole[:8], "little")
    refused = 0
    for trial in range(300):
        damaged = bytearray(whole)
        at = rng.integers(header if trial % 4 else len(whole))
        if trial % 5:
            damaged[at] ^= 1 << rng.integers(8)
        else:
            del damaged[at:]
        saved.write_bytes(damaged)
        try:
            made.load_checkpoint(saved)
        except OrtgradError:
            refused += 1
    assert checkpoint_bytes(made, tmp_path) == before
    assert refused > 290
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(OrtgradError, match="Cannot read"):
            made.load_checkpoint(path)


def test_a_full_disk_leaves_the_last_checkpoint_whole(saved):
    resource = pytest.importorskip("resource")
    made, before = trainer(), saved.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OrtgradError, match="Cannot write"):
            made.save_checkpoint(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


KILLED_WHILE_SAVING = """
import os, signal, sys
import safetensors.numpy
from tests.trainer.common import trainer

def write_half_and_die(tensors, path, metadata):
    whole = safetensors.numpy.save(tensors, metadata)
    path.write_bytes(whole[: len(whole) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

safetensors.numpy.save_file = write_half_and_die
trainer().save_checkpoint(sys.argv[1])
"""


@pytest.mark.slow
def test_a_kill_while_saving_leaves_the_last_checkpoint_whole(saved):
    before = saved.read_bytes()
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, saved]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert saved.read_bytes() == before
    trainer(freeze="fc1.bias").fit(DATA, 2, validation=0.2, checkpoint=saved, resume=True)
    assert saved.read_bytes() != before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("write", ["save_checkpoint", "export", "export_adapter"])
def test_nothing_is_written_over_the_model(write, tmp_path):
    path, contents = tmp_path / "model.onnx", mlp.build().SerializeToString()
    path.write_bytes(contents)
    with pytest.raises(OrtgradError, match="also an input"):
        getattr(trainer(path), write)(path)
    assert path.read_bytes() == contents


def steps_in(path):
    with open_tensors(path) as file:
        return json.loads(file.metadata()["trainer"])["steps"]


@pytest.mark.slow
def test_a_longer_run_is_kept_beside_the_checkpoint_that_replaces_it(tmp_path, caplog):
    path = tmp_path / "run.st"
    trainer().fit(DATA, 3, checkpoint=path)
    trainer().fit(DATA, 4, checkpoint=path, resume=True)
    longer = path.read_bytes()
    assert [*tmp_path.iterdir()] == [path] and not caplog.text
    trainer().fit(DATA, 4, checkpoint=path)
    assert (tmp_path / "run.step-8.st").read_bytes() == longer
    assert len(caplog.messages) == 1 and "run.step-8.st" in caplog.text
    trainer(optimizer="sgd").save_checkpoint(path)
    found = {file.name: steps_in(file) for file in tmp_path.iterdir()}
    assert found == {"run.st": 0, "run.step-8.st": 8, "run.step-8-2.st": 8}


@pytest.mark.slow
def test_a_save_does_not_repeat_the_work_of_those_before_it(tmp_path):
    made = trainer(freeze="fc1.*")
    with (
        mock.patch.object(checkpoint, "as_json", wraps=checkpoint.as_json) as encode,
        mock.patch.object(checkpoint, "fingerprint", wraps=checkpoint.fingerprint) as digest,
    ):
        made.fit(DATA, 30, 40, checkpoint=tmp_path / "run")
    assert sum(str(call).count("total_batches") for call in encode.call_args_list) == 30
    assert digest.call_count == 1
    for _ in range(2):
        (later := trainer(freeze="fc1.*")).load_checkpoint(tmp_path / "run")
        assert later.history == made.history
        made.fit(DATA, 2, checkpoint=tmp_path / "run")  # a new run, with a history of its own


def with_node(node):
    return parse(
        f"g (float[N, 3] x) => (float[N, 3] y) {{ h = MatMul(x, w) {node} }}", w=normal(3, 3)
    )


IN_A_BRANCH = """c = Constant<value=bool {1}>() y = If(c) <
    then_branch = a () => (float[N, 3] p) { p = Elu<alpha=@>(h) },
    else_branch = b () => (float[N, 3] q) { q = Neg(h) }>"""
IN_A_TENSOR = "s = Shape(h) c = ConstantOfShape<value=float[1] {@}>(s) y = Mul(h, c)"


@pytest.mark.slow
@pytest.mark.parametrize("node", ["y = LeakyRelu<alpha=@>(h)", IN_A_BRANCH, IN_A_TENSOR])
def test_other_attributes_make_another_model(node, tmp_path, caplog):
    ours, other = (with_node(node.replace("@", value)) for value in ("0.1", "0.9"))
    trainer(ours).save_checkpoint(tmp_path / "run")
    with pytest.raises(OrtgradError, match="the attributes of"):
        trainer(other).load_checkpoint(tmp_path / "run")
    for state in (tmp_path / "run", ortgrad.convert(ours, tmp_path).state):
        ortgrad.export_state(ours, state, tmp_path / "out.onnx")
        with pytest.raises(OrtgradError, match="the attributes of"):
            ortgrad.export_state(other, state, tmp_path / "out.onnx")
    trainer(ours, lora=LoRA(1)).export_adapter(tmp_path / "adapter")
    trainer(ours, lora=tmp_path / "adapter")
    assert not caplog.text
    trainer(other, lora=tmp_path / "adapter")
    assert "trained on another model" in caplog.text


@pytest.mark.parametrize(
    ("ours", "same"),
    [
        ("y = LeakyRelu(h)", "y = LeakyRelu<alpha=0.01>(h)"),
        ("b = Constant<value_floats=[1.5, 2.5, 3.5]>() y = Add(h, b)",) * 2,
    ],
)
def test_a_checkpoint_fits_the_same_model_spelled_otherwise_or_trained(ours, same, tmp_path):
    made = trainer(with_node(same))
    made.step({"x": normal(2, 3), "target": np.arange(2)})
    made.save_checkpoint(tmp_path / "run")
    made.export(tmp_path / "trained.onnx")
    for model in (with_node(ours), tmp_path / "trained.onnx"):
        (later := trainer(model)).load_checkpoint(tmp_path / "run")
        assert_same(later.parameters, made.parameters)


def as_first_released(path, **progress):
    """Make a checkpoint what version 0.1 would have written."""
    tensors = safetensors.numpy.load_file(path)
    with open_tensors(path) as file:
        metadata = file.metadata()
    record = json.loads(metadata["trainer"])
    del record["attributes"], record["repairs"], record["progress"]["best_step"]
    record["progress"] |= {"best_score": None, **progress}
    text = json.dumps(record)
    checksum = checkpoint_file.checksum(text, sorted(tensors.items()))
    metadata |= {"version": "1", "trainer": text, "checksum": checksum}
    safetensors.numpy.save_file(tensors, path, metadata)


def test_an_old_checkpoint_whose_adapters_were_not_trained_resumes(tmp_path):
    options = {"lora": LoRA(2), "train": "fc1.bias"}
    old = trainer(**options, freeze="*.lora_*")
    old.fit(DATA, validation=DATA, keep_best=True, checkpoint=tmp_path / "run")
    as_first_released(tmp_path / "run")
    made = trainer(**options)
    made.load_checkpoint(tmp_path / "run")
    assert_same(made.predict(DATA), old.predict(DATA), 1e-6)
    made.fit(DATA, 2, validation=DATA, checkpoint=tmp_path / "run", resume=True)
    assert made.steps == 4 and list(made.parameters) == ["fc1.bias"]


def test_an_old_checkpoint_that_kept_the_highest_error_finds_a_lower_one(tmp_path):
    data = {"x": normal(8, 3), "target": normal(8, 3)}
    options = {"validation": data, "monitor": "mae", "checkpoint": tmp_path / "run"}
    [first] = trainer(with_node("y = Neg(h)"), "mse").fit(data, **options)
    as_first_released(tmp_path / "run", best_score=-first.validation["mae"])
    made = trainer(with_node("y = Neg(h)"), "mse")
    made.fit(data, 3, resume=True, **options)
    assert made.best_epoch.epoch == 3
