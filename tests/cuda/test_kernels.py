"""Native kernels on the stand-ins: how many operations a step takes, and that NVRTC compiles them.

tests/compiler/test_cuda_kernels.py checks their values.
"""

import pytest

import ortgrad
from gradient_builders import traits
from gradient_builders.core.targets import Gpu
from ortgrad.compiler.kernels import library, nvidia
from ortgrad.optim import AdamW
from ortgrad.runtime import cudart
from tests.compiler.native import watching
from tests.cuda.exports import COUNTED, classified_batch, path_of
from tests.cuda.observe import report_bytes, trace
from tests.trainer.common import DATA, rows, stateful, trainer

OPERATIONS = ("launch", "library_call", "upload", "download", "copy", "fill")


def second_step(made, batch, monkeypatch):
    """Its trace, and how many runs of a session it takes."""
    runs, run = [], ortgrad.runtime.Binding.run
    for _ in range(2):
        made.step(batch)
    monkeypatch.setattr(ortgrad.runtime.Binding, "run", lambda self: runs.append(self) or run(self))
    with trace() as seen:
        made.step(batch)
    return seen, len(runs)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", COUNTED)
def test_a_step_is_one_run_of_few_operations(name, precision, monkeypatch):
    options = {"device": "cuda", "precision": precision, "kernels": "native"}
    batch = COUNTED[name].batches()[0]
    with ortgrad.Trainer(path_of(f"full-{name}"), "cross_entropy", AdamW(), **options) as made:
        seen, runs = second_step(made, batch, monkeypatch)
    assert len(seen.of(*OPERATIONS)) <= 400
    assert runs == 1
    assert len(seen.wait) <= 2
    assert seen.allocate == seen.pin == seen.other_copy == []
    assert (seen.upload, seen.download) == (
        [x.nbytes for x in batch.values()],
        [report_bytes(precision)],
    )
    assert len({call.stream for call in seen.of("launch", "library_call")}) == 1


@pytest.mark.parametrize("name", ["resnet_training-torchscript", "bert-torchscript"])
def test_the_whole_step_is_replayed(name, monkeypatch):
    made = trainer(
        path_of(name), device="cuda", kernels="native", precision="bf16", cuda_graph=True
    )
    seen, _ = second_step(made, classified_batch(name), monkeypatch)
    assert len(seen.replay) == 1
    assert not seen.of("launch", "library_call")


@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 2}, {"recompute": "auto"}, {"precision": "fp16"}]
)
def test_a_job_moves_nothing_but_batches_and_reports(options, monkeypatch):
    optimizer = ortgrad.optim.AdamW(schedule=ortgrad.optim.Schedule("cosine", 2, 9), clip_norm=1.0)
    made = trainer(
        stateful(), "cross_entropy", optimizer, device="cuda", kernels="native", ema=0.9, **options
    )
    batch = rows(DATA, 0, 8)
    made.gradients(batch)
    seen, runs = second_step(made, batch, monkeypatch)
    assert runs == (3 if "recompute" in options else 1)
    assert max(seen.download) == report_bytes(options.get("precision"))
    assert made.evaluate(batch).keys() == {"loss", "accuracy"}


@pytest.mark.parametrize(
    "name",
    [
        "llama-dynamo",
        "resnet_training-torchscript",
        "bert-torchscript",
        "mobilenet_v2-torchscript",
        "t5-torchscript",
        "lstm_tagger-torchscript",
    ],
)
def test_nvrtc_compiles_every_kernel_for_each_card(name):
    precision = "bf16" if name.startswith(("resnet", "bert")) else "fp16"
    with watching() as nodes:
        ortgrad.Trainer(path_of(name), device="cuda", kernels="native", precision=precision).close()
    helpers = (library.kernel_of(node).helpers for node in nodes if node.domain == traits.KERNELS)
    codes = (getattr(found, "device_code", found) for found in helpers)
    sources = {code.source for code in codes if isinstance(code, nvidia.DeviceCode)}
    assert sources
    for source in sources:
        for architecture in (75, 80, 90):
            assert (
                nvidia.cubin(source, Gpu(architecture, cudart.wheel_version(), True))[1:4] == b"ELF"
            )
