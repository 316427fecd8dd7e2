"""`ortgrad train` from file to file. The file that it writes must have learned the task."""

import time

import pytest

import ortgrad
from tests.gpu import chats, jobs


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_readmes_fine_tune(precision, device, tmp_path, record_property):
    """The folder that it writes has learned as much as the CPU's, by the CPU's measure."""
    base, data = (
        chats.write_model(tmp_path / "base"),
        chats.write_chats(tmp_path / "chat.jsonl", 48),
    )
    chats.fine_tune(base, data, tmp_path / "found", device=device, precision=precision, threads=2)
    chats.fine_tune(base, data, tmp_path / "expected", device="cpu", threads=2)
    held_out = chats.write_chats(tmp_path / "held-out.jsonl", 16)
    before, found, expected = (
        ortgrad.evaluate(tmp_path / name, held_out, "causal_lm", device="cpu", threads=2)["loss"]
        for name in ("base", "found", "expected")
    )
    figures = f"from {before:.2f} to {found:.2f}, and on the CPU to {expected:.2f}"
    record_property(
        "note", f"SmolLM2's sizes with RANDOM weights: the held-out loss falls {figures}"
    )
    assert before - expected > 1
    assert before - found == pytest.approx(before - expected, rel=0.03)


def minilm(folder):
    if files := jobs.published_minilm():
        return "the published MiniLM", jobs.text_job(folder, *files)
    title = "MiniLM with RANDOM weights, since the published file is not in the hub's cache"
    return title, jobs.text_job(folder, jobs.RANDOM_MINILM.export())


def resnet(folder):
    return "ResNet-18 from random weights", jobs.image_job(folder, jobs.RESNET.export())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("make", [minilm, resnet])
def test_job(make, precision, cuda_graph, device, tmp_path, record_property):
    title, job = make(tmp_path)
    start, trained = time.monotonic(), tmp_path / "trained.onnx"
    result = job.train(trained, device, precision, cuda_graph)
    seconds, accuracy = time.monotonic() - start, job.accuracy(trained)
    figures = f"{result['steps']} steps, {seconds:.0f} s in all, {accuracy:.0%} held-out accuracy"
    record_property("note", f"{title}: {figures}")
    assert accuracy >= 0.9  # chance is a quarter
    assert result["validation_accuracy"] == pytest.approx(accuracy, abs=0.025)
