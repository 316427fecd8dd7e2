"""cuDNN's graphs on the real provider: when they are planned, and what else a step launches."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from gradient_builders.core import op
from ortgrad import OrtgradError
from ortgrad.cli import main
from ortgrad.compiler.kernels import cudnn, cudnn_frontend
from tests.compiler import native
from tests.cuda.exports import classified_batch, path_of
from tests.cuda.observe import trace
from tests.gpu import chats
from tests.trainer.common import trainer

NATIVE = {"device": "cuda", "precision": "bf16", "kernels": "native"}
MOST_PLANS = 1024


@pytest.fixture
def planned(monkeypatch):
    """The problems that are planned from now on."""
    problems, plan = [], cudnn.plan
    monkeypatch.setattr(cudnn, "plan", lambda *a, **k: problems.append(a[1]) or plan(*a, **k))
    return problems


def graphs_run(seen):
    return sum(call.name == "cudnnBackendExecute" for call in seen.of("library_call"))


@pytest.mark.slow
def test_the_readme_s_fine_tune_runs_through_cudnn_s_attention(tmp_path, planned, monkeypatch):
    monkeypatch.delenv("ORTGRAD_KERNELS")
    base = chats.write_model(tmp_path / "base", replace(chats.SMOLLM2, layers=2, tokens=2048))
    data = chats.write_chats(tmp_path / "chat.jsonl", 12)
    command = f"train {base} --data {data} --loss causal_lm --lora 8 --lr 2e-3 --batch-size 4"
    with trace() as seen:
        options = f"-o {tmp_path}/tuned --device cuda --precision bf16"
        assert main([*command.split(), *options.split()]) == 0
    assert graphs_run(seen) == 3 * 2 * 2  # steps, layers and passes
    # Batches of every length share a plan, whose mask is causal with one row of keys.
    masks = [(p["is_backward"], p["layer"]["ahead"], p["bias"]) for p in planned]
    assert masks == [(is_backward, 0, [4, 1, 1, 64]) for is_backward in (0, 1)]
    assert (tmp_path / "tuned" / "genai_config.json").exists()


def test_the_plans_are_bounded_and_a_recorded_one_stays(planned):
    name = "resnet_folded-torchscript"
    recorded, batch = trainer(path_of(name), cuda_graph=True, **NATIVE), classified_batch(name, 7)
    for _ in range(2):
        recorded.step(batch)
    assert planned

    x, w = np.zeros((1, 1, 1), np.float32), np.zeros((1, 1, 1), np.float32)
    with mock.patch.object(native, "DEVICE", "cuda"):
        run, _ = native.loaded(native.traced(op.Conv, x, w, shapes=[(1, 1, "n"), w.shape])[0])

    def is_planned(length):
        planned.clear()
        run({"x0": np.zeros((1, 1, length), np.float32), "x1": w})
        return bool(planned)

    assert all(map(is_planned, range(1, MOST_PLANS + 2)))
    assert [is_planned(n) for n in (MOST_PLANS + 1, 2, 1)] == [False, False, True]
    planned.clear()
    trainer(path_of(name), **NATIVE).step(batch)
    assert not planned


def test_a_refusal_of_cudnn_s_is_an_error_that_says_so(monkeypatch):
    monkeypatch.setattr(cudnn, "plan", mock.Mock(side_effect=RuntimeError("No valid engine")))
    name = "vit-torchscript"
    with pytest.raises(OrtgradError, match=r"cuDNN has no plan: No valid engine.*portable"):
        trainer(path_of(name), **NATIVE).step(classified_batch(name, 11))


@pytest.mark.parametrize("name", ["resnet_training-torchscript", "bert-torchscript"])
def test_without_the_frontend_a_step_runs_and_one_warning_names_the_remedy(name, caplog, planned):
    missing = mock.Mock(side_effect=ImportError("nvidia-cudnn-frontend is not installed"))
    cudnn_frontend.has_cudnn.cache_clear()
    with mock.patch.object(cudnn_frontend, "frontend", missing):
        trainer(path_of(name), **NATIVE).step(classified_batch(name, 13))
    cudnn_frontend.has_cudnn.cache_clear()
    assert caplog.text.count("pip install 'nvidia-cudnn-frontend") == 1
    assert not planned
