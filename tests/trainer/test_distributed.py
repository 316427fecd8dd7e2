import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import mlp
from ortgrad import OrtgradError, optim
from tests.trainer.common import assert_same, stored, trainer
from tests.trainer.two_ranks import DATA, SCENARIOS

pytestmark = pytest.mark.slow
pytest.importorskip("torch")

PATIENCE = 280  # seconds, and less than the ranks' own time limit


@contextmanager
def started(folder, name, arguments, **variables):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    variables |= {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": loopback}
    with (folder / f"{name}.out").open("w") as out, (folder / f"{name}.err").open("w") as err:
        command = [sys.executable, "-m", *arguments.split()]
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | variables, stdout=out, stderr=err
        )
    try:
        yield process
    finally:
        process.terminate()  # torchrun passes it on
        try:
            process.wait(60)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder in which two_ranks.py has run, and each rank's exit status."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started(folder, rank, "tests.trainer.two_ranks", RANK=rank, WORLD_SIZE="2", **place)
            )
            for rank in "01"
        ]
        return folder, [process.wait(PATIENCE) for process in ranks]


@pytest.fixture(scope="module")
def uninterrupted():
    made = trainer(optimizer=optim.SGD(0.1, momentum=0.9))
    made.fit(DATA, 3, 7)
    return made


@pytest.mark.parametrize("name", [function.__name__ for function in SCENARIOS])
def test_two_ranks(job, name):
    endings = [json.loads((job[0] / f"endings{rank}.json").read_text()) for rank in "01"]
    endings = [ending.get(name, "an earlier scenario failed") for ending in endings]
    assert endings == ["passed", "passed"], "\n".join(endings)


def test_a_killed_rank_ends_the_other_and_one_process_resumes(job, uninterrupted, tmp_path):
    folder, statuses = job
    assert statuses == [1, -signal.SIGKILL]
    assert "OrtgradError: Rank 0 lost contact with another rank" in (folder / "0.err").read_text()
    checkpoint = shutil.copy(folder / "killed", tmp_path)
    made = trainer(optimizer=optim.SGD(0.1, momentum=0.9))
    made.load_checkpoint(checkpoint)
    assert made.steps == 4
    made.fit(DATA, 3, 7, checkpoint=checkpoint, resume=True)
    assert_same(made.parameters, uninterrupted.parameters, 1e-5)


def test_torchrun_resumes_two_shards_on_three(job, uninterrupted, tmp_path):
    shutil.copy(job[0] / "killed", tmp_path)
    onnx.save(mlp.build(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **DATA)
    command = """torch.distributed.run --nproc-per-node 3 --local-addr 127.0.0.1
        --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 -m --
        ortgrad train model.onnx --data data.npz --optimizer sgd --lr 0.1 --momentum 0.9 --epochs 3
        --batch-size 7 --checkpoint killed --resume --shard
        --device cpu --log log --json -o out.onnx"""
    with started(tmp_path, "run", command) as process:
        status = process.wait(PATIENCE)
    messages = (tmp_path / "run.err").read_text()
    assert status == 0, messages
    assert messages.count("Resuming at step 4.") == messages.count("Epoch 3:") == 1
    losses = [epoch["loss"] for epoch in json.loads((tmp_path / "run.out").read_text())["history"]]
    assert losses == pytest.approx([report.loss for report in uninterrupted.history], rel=1e-4)
    assert (tmp_path / "log").read_text().count('"event": "step"') == 5
    assert_same(stored(tmp_path / "out.onnx"), uninterrupted.parameters, 1e-5)


def test_it_needs_a_launcher(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(OrtgradError, match=r"RANK.*torchrun"):
        trainer(distributed=True)
