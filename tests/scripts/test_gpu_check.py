"""The check's own machinery, without a GPU."""

import subprocess
import sys

import pytest

from scripts import gpu_check
from scripts.benchmark.worker import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("code", "seconds", "outcome"),
    [("raise SystemExit(1)", 60, "failed"), ("while True: pass", 0, "ran out of time")],
)
def test_a_part_that_does_not_pass_says_why(code, seconds, outcome, tmp_path):
    assert gpu_check.run(["-c", code], tmp_path / "log", seconds) == outcome


def test_a_dry_run_writes_a_report(tmp_path):
    options = ["--device", "cpu", "--workloads", "mlp-small", "-k", "Tanh-0 or learns"]
    command = [sys.executable, "-m", "scripts.gpu_check", *options, "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    report = (tmp_path / "report.md").read_text()
    assert "a dry run" in report
    assert report.count(": passed (") == 3
    assert "eager PyTorch" in report
