"""Estimate a bf16 step on an H100, ours and eager PyTorch's. Nothing is run, and nothing is timed.

Each operation takes as long as the slowest of its bytes, FLOPs and instructions, and the card
waits whenever the host has not dispatched the next. Neither side replays a CUDA graph. The rates
are assumptions, the same for both sides: see scripts/estimate/work.py. It needs Linux.

`step` waits for its batch's upload, and so does the benchmark on both sides. `fit` overlaps it with
the step before, and PyTorch is then given a loader that does the same.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Mapping

from scripts.benchmark.workloads import GPU_SIZED, Workload
from scripts.estimate import instructions, ours, pytorch
from scripts.estimate.steps import ROWS, compiled_step
from scripts.estimate.work import Work, seconds_by_kind


def queues(workload: Workload) -> dict[str, list[Work]]:
    step = compiled_step(workload)
    counts = instructions.per_element(ours.loop_sources(step), step.gpu)
    return {"ortgrad": list(ours.queue(step, counts)), "PyTorch": pytorch.queue(workload)}


def table(title: str, sides: Mapping[str, list[Work]]) -> Iterator[str]:
    times = [seconds_by_kind(queue) for queue in sides.values()]
    totals = [sum(by_kind.values()) for by_kind in times]

    def row(name: str, figures: list[str]) -> str:
        return f"  {name:<22}" + "".join(f"{figure:>10}" for figure in figures)

    yield title
    yield row("ms", [*sides])
    for kind, _ in sum(map(Counter, times), Counter()).most_common():
        yield row(kind, [f"{1e3 * by_kind.get(kind, 0):.1f}" for by_kind in times])
    uploads = (by_kind["upload"] for by_kind in times)
    overlapped = [
        max(total - upload, upload) for total, upload in zip(totals, uploads, strict=True)
    ]
    for name, (own, other) in (("total, as in step", totals), ("total, as in fit", overlapped)):
        figures = row(name, [f"{1e3 * own:.1f}", f"{1e3 * other:.1f}"])
        yield f"{figures}    an estimated {other / own:.2f} times PyTorch's speed"
    yield row("launches", [f"{sum(x.launches for x in queue):,}" for queue in sides.values()])


def costliest(queue: list[Work], count: int) -> Iterator[str]:
    """Equal operations are taken together."""
    repeats = Counter(queue)
    for work in sorted(repeats, key=lambda work: -work.seconds * repeats[work])[:count]:
        limit, milliseconds = max(work.limits, key=work.limits.get), 1e3 * work.seconds
        figures = f"{milliseconds * repeats[work]:7.2f} ms {repeats[work]:4}× {limit:<12}"
        yield f"  {figures} {work.label or work.kind}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.estimate", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(GPU_SIZED)}")
    parser.add_argument(
        "--nodes", type=int, default=0, metavar="N", help="list each side's N costliest operations"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in GPU_SIZED]:
        parser.error(f"unknown row {unknown[0]}: choose from {', '.join(GPU_SIZED)}")
    for name in options.rows or ROWS:
        sides = queues(GPU_SIZED[name])
        print(*table(GPU_SIZED[name].title, sides), "", sep="\n", flush=True)
        for side, queue in sides.items() if options.nodes else ():
            print(f"The costliest of {side}:", *costliest(queue, options.nodes), "", sep="\n")


if __name__ == "__main__":
    main()
