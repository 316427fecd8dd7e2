"""Check ortgrad's values and speed on a GPU, and write a report. The status is 1 if a part fails.

After the first run's installs and exports, it stops within 8 minutes.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from ortgrad import OrtgradError
from ortgrad.runtime import Device, choose_device
from scripts.benchmark.workloads import WORKLOADS

SECONDS = 470
_LINES_SHOWN = 40


@dataclass(frozen=True)
class Part:
    name: str
    title: str
    arguments: list[str]  # Python's
    ends_by: float  # a share of SECONDS, so that a slow part leaves time for the later ones


def parts(options: argparse.Namespace) -> list[Part]:
    device = ["--device", options.device]
    workers = str(min(os.cpu_count() or 1, 6))
    pytest = ["-m", "pytest", "-q", "--tb=short", "-n", workers, "-k", options.k, *device]
    benchmark = ["-m", "scripts.benchmark", *device, "--out", str(options.out / "bench")]
    benchmark += ["--engines", "ortgrad", "replay", "eager", "--rounds", "2", "--seconds", "0.5"]
    return [
        Part(
            "samples",
            "Every operator, against finite differences on the CPU",
            [*pytest, "tests/gradient_builders/test_samples.py::test_sample"],
            0.4,
        ),
        Part(
            "models",
            "Networks against the CPU, and training in each precision and with replay",
            [*pytest, "tests/regression/test_device.py"],
            0.6,
        ),
        Part("speed", "Speed beside PyTorch", [*benchmark, "--workloads", *options.workloads], 1.0),
    ]


def run(arguments: list[str], log: Path, seconds: float) -> str:
    """The outcome, in a word or two."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=file, stderr=file, start_new_session=True
        )
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
                process.wait()


def describe(device: Device) -> str:
    if device.kind == "cpu":
        return "the CPU (a dry run, which says nothing of any GPU)"
    if not shutil.which("nvidia-smi"):
        return f"{device}, whose name is unknown"
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    cards = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    return f"{device}, of these cards and drivers: {'; '.join(dict.fromkeys(cards))}"


def export(workloads: list[str]) -> None:
    """Fill the cache, which only the first run has to."""
    from models.zoo import ARCHITECTURES

    for architecture in (*ARCHITECTURES.values(), *(WORKLOADS[w].architecture for w in workloads)):
        architecture.export()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu for a dry run")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"), help="the folder")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="pytest's choice of tests")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    return parser.parse_args()


def main() -> int:
    options = parse()
    try:
        device = choose_device(options.device)
    except OrtgradError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    options.device = str(device)
    options.out.mkdir(parents=True, exist_ok=True)
    export(options.workloads)

    start, sections, outcomes = time.monotonic(), [f"# ortgrad on {describe(device)}"], set()
    for part in parts(options):
        print(f"{part.title} ...", file=sys.stderr)
        log, began = options.out / f"{part.name}.log", time.monotonic()
        outcome = run(part.arguments, log, start + part.ends_by * SECONDS - began)
        outcomes.add(outcome)
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-_LINES_SHOWN:])
        if outcome == "passed":
            tables = options.out / "bench" / "results.md"
            shown = tables.read_text() if part.name == "speed" else ending.splitlines()[-1]
        else:
            shown = f"The end of {log.name}:\n\n```\n{ending}\n```"
        sections += [f"## {part.title}: {outcome} ({time.monotonic() - began:.0f} s)", shown]
    report = "\n\n".join(sections).rstrip() + "\n"
    (options.out / "report.md").write_text(report)
    print(report, end="")
    return int(outcomes != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
