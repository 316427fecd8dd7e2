"""The check's own machinery, without a GPU."""

import json
import os
import sys
import time
from argparse import Namespace

import pytest

from scripts.gpu_check import __main__ as gpu_check
from scripts.gpu_check import machine
from scripts.gpu_check.parts import PARTS, Part
from scripts.gpu_check.report import Report

UNRULY = """
import os
from scripts.gpu_check import plugin

def test_wrong(device): assert 1 == 2
def test_raising(device): raise ValueError("no such kernel")
def test_dying(device): os.abort()
def test_breaking_the_device(device):
    plugin.session = None
    raise ValueError("illegal address")
def test_sound(device, record_property):
    assert plugin.device_works(device)
    record_property("note", "a figure")
def test_without_a_device(): raise ValueError
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the check, and gives its status and its report."""
    for name, value in machine.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)

    def run(*words):
        common = "--device", "cpu", "--workers", "1", "--patience", "600", "--out", str(tmp_path)
        monkeypatch.setattr(sys, "argv", ["gpu_check", *words, *common])
        return gpu_check.main(), (tmp_path / "report.md").read_text()

    return run


@pytest.mark.slow
def test_no_failure_hides_another_result(run, tmp_path, monkeypatch):
    (tmp_path / "test_unruly.py").write_text(UNRULY)
    (tmp_path / "test_broken.py").write_text("import no_such_package")
    tests = "-p", "tests.conftest", "--rootdir", str(tmp_path), str(tmp_path)
    monkeypatch.setitem(PARTS, "steps", Part("Unruly tests", 1, tests))
    status, report = run("steps")
    assert status == 1
    for line in (
        "## steps: failed",
        "wrong: test_wrong: assert 1 == 2",
        "error: test_raising: ValueError: no such kernel",
        "crashed: test_dying",
        "error: test_breaking_the_device: ValueError: illegal address",
        "No module named 'no_such_package'",
        "1 passed",
        "`test_sound`: a figure",
    ):
        assert line in report
    assert "test_without_a_device" not in report


@pytest.mark.slow
def test_a_dry_run_of_two_parts(run):
    choice = "-k", "closed_form", "--workloads", "mlp-small", "--engines", "ortgrad"
    status, report = run("steps", "speed", *choice)
    assert status == 0
    assert "a dry run" in report
    assert report.count(": passed (") == 2
    assert "3 passed" in report
    assert "| MLP 64-128-128-10, batch 32 |" in report


def test_parts_that_run_out_of_time_do_not_pass(tmp_path):
    options = Namespace(parts=["steps", "speed"], seconds=0, workloads=[])
    report = Report(tmp_path, "# Head", options.parts)
    assert not gpu_check.check(options, report, time.monotonic())
    assert (tmp_path / "report.md").read_text().count("ran out of time") == 2


def test_a_part_that_is_cut_short_keeps_its_results(tmp_path):
    report = Report(tmp_path, "# Head", ["steps"])
    records = [{"planned": 3}, {"test": "a", "outcome": "passed"}]
    lines = [json.dumps({"part": "steps", **record}) for record in records]
    report.records.write_text("\n".join([*lines, '{"part": "st']))
    assert report.section("steps").endswith("1 passed, 2 not run")


def test_nvidias_packages_are_found_away_from_the_runtime(tmp_path, monkeypatch):
    (tmp_path / "nvidia" / "cudnn" / "lib").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own")
    found = machine.environment()["LD_LIBRARY_PATH"].split(os.pathsep)
    assert found == ["/own", str(tmp_path / "nvidia" / "cudnn" / "lib")]


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(machine, "TOOLS", "pytest no-such-package")
    assert "Not installed: no-such-package.**" in machine.describe("cpu")


def test_an_unknown_part_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("sped")
    assert "there is no part 'sped'" in capsys.readouterr().err
