"""One engine on one workload, in a process of its own: `serve` runs there, `Worker` drives it."""

import itertools
import json
import os
import resource
import select
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from scripts.benchmark.engines import ENGINES, THREADS
from scripts.benchmark.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]
WARM_UP_STEPS = {"cpu": 2, "cuda": 8}  # on CUDA, fp16 first has to find its loss scale


class EngineFailed(Exception):
    """The process hangs, or has ended early: then the message is the last line that it wrote."""


class Worker:
    """A process that stays alive between rounds, and sleeps while another engine is timed."""

    def __init__(
        self, engine: str, workload: str, model: Path | None, device: str, kernel_cache: str
    ) -> None:
        environment = ENGINES[engine].environment
        python = ["scripts/run", environment, "python"] if environment else [sys.executable]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [*python, "-m", __name__, engine, workload, model or "", device],
            cwd=ROOT,
            env={
                **os.environ,
                "OMP_NUM_THREADS": str(THREADS),
                "ORT_DISABLE_TELEMETRY": "1",
                "ORTGRAD_CACHE": kernel_cache,
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def ask(self, request: str, timeout: float | None, **arguments: object) -> Any:
        """Call a method of `Timed` in the process."""
        with suppress(BrokenPipeError):  # its log says why
            print(json.dumps([request, arguments]), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            raise EngineFailed(f"no answer within {timeout:g} s")
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        self._log.seek(0)
        lines = self._log.read().strip().splitlines()
        raise EngineFailed(lines[-1] if lines else f"ended with status {self._process.wait()}")

    def close(self) -> None:
        if not self._log.closed:
            self._process.kill()
            self._process.communicate()
            self._log.close()


class Timed:
    """An engine under the clock."""

    def __init__(self, engine: str, workload: str, model: str, device: str) -> None:
        self._engine = ENGINES[engine](WORKLOADS[workload], device)
        self._libraries_mb = peak_mb()
        self._engine.prepare()
        self._batches = itertools.cycle(WORKLOADS[workload].batches())
        self._model = Path(model)
        self._warm_up_steps = WARM_UP_STEPS[device.partition(":")[0]]
        self._timed_s = self._queued_s = 0.0
        self._skipped = 0

    def ready(self) -> None:
        """Answering is all: the libraries have been imported."""

    def start(self, warm_up: bool = True) -> dict[str, Any]:
        began = time.perf_counter()
        self._engine.start(self._model)
        first_loss = self._engine.step(batch := next(self._batches))
        first_step = time.perf_counter() - began
        # On one batch the loss falls fast, and by how much shows whether the gradients are right.
        later = [self._engine.step(batch) for _ in range(self._warm_up_steps if warm_up else 0)]
        return {"first_step_s": first_step, "losses": [first_loss, *later]}

    def round(self, seconds: float) -> list[float]:
        """The milliseconds of each step in that many seconds, and of one step at least."""
        queued_before, skipped_before = seconds_queued(), self._engine.skipped
        ticks = [time.perf_counter()]
        while len(ticks) == 1 or ticks[-1] - ticks[0] < seconds:
            self._engine.step(next(self._batches))
            ticks.append(time.perf_counter())
        self._timed_s += ticks[-1] - ticks[0]
        self._queued_s += seconds_queued() - queued_before
        self._skipped += self._engine.skipped - skipped_before
        return [1e3 * (end - start) for start, end in itertools.pairwise(ticks)]

    def finish(self) -> dict[str, Any]:
        return {
            "peak_mb": peak_mb() - self._libraries_mb,
            "libraries_mb": self._libraries_mb,
            "weights": int(self._engine.count_weights()),  # after the peak, as it may copy them
            "queued_share": self._queued_s / (THREADS * self._timed_s),
            "skipped": self._skipped,
            "imported_torch": "torch" in sys.modules,
        }


def peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def seconds_queued() -> float:
    """How long this process's threads have waited for a core. Only Linux tells; elsewhere 0."""
    nanoseconds = 0
    for thread in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # it has just ended
            nanoseconds += int(thread.read_text().split()[1])
    return nanoseconds / 1e9


def serve(engine: str, workload: str, model: str, device: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    timed = Timed(engine, workload, model, device)
    for line in sys.stdin:
        request, arguments = json.loads(line)
        print(json.dumps(getattr(timed, request)(**arguments)), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
