"""The GPU check's jobs, on fewer rows. Kernels compute nothing here, so nothing is learned."""

import pytest

from models import hub
from tests.cuda.exports import path_of
from tests.cuda.observe import trace
from tests.gpu import jobs

pytestmark = pytest.mark.slow

SIZE = {"rows": 40, "epochs": 2}  # a full batch and a short one, twice


def minilm(folder):
    job = jobs.text_job(folder, hub.minilm_path(), hub.minilm_path("tokenizer.json"), **SIZE)
    return job, list(jobs.TOPICS)


def resnet(folder):
    job = jobs.image_job(folder, path_of("resnet_inference-torchscript"), **SIZE)
    return job, list(jobs.STRIPES)


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("make", [minilm, resnet])
def test_a_job_runs_from_file_to_file(make, precision, cuda_graph, tmp_path):
    job, classes = make(tmp_path)
    trained = tmp_path / "trained.onnx"
    with trace() as seen:
        result = job.train(trained, "cuda", precision, cuda_graph)
    assert (result["steps"], result["classes"]) == (4, classes)
    assert "validation_loss" in result
    assert seen.launch and not seen.of("fault")
    assert len(seen.replay) >= 4 if cuda_graph else not seen.replay
    (logits,) = jobs.plain_session(trained).run(None, job.held_out)
    assert logits.shape == (len(job.labels), len(classes))
