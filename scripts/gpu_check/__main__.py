"""Check ortgrad on a GPU, and write a report as the results come.

Without a part it checks all values. Then run it again for the part `speed`. It installs and
downloads nothing. The status is 1 unless every part has passed.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import accumulate
from pathlib import Path

from scripts.benchmark.engines import ENGINES
from scripts.benchmark.measure import elsewhere
from scripts.benchmark.worker import ROOT
from scripts.benchmark.workloads import WORKLOADS
from scripts.gpu_check import machine, parts, sanitizer
from scripts.gpu_check.parts import PARTS
from scripts.gpu_check.report import Report

Process = subprocess.Popen[bytes]

SECONDS = 570
PASSED, FAILED = "passed", "failed"
OUT_OF_TIME, NOTHING_CHOSEN = "ran out of time", "no test was chosen"
NO_SANITIZER = "not run, since compute-sanitizer is not on PATH"
_PYTHON = sys.executable, "-m"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.gpu_check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    add("--device", default="cuda", help="cuda, cuda:N, or cpu for a dry run")
    add("--out", type=Path, help="the folder (default: out/gpu-check/values, or speed)")
    add("--seconds", type=float, default=SECONDS, help="for it all (default: %(default)s)")
    add("--patience", type=float, help="seconds for one test or engine (default: 90 to 240)")
    cores = max(min((os.cpu_count() or 1) - 6, 12), 1)  # other parts run beside them
    add("--workers", type=int, default=cores, help="processes that test (default: %(default)s)")
    add("-k", default="", metavar="EXPRESSION", help="pytest's choice of tests")
    for option, names, default, readers in (
        ("--workloads", WORKLOADS, parts.WORKLOADS, "full-size and speed"),
        ("--engines", ENGINES, parts.ENGINES, "speed"),
    ):
        text = f"of the benchmark, for {readers} (default: {' '.join(default)})"
        add(option, nargs="+", choices=list(names), default=default, metavar="NAME", help=text)
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    if any(n is not None and n <= 0 for n in (options.seconds, options.patience, options.workers)):
        parser.error("--seconds, --patience and --workers must be above 0")
    options.parts = list(dict.fromkeys(options.parts or parts.VALUES))
    default = Path("out/gpu-check", "speed" if options.parts == ["speed"] else "values")
    options.out = (options.out or default).resolve()
    return options


def command(name: str, options: argparse.Namespace, report: Report) -> list[object]:
    part = PARTS[name]
    patience = options.patience or part.patience
    if not part.tests:
        return [
            *(*_PYTHON, "scripts.benchmark", "--device", options.device, "--out", options.out),
            *("--workloads", *options.workloads, "--engines", *options.engines),
            *("--rounds", 1, "--seconds", 1.5, "--timeout", patience),
        ]
    workers = min(part.workers or options.workers, options.workers)
    is_watched = is_sanitized(name, options)
    return [
        *(sanitizer.launcher(part.sanitizer, report.sanitizer_log(name)) if is_watched else ()),
        *(*_PYTHON, "pytest", *part.tests, "--device", options.device, "-k", options.k),
        *("-p", "scripts.gpu_check.plugin", "--record", report.records, name),
        *("--workloads", *options.workloads, *["--no-arena"] * (part.sanitizer == "memcheck")),
        *("-p", "xdist.plugin", "-n", workers, "--max-worker-restart", 1000),
        *("--maxschedchunk", 1, "-o", f"faulthandler_timeout={patience}"),
        *("-p", "no:cacheprovider", "-q", "--tb=short", "--no-summary"),
        "--continue-on-collection-errors",
    ]


def is_sanitized(name: str, options: argparse.Namespace) -> bool:
    """Without a card, the part's tests run unwatched."""
    return bool(PARTS[name].sanitizer) and options.device != "cpu" and not machine.is_rehearsal()


def launched(
    name: str, options: argparse.Namespace, report: Report
) -> AbstractContextManager[Process]:
    kernels = PARTS[name].kernels
    skips_trials = kernels == "native" or machine.is_rehearsal()
    variables = {"ORTGRAD_KERNELS": kernels, "ORTGRAD_TRUST_KERNELS": str(int(skips_trials))}
    report.outcomes[name] = "unfinished"
    return started(command(name, options, report), report.log, **variables)


@contextmanager
def started(arguments: list[object], log: Path, **variables: str) -> Iterator[Process]:
    """At the end, the process and all its children are killed."""
    with log.open("a") as file:
        process = subprocess.Popen(
            list(map(str, arguments)),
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


def outcome(process: Process, deadline: float, report: Report) -> str:
    """Wait for the process, and meanwhile keep the report up to date."""
    while process.poll() is None:
        if (left := deadline - time.monotonic()) <= 0:
            return OUT_OF_TIME
        report.write()
        with suppress(subprocess.TimeoutExpired):
            process.wait(min(left, 2))
    return {0: PASSED, 5: NOTHING_CHOSEN}.get(process.returncode, FAILED)


def is_complete(name: str, options: argparse.Namespace, report: Report) -> bool:
    """What a status of 0 leaves open: the sanitizer's findings, and a rival that did not run."""
    if is_sanitized(name, options):
        return sanitizer.is_clean(report.sanitizer_log(name))
    return bool(PARTS[name].tests) or not report.failed_engines()


def check(options: argparse.Namespace, report: Report, start: float) -> bool:
    """Run the parts, and return whether all passed."""
    refused = [n for n in options.parts if is_sanitized(n, options) and not sanitizer.find()]
    report.outcomes |= dict.fromkeys(refused, NO_SANITIZER)
    names = [name for name in options.parts if name not in refused]
    has_room = options.workers > 1 and "speed" not in names
    beside = [name for name in names if PARTS[name].workers and has_room]
    shares = {name: PARTS[name].seconds for name in names if name not in beside}
    ends = (total / sum(shares.values()) for total in accumulate(shares.values()))
    outcomes = {NO_SANITIZER} if refused else set()

    def finish(name: str, found: str) -> None:
        if found == PASSED and not is_complete(name, options, report):
            found = FAILED
        outcomes.add(found)
        report.outcomes[name] = f"{found} (by {time.monotonic() - start:.0f} s)"
        report.write()
        print(report.section(name), end="\n\n", flush=True)

    with ExitStack() as stack:
        running = {name: stack.enter_context(launched(name, options, report)) for name in beside}
        export = *_PYTHON, "scripts.gpu_check.exports"
        exports = [
            stack.enter_context(started([*export, name, *options.workloads], report.log))
            for name in shares
        ]
        for name, exporting, end in zip(shares, exports, ends, strict=True):
            deadline = start + end * options.seconds
            # After a failed export, only the tests that need it fail.
            if (found := outcome(exporting, deadline, report)) != OUT_OF_TIME:
                with launched(name, options, report) as process:
                    found = outcome(process, deadline, report)
            finish(name, found)
        for name, process in running.items():
            finish(name, outcome(process, start + options.seconds, report))
    report.write()
    return outcomes - {NOTHING_CHOSEN} == {PASSED}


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
