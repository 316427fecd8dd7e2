"""`ortgrad train` from file to file. The file that it writes must have learned the task."""

import time

import pytest

from tests.gpu import jobs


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
