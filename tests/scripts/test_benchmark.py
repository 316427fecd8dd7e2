"""The benchmark's checks and reports. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys

import pytest

from scripts.benchmark import measure, report
from scripts.benchmark.worker import ROOT


def result(**changes):
    usual = {"losses": [2.3], "weights": 10, "median_ms": 1.0, "peak_mb": 50, "first_step_s": 0.5}
    return usual | changes


@pytest.mark.parametrize(
    ("ours", "fault"),
    [
        (result(losses=[2.31]), "first losses differ"),
        (result(losses=[float("nan")]), "first losses differ"),
        (result(weights=9), "numbers of trained weights differ"),
        (result(imported_torch=True), "imported PyTorch"),
        ({"error": "no rule"}, "ortgrad failed: no rule"),
        (result(steps=8, skipped=3), "skipped the update in 3 of 8"),
    ],
)
def test_an_unfair_comparison_is_a_fault(ours, fault):
    (found,) = measure.faults({"ortgrad": ours, "eager": result()})
    assert fault in found


def test_a_peer_that_fails_is_shown_but_is_no_fault():
    results = {"ortgrad": result(), "onnxruntime-training": {"error": "no rule"}}
    assert not list(measure.faults(results))
    assert "| 1 | fails |" in report.markdown({"lstm": results})


def test_times_taken_on_a_busy_machine_are_marked():
    results = {"ortgrad": result(queued_share=0.01), "eager": result(queued_share=0.4)}
    assert report.markdown({"lstm": results}).endswith("a core: eager on lstm (40%).\n")


def test_speeds_are_eager_times_over_ours():
    tables = report.markdown(
        {
            "lstm": {"ortgrad": result(), "eager": result(median_ms=8.0)},
            "minilm": {"ortgrad": result(median_ms=2.0), "eager": result()},
        }
    )
    assert "| 1 | 8 | 8.00× |" in tables
    assert "| 2 | 1 | 0.50× |" in tables
    assert "over eager PyTorch: 2.00×" in tables


def test_on_a_gpu_each_side_is_taken_at_its_best():
    times = {"ortgrad": 9.0, "replay-fp16": 4.0, "eager": 12.0, "eager-bf16": 2.0}
    results = {engine: result(median_ms=ms) for engine, ms in times.items()}
    results["ortgrad-fp16"] = {"error": "out of memory"}
    tables = report.markdown({"resnet50": results, "gpt2": {"ortgrad": result()}})
    assert "| 9 | fails | 4 | 12 | 2 | 1.33× | 0.50× |" in tables
    assert "tokens | 1 |  |  |  |  |  |  |" in tables  # a run that was cut short


@pytest.mark.slow
def test_an_engine_that_fails_hides_no_other():
    (results,) = measure.race("mlp-small", ["replay", "ortgrad"], measure.Settings("cpu", 2, 0))
    assert "needs a CUDA device" in results["replay"]["error"]
    assert (results["ortgrad"]["steps"], results["ortgrad"]["skipped"]) == (2, 0)


@pytest.mark.slow
def test_a_silent_engine_is_given_up():
    (results,) = measure.race("mlp-small", ["eager"], measure.Settings("cpu", 1, 0, timeout=0))
    assert results == {"eager": {"error": "no answer within 0 s"}}


@pytest.mark.slow
def test_the_smallest_workload_runs_from_end_to_end(tmp_path):
    options = "--workloads mlp-small --engines ortgrad eager floor --rounds 2 --seconds 0"
    command = [sys.executable, "-m", "scripts.benchmark", *options.split(), "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)

    results = json.loads((tmp_path / "results.json").read_text())["results"]["mlp-small"]
    assert results["ortgrad"]["losses"] == pytest.approx(results["eager"]["losses"], rel=1e-4)
    assert results["ortgrad"]["weights"] == 65 * 128 + 129 * 128 + 129 * 10
    # Each layer has three products, but the first has no input gradient.
    products = 2 * 64 * 128 + 3 * 128 * 128 + 3 * 128 * 10
    assert results["floor"]["gflop"] == pytest.approx(2 * 32 * products / 1e9)
    assert (tmp_path / "chart.png").exists()
