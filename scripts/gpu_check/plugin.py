"""A pytest plugin that records each result as it comes, and keeps a broken worker from going on.

Tests run in xdist's workers, which it replaces when they die.
"""

import ctypes
import json
import os
import warnings
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np
import pytest

from scripts.benchmark.worker import ROOT
from scripts.gpu_check import machine, sanitizer
from tests.cuda.observe import stand_ins
from tests.gpu.rehearsal import Unjudged
from tests.graphs import parse
from tests.oracle import session

_MOST_CHARACTERS = 3000  # of a traceback
_NO_VALUES = "The stand-ins compute no values."
_PACKAGES = ROOT / "ortgrad", ROOT / "gradient_builders"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", nargs=2, metavar=("FILE", "PART"), help="append results to FILE")
    parser.addoption("--workloads", nargs="+", metavar="NAME", help="the benchmark's rows to test")
    parser.addoption("--no-arena", action="store_true", help="allocate each tensor apart")


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    role = Worker(config.option.device) if is_worker else Recorder(*config.option.record)
    config.pluginmanager.register(role)
    if is_worker and config.option.no_arena and config.option.device != "cpu":
        sanitizer.allocate_each_tensor_apart()
        if machine.is_rehearsal():
            ctypes.c_bool.in_dll(stand_ins(), "stand_in_provider_has_no_stream").value = True


class Recorder:
    def __init__(self, path: str, part: str) -> None:
        self._path, self._part = Path(path), part

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._write(planned=len(ids))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write_failure(report, "error", report.longreprtext.splitlines()[-1])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and report.when not in ("setup", "call", "teardown"):
            self._write_failure(report, "crashed", "Its process died or hung: see log.txt.")
        elif report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = crash.message if crash else report.longreprtext
            is_wrong = message.startswith(("assert", "AssertionError"))
            self._write_failure(report, "wrong" if is_wrong else "error", message)
        elif report.skipped and hasattr(report, "wasxfail"):
            outcome = "unjudged" if report.wasxfail == _NO_VALUES else "excused"
            self._write_failure(report, outcome, report.wasxfail)
        elif report.skipped:
            reason = report.longrepr[2].removeprefix("Skipped: ")
            self._write(test=report.nodeid, outcome="skipped", reason=reason)
        elif report.when == "call":
            self._write(test=report.nodeid, outcome="passed", **dict(report.user_properties))

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, nodeid: str
    ) -> None:
        if issubclass(warning_message.category, Unjudged):
            self._write(test=nodeid, outcome="unjudged", message=str(warning_message.message))

    def _write_failure(
        self, report: pytest.TestReport | pytest.CollectReport, outcome: str, message: str
    ) -> None:
        self._write(
            test=report.nodeid,
            outcome=outcome,
            message=" ".join(message.split())[:300],
            details=report.longreprtext[-_MOST_CHARACTERS:],
            **dict(getattr(report, "user_properties", ())),
        )

    def _write(self, **record: object) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"part": self._part, **record}), file=file)


class Worker:
    def __init__(self, device: str) -> None:
        self._device, self._failed = device, False

    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        """The quick ones come first. They hold a sample of each operator."""
        on_device = [item for item in items if "device" in item.fixturenames]
        items[:] = sorted(on_device, key=lambda item: bool(item.get_closest_marker("slow")))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """A rehearsal excuses a test's assertions, and none of ortgrad's own."""
        report = yield
        if machine.is_rehearsal() and call.excinfo and call.excinfo.errisinstance(AssertionError):
            place = Path(call.excinfo.traceback[-1].path)
            if self._device != "cpu" and not any(map(place.is_relative_to, _PACKAGES)):
                report.outcome, report.wasxfail = "skipped", _NO_VALUES
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed |= report.failed

    def pytest_runtest_logfinish(self) -> None:
        """After a kernel's fault, CUDA refuses every later call in the process."""
        if self._failed and not device_works(self._device):
            os._exit(1)
        self._failed = False


def device_works(device: str) -> bool:
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    try:
        session(model, device=device)({"x": np.ones(1, np.float32)})
    except Exception:
        return False
    return True
