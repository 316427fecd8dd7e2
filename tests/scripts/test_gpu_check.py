"""The check's own machinery, without a GPU."""

import json
import os
import re
import sys
import time
from argparse import Namespace

import pytest

from scripts.benchmark.worker import ROOT
from scripts.gpu_check import __main__ as gpu_check
from scripts.gpu_check import machine, sanitizer
from scripts.gpu_check.parts import PARTS, Part
from scripts.gpu_check.report import Report

UNRULY = """
import os, pytest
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
def test_excused(device): pytest.xfail("the runtime's fault")
def test_skipped(device): pytest.skip("too new")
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
        "excused: test_excused: the runtime's fault",
        "1 skipped: too new",
        "`test_sound`: a figure",
    ):
        assert line in report
    assert "test_without_a_device" not in report


@pytest.mark.slow
def test_a_dry_run_of_two_parts(run):
    choice = "-k", "closed_form", "--workloads", "mlp-small", "--engines", "ortgrad"
    status, report = run("steps", "speed", *choice, "--seconds", "6000")
    assert status == 0
    assert "a dry run" in report
    assert report.count(": passed (") == 2
    assert "3 passed" in report
    assert "| MLP 64-128-128-10, batch 32 |" in report


def test_parts_that_run_out_of_time_do_not_pass(tmp_path):
    options = Namespace(parts=["steps", "speed"], seconds=0, workloads=[], workers=1)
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


def test_a_missing_frontend_is_named_with_its_cost(monkeypatch):
    monkeypatch.setattr(machine, "_version", lambda name: name != "nvidia-cudnn-frontend" and "1")
    assert "- nvidia-cudnn-frontend: Attention and convolutions" in machine.describe("cpu")


@pytest.mark.parametrize("words", [[], ["speed"]])
def test_each_command_has_under_ten_minutes_and_a_folder_of_its_own(words, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_check", *words])
    options = gpu_check.parse()
    assert options.parts == (words or [name for name in PARTS if name != "speed"])
    assert options.seconds < 600
    assert options.out.name == ("speed" if words else "values")


def test_speed_is_given_over_each_rival(tmp_path):
    report = Report(tmp_path, "# Head", ["speed"])
    times = {"native-bf16": 20, "eager-bf16": 30, "compile-bf16": 15, "eager": 90}
    results = {"resnet50": {engine: {"median_ms": ms} for engine, ms in times.items()}}
    (tmp_path / "results.json").write_text(json.dumps({"results": results, "faults": []}))
    (tmp_path / "results.md").write_text("")
    assert re.findall(r"over (.*): (.*)× on resnet50", report.section("speed")) == [
        ("eager PyTorch, bf16", "1.50"),
        ("torch.compile, bf16", "0.75"),
    ]


@pytest.mark.parametrize("eager", [{"median_ms": 30}, {"error": "out of memory"}])
def test_speed_needs_every_rival(eager, tmp_path):
    report = Report(tmp_path, "# Head", ["speed"])
    results = {"resnet50": {"native-bf16": {"median_ms": 20}, "eager-bf16": eager}}
    (tmp_path / "results.json").write_text(json.dumps({"results": results}))
    assert gpu_check.is_complete("speed", Namespace(), report) == ("error" not in eager)


HAZARD = "========= Error: Race reported between Write access at loops+0x50\n"


@pytest.mark.parametrize(
    ("log", "passes"),
    [
        ("========= ERROR SUMMARY: 0 errors", True),
        ("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", True),
        (f"{HAZARD * 30}========= RACECHECK SUMMARY: 10 hazards displayed", False),
        ("========= Error: Device not supported", False),
    ],
)
def test_the_sanitizers_summary_decides(log, passes, tmp_path, monkeypatch):
    """The tests themselves pass in every case."""
    report = Report(tmp_path, "# Head", ["racecheck"])
    report.sanitizer_log("racecheck").write_text(f"========= COMPUTE-SANITIZER\n{log}\n")
    monkeypatch.setattr(sanitizer, "find", lambda: "true")
    assert gpu_check.check(on_a_card(tmp_path, monkeypatch), report, time.monotonic()) == passes
    assert log.rpartition("= ")[2] in (tmp_path / "report.md").read_text()


def test_without_the_sanitizer_the_check_does_not_pass(tmp_path, monkeypatch):
    report = Report(tmp_path, "# Head", ["racecheck"])
    monkeypatch.setattr(sanitizer, "find", lambda: None)
    assert not gpu_check.check(on_a_card(tmp_path, monkeypatch), report, time.monotonic())
    assert "compute-sanitizer is not on PATH" in (tmp_path / "report.md").read_text()


def on_a_card(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "racecheck", "--workers", "2", "--out", str(folder)])
    return gpu_check.parse()


def test_the_sanitizer_watches_every_kernel_of_ours():
    paths = [
        path for path in (ROOT / "ortgrad").rglob("*.*") if path.suffix in (".cu", ".cuh", ".py")
    ]
    sources = "".join(path.read_text(encoding="utf-8") for path in paths)
    names = re.findall(
        r"(?:__global__ void (?:__launch_bounds__\S*?\(.*?\) )?|^KERNEL\()(\w+)", sources, re.M
    )
    assert {"loops", "flatten", "forward"} <= {*names}
    assert [name for name in names if not re.search(sanitizer.OUR_KERNELS, name)] == []
