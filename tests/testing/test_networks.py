"""The zoo: what rounding does passes, and a fault fails at its node."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from models.hub import minilm_path
from models.zoo import ARCHITECTURES
from ortgrad import testing
from ortgrad.testing.baseline import load
from tests.oracle import ON_OLDEST_RUNTIME
from tests.testing.mutations import mutants

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ON_NEWEST = """
import sys, onnxruntime
from ortgrad import testing
assert not onnxruntime.__version__.startswith("1.19")
for model, baseline in zip(sys.argv[1::2], sys.argv[2::2]):
    for kernels in ("portable", "native"):
        assert not testing.compare(model, baseline, threads=2, kernels=kernels).unmatched
"""


@pytest.mark.skipif(not ON_OLDEST_RUNTIME, reason="scripts/test-training runs it")
def test_a_baseline_from_the_oldest_runtime_passes_on_the_newest(tmp_path):
    files = []
    for name, architecture in ARCHITECTURES.items():
        files += architecture.export(), tmp_path / f"{name}.safetensors"
        testing.record(*files[-2:], loss="mse", threads=1, kernels="portable")
    without_the_old_wheel = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", ON_NEWEST, *files], env=without_the_old_wheel, check=True)


def judge_faults(names, each, folder, exporter=0, seed=0):
    """For each fault: its network, kind and node, and whether it was caught, and at that node."""
    path = folder / "baseline.safetensors"
    how = {"threads": 1, "kernels": "portable"}
    for name in names:
        model = ARCHITECTURES[name].export(ARCHITECTURES[name].exporters[exporter])
        testing.record(model, path, **how)
        for mutant in mutants(model, load(path).inputs, each, seed):
            report = testing.compare(
                mutant.model, path, raise_on_failure=False, **how, **mutant.options
            )
            assert not report.problems, (name, mutant.kind, mutant.node, report.problems)
            where = report.parting and (report.parting.node, report.parting.direction)
            is_right = where == (mutant.node, mutant.direction)
            yield name, mutant.kind, mutant.node, not report, is_right


def test_faults_are_caught_at_their_nodes(tmp_path):
    names = "mlp resnet_training mobilenet_v2 unet lstm_tagger bert llama".split()
    faults = list(judge_faults(names, 1, tmp_path))
    kinds = "attribute weight operator rule".split()
    assert [fault[:2] for fault in faults] == [(name, kind) for name in names for kind in kinds]
    assert [fault for *fault, caught, is_right in faults if not (caught and is_right)] == []


def test_the_two_exporters_files_of_bert_are_equal():
    new, old = map(ARCHITECTURES["bert"].export, ("dynamo", "torchscript"))
    report = testing.compare(new, old, loss="cross_entropy", kernels="portable")
    assert not report.unmatched
    gradients = [tensor for tensor in report.tensors if tensor.kind == "gradient"]
    assert len(gradients) == 41
    assert sum(tensor.name != tensor.reference for tensor in gradients) == 12


def test_minilm_has_a_small_baseline_which_shows_what_quantizing_does(tmp_path):
    path = tmp_path / "minilm.safetensors"
    testing.record(minilm_path(), path, kernels="portable")
    assert path.stat().st_size < 10**6
    quantized = minilm_path("onnx/model_quantized.onnx")
    report = testing.compare(quantized, path, raise_on_failure=False, kernels="portable")
    assert not report
    assert report.parting.direction == "forward"
    assert "embeddings" in report.parting.node
    errors = [tensor.error for tensor in report.forward if not tensor.agrees]
    assert errors[-1] > 3 * errors[0]
    assert "The error grows most at" in str(report)


if __name__ == "__main__":  # the counts in docs/regression-tests.md
    import tempfile

    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for exporter in (0, -1):
            faults = judge_faults(ARCHITECTURES, 2, Path(scratch), exporter, seed=exporter + 2)
            for _, kind, _, caught, is_right in faults:
                for outcome, holds in {"made": True, "caught": caught, "right": is_right}.items():
                    counts[outcome] += holds
                    counts[outcome, kind] += holds
    print(*sorted(counts.items(), key=str), sep="\n")
