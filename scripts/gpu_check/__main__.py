"""Check ortgrad's values and speed on a GPU, and write a report as the results come.

It installs and downloads nothing. The status is 1 unless every part has passed.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from scripts.benchmark.engines import ENGINES
from scripts.benchmark.measure import elsewhere
from scripts.benchmark.worker import ROOT
from scripts.benchmark.workloads import WORKLOADS
from scripts.gpu_check import machine, parts
from scripts.gpu_check.parts import PARTS
from scripts.gpu_check.report import Report

SECONDS = sum(part.seconds for part in PARTS.values())
OUT_OF_TIME, NOTHING_CHOSEN = "ran out of time", "no test was chosen"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.gpu_check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--device", default="cuda", help="cuda, cuda:N, or cpu for a dry run")
    add("--out", type=Path, default=Path("out/gpu-check"), help="the folder (default: %(default)s)")
    add("--seconds", type=float, default=SECONDS, help="for it all (default: %(default)s)")
    add("--patience", type=float, default=90, help="seconds for one test or engine (default: 90)")
    cores = max(min((os.cpu_count() or 1) - 3, 12), 1)  # three more processes export
    add("--workers", type=int, default=cores, help="processes that test (default: %(default)s)")
    add("-k", default="", metavar="EXPRESSION", help="pytest's choice of tests")
    for option, names, default in (
        ("--workloads", WORKLOADS, parts.WORKLOADS),
        ("--engines", ENGINES, parts.ENGINES),
    ):
        text = f"of the benchmark (default: {' '.join(default)})"
        add(option, nargs="+", choices=list(names), default=default, metavar="NAME", help=text)
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    if min(options.seconds, options.patience, options.workers) <= 0:
        parser.error("--seconds, --patience and --workers must be above 0")
    options.parts, options.out = list(dict.fromkeys(options.parts or PARTS)), options.out.resolve()
    return options


def command(name: str, options: argparse.Namespace, report: Report) -> list[object]:
    """The module that runs a part, and its arguments."""
    if not PARTS[name].tests:
        return [
            *("scripts.benchmark", "--device", options.device, "--out", options.out),
            *("--workloads", *options.workloads, "--engines", *options.engines),
            *("--rounds", 1, "--seconds", 1.5, "--timeout", options.patience),
        ]
    return [
        *("pytest", *PARTS[name].tests, "--device", options.device, "-k", options.k),
        *("-p", "scripts.gpu_check.plugin", "--record", report.records, name),
        *("-p", "xdist.plugin", "-n", options.workers, "--max-worker-restart", 1000),
        *("--maxschedchunk", 1, "-o", f"faulthandler_timeout={options.patience}"),
        *("-p", "no:cacheprovider", "-q", "--tb=short", "--no-summary"),
        "--continue-on-collection-errors",
    ]


@contextmanager
def started(
    arguments: list[object], log: Path, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    """A module in a process of its own. At the end, that and all its children are killed."""
    with log.open("a") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | variables,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def outcome(process: subprocess.Popen[bytes], deadline: float, report: Report) -> str:
    """Wait for the process, and meanwhile keep the report up to date."""
    while (left := deadline - time.monotonic()) > 0:
        report.write()
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(min(left, 2))
            return {0: "passed", 5: NOTHING_CHOSEN}.get(status, "failed")
    return OUT_OF_TIME


def check(options: argparse.Namespace, report: Report, start: float) -> bool:
    """Run the parts, and return whether all passed. Their exports all begin at once."""
    outcomes, deadline = set(), start
    scale = options.seconds / sum(PARTS[name].seconds for name in options.parts)
    with ExitStack() as stack:
        exports = {
            name: stack.enter_context(
                started(["scripts.gpu_check.exports", name, *options.workloads], report.log)
            )
            for name in options.parts
        }
        for name in options.parts:
            began, deadline = time.monotonic(), deadline + scale * PARTS[name].seconds
            report.outcomes[name] = "unfinished"
            found = outcome(exports[name], deadline, report)
            if found != OUT_OF_TIME:  # after a failed export, only the tests that need it fail
                arguments, kernels = command(name, options, report), PARTS[name].kernels
                with started(arguments, report.log, ORTGRAD_KERNELS=kernels) as process:
                    found = outcome(process, deadline, report)
            outcomes.add(found)
            report.outcomes[name] = f"{found} ({time.monotonic() - began:.0f} s)"
            report.write()
            print(report.section(name), end="\n\n", flush=True)
    return outcomes - {NOTHING_CHOSEN} == {"passed"}


def main() -> int:
    start, options = time.monotonic(), parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the parts are ended too
    os.environ.update(machine.environment())
    try:
        head = elsewhere(machine.describe, options.device)  # a new process reads the variables
    except Exception as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    print(head, end="\n\n", flush=True)
    passed = check(options, Report(options.out, head, options.parts), start)
    print(f"The report is {options.out / 'report.md'}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
