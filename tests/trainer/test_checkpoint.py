import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from models import mlp
from ortgrad import OrtgradError, optim
from tests.graphs import parse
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
    [({"version": "2"}, "newer release"), ({"format": "pt"}, "no checkpoint")],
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


@pytest.mark.parametrize("write", ["save_checkpoint", "export", "export_adapter"])
def test_nothing_is_written_over_the_model(write, tmp_path):
    path, contents = tmp_path / "model.onnx", mlp.build().SerializeToString()
    path.write_bytes(contents)
    with pytest.raises(OrtgradError, match="also an input"):
        getattr(trainer(path), write)(path)
    assert path.read_bytes() == contents
