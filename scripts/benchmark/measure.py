"""Running the engines in turn on a workload, and checking that they did the same work."""

import math
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from scripts.benchmark.engines import ENGINES
from scripts.benchmark.worker import EngineFailed, Worker
from scripts.benchmark.workloads import WORKLOADS

Results = dict[str, dict[str, Any]]  # by engine


def elsewhere(function: Callable[..., Any], *arguments: object) -> Any:
    """Call it in another process. This one must stay small: children inherit its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def export(workloads: Sequence[str], engines: Sequence[str]) -> dict[str, dict[str, Path]]:
    """The ONNX file for each workload and each engine that reads one."""
    return {
        workload: {
            engine: WORKLOADS[workload].architecture.export(opset=ENGINES[engine].opset).resolve()
            for engine in engines
            if ENGINES[engine].reads_onnx
        }
        for workload in workloads
    }


def floors(workloads: Sequence[str]) -> Results:
    """The floor of each workload."""
    from scripts.benchmark.floor import best_rate, count_flops

    rate = best_rate()
    flops = {name: count_flops(WORKLOADS[name]) for name in workloads}
    rate = max(rate, best_rate())
    return {
        name: {"median_ms": 1e3 * count / rate, "gflop": count / 1e9, "gflop_per_s": rate / 1e9}
        for name, count in flops.items()
    }


def race(
    workload: str,
    engines: Sequence[str],
    models: dict[str, Path],
    rounds: int,
    seconds: float,
    device: str,
) -> Results:
    """Time the engines in alternating rounds, so that a slow spell of the machine hits them all."""
    results: Results = {engine: {} for engine in engines}
    steps: dict[str, list[list[float]]] = {engine: [] for engine in engines}
    workers: dict[str, Worker] = {}

    def ask(engine: str, request: str, **arguments: object) -> Any:
        try:
            return workers[engine].ask(request, **arguments)
        except EngineFailed as error:
            results[engine] = {"error": str(error)}
            del workers[engine]
            return {}

    with ExitStack() as stack:
        for engine in engines:
            workers[engine] = stack.enter_context(
                Worker(engine, workload, models.get(engine), device)
            )
            results[engine].update(ask(engine, "start"))
        for number in range(rounds):
            for engine in list(workers)[:: -1 if number % 2 else 1]:
                steps[engine].append(ask(engine, "round", seconds=seconds))
        for engine in list(workers):
            times = [time for one_round in steps[engine] for time in one_round]
            results[engine].update(
                median_ms=statistics.median(times),
                round_medians_ms=list(map(statistics.median, steps[engine])),
                steps=len(times),
                **ask(engine, "finish"),
            )
    return results


def faults(results: Results) -> Iterator[str]:
    """Whatever makes the comparison unfair. A peer that cannot train the model is no fault."""
    ours = results.get("ortgrad", {})
    if "error" in ours:
        yield f"ortgrad failed: {ours['error']}"
    if ours.get("imported_torch"):
        yield "the ortgrad process imported PyTorch, which spoils its peak memory"
    trained = {engine: result for engine, result in results.items() if "losses" in result}
    first_losses = {engine: result["losses"][0] for engine, result in trained.items()}
    losses = first_losses.values()
    if not all(math.isclose(a, b, rel_tol=1e-4) for a in losses for b in losses):
        yield f"the first losses differ: {first_losses}"
    weights = {engine: result["weights"] for engine, result in trained.items()}
    if len(set(weights.values())) > 1:
        yield f"the numbers of trained weights differ: {weights}"
