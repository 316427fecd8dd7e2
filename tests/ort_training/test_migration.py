"""One script on onnxruntime-training, and with its imports changed on a current runtime."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.training import api, onnxblock

from models import mlp
from ortgrad.artifacts.ort_training.checkpoint import Checkpoint
from ortgrad.compat.onnxblock import save_checkpoint
from tests.oracle import session

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("old_script.py").read_text()
# generate_artifacts stamps the installed onnx's IR version, which its own runtime would refuse.
AN_ONNX_OF_ITS_TIME = "import onnx; onnx.IR_VERSION = 10\n"


def run(source, folder, **environment):
    command = [sys.executable, "-c", source, "model.onnx", folder.name]
    done = subprocess.run(
        command, cwd=folder.parent, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_script_gives_the_same_results_with_only_its_imports_changed(tmp_path):
    onnx.save(mlp.build(), tmp_path / "model.onnx")
    old, new = tmp_path / "old", tmp_path / "new"
    migrated = SCRIPT.replace("from onnxruntime.training", "from ortgrad.compat")

    expected = run(AN_ONNX_OF_ITS_TIME + SCRIPT, old)
    actual = run(migrated, new, PYTHONPATH=str(Path(__file__).parents[2]))  # without the old wheel

    assert len(expected) == 5
    for name, seen in expected.items():
        assert actual[name]["facts"] == seen["facts"]
        np.testing.assert_allclose(actual[name]["rates"], seen["rates"], rtol=1e-6)
        for key in ("losses", "weights", "gradient"):
            np.testing.assert_allclose(actual[name][key], seen[key], 0, 1e-4, err_msg=name + key)
        x = {"x": mlp.data(4, 0)["x"]}
        logits = [session(onnx.load(f / name / "inference.onnx"))(x)["logits"] for f in (new, old)]
        np.testing.assert_allclose(*logits, atol=1e-4)
        assert_each_reads_the_others_checkpoint(old / name, new / name)


def assert_each_reads_the_others_checkpoint(old, new):
    state = api.CheckpointState.load_checkpoint(new / "saved")
    api.CheckpointState.save_checkpoint(state, new / "copied", include_optimizer_state=True)
    theirs, ours = Checkpoint.load(old / "saved"), Checkpoint.load(new / "copied")

    assert ours.properties == theirs.properties == {"epoch": 3, "note": "warm", "best": 0.25}
    assert ours.progress.step == theirs.progress.step == 10
    assert ours.progress.initial_lr == theirs.progress.initial_lr
    pairs = [(ours.progress.moments[name], m) for name, m in theirs.progress.moments.items()]
    for actual, expected in [(ours.trained, theirs.trained), (ours.frozen, theirs.frozen), *pairs]:
        assert actual.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], atol=1e-4)


def test_each_reads_the_others_nominal_checkpoint(tmp_path):
    trained, *frozen = mlp.build().graph.initializer
    onnxblock.save_checkpoint(([trained], frozen), tmp_path / "theirs", nominal_checkpoint=True)
    save_checkpoint(([trained], frozen), tmp_path / "ours", nominal_checkpoint=True)

    theirs = Checkpoint.load(tmp_path / "theirs", accept_nominal=True)
    assert theirs.is_nominal and list(theirs.trained) == [trained.name]
    ours = api.CheckpointState.load_checkpoint(tmp_path / "ours").parameters
    assert all(x.name in ours for x in (trained, *frozen))
    with pytest.raises(Exception, match="nominal"):
        ours[trained.name]
