"""The benchmark's results as Markdown tables and as a chart."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from scripts.benchmark.engines import ENGINES, OURS, PYTORCH
from scripts.benchmark.measure import Results
from scripts.benchmark.workloads import WORKLOADS

TITLES = {
    "ortgrad": "ortgrad",
    "portable": "ortgrad, portable",
    "ortgrad-fp16": "ortgrad, fp16",
    "ortgrad-bf16": "ortgrad, bf16",
    "replay": "ortgrad, portable, replayed",
    "replay-fp16": "ortgrad, portable, fp16, replayed",
    "replay-bf16": "ortgrad, portable, bf16, replayed",
    "native": "ortgrad, native, replayed",
    "native-bf16": "ortgrad, native, bf16, replayed",
    "eager": "eager PyTorch",
    "channels-last": "eager, channels last",
    "eager-bf16": "eager PyTorch, bf16",
    "compile": "torch.compile",
    "compile-bf16": "torch.compile, bf16",
    "onnxruntime-training": "onnxruntime-training",
    "floor": "floor",
}
_COLOURS = {
    "ortgrad": "#0072b2",
    "portable": "#8fbfe0",
    "replay": "#56b4e9",
    "ortgrad-fp16": "#009e73",
    "replay-fp16": "#7fcfb9",
    "native": "#00426b",
    "native-bf16": "#005c43",
    "eager": "#cc79a7",
    "channels-last": "#8e4a72",
    "eager-bf16": "#d55e00",
    "compile": "#e69f00",
    "onnxruntime-training": "#999999",
}
_RIVALS = [name for name in PYTORCH if ENGINES[name].precision == "fp32"]
_DISTURBED = 0.1  # on a busy machine, threads that wait for each other slow down many times over
_FIGURES = {
    "median_ms": "Median step, ms",
    "peak_mb": "Peak memory above the libraries, MB",
    "gpu_mb": "Memory on the GPU, MB",
    "first_step_s": "Time to the first step, s",
}


def speedups(run: dict[str, Results], engine: str, over: list[str] = _RIVALS) -> dict[str, float]:
    """How many times as fast the engine is as the fastest of `over`, wherever both ran."""
    ratios = {}
    for workload, results in run.items():
        times = {
            name: result["median_ms"] for name, result in results.items() if "median_ms" in result
        }
        if engine in times and (rivals := [times[name] for name in over if name in times]):
            ratios[workload] = min(rivals) / times[engine]
    return ratios


def _means(run: dict[str, Results]) -> Iterator[str]:
    """The smallest workload measures overhead alone, and would flatter the mean."""
    others = {workload: results for workload, results in run.items() if workload != "mlp-small"}
    for engine, over, rival in (
        ("ortgrad", _RIVALS, "PyTorch's best"),
        ("portable", ["eager", "channels-last"], "eager PyTorch in its better layout"),
    ):
        if ratios := speedups(others, engine, over):
            yield (
                f"{TITLES[engine]} over {rival}, in the geometric mean of {len(ratios)} rows "
                f"without the small MLP: {statistics.geometric_mean(ratios.values()):.2f}×"
            )


def best_against_best(results: Results) -> str:
    """Our fastest engine's speed over PyTorch's fastest, in any precision."""
    ours, theirs = (
        [results[engine]["median_ms"] for engine in side if "median_ms" in results.get(engine, {})]
        for side in (OURS, PYTORCH)
    )
    return f"{min(theirs) / min(ours):.2f}×" if ours and theirs else ""


def markdown(run: dict[str, Results]) -> str:
    ratios = speedups(run, "ortgrad")
    timed = [engine for engine in TITLES if any(engine in results for results in run.values())]
    sections = []
    for figure, heading in _FIGURES.items():
        if not any(figure in result for results in run.values() for result in results.values()):
            continue
        engines = [e for e in timed if e != "floor" or figure == "median_ms"]
        columns = {TITLES[e]: [_cell(run[w].get(e, {}), figure) for w in run] for e in engines}
        if ratios and figure == "median_ms":
            columns["speed over PyTorch's best"] = [
                f"{ratios[w]:.2f}×" if w in ratios else "" for w in run
            ]
        if figure == "first_step_s" and any(
            cold := [_cell(run[w].get("ortgrad", {}), "cold_first_step_s") for w in run]
        ):
            columns = {"ortgrad, empty kernel cache": cold, **columns}
        if "eager-bf16" in timed and figure == "median_ms":
            columns["best over best, in any precision"] = list(map(best_against_best, run.values()))
        sections.append(_table({heading: [WORKLOADS[w].title for w in run], **columns}))
    sections[1:1] = _means(run)
    disturbed = [
        f"{engine} on {workload} ({result['queued_share']:.0%})"
        for workload, results in run.items()
        for engine, result in results.items()
        if result.get("queued_share", 0) > _DISTURBED
    ]
    if disturbed:
        sections.append(f"Do not trust these, which waited for a core: {', '.join(disturbed)}.")
    return "\n\n".join(sections) + "\n"


def _cell(result: dict, figure: str) -> str:
    if "error" in result:
        return "fails"
    if figure not in result:
        return ""
    return f"{result[figure]:.0f}" if result[figure] >= 100 else f"{result[figure]:.3g}"


def _table(columns: dict[str, list[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(columns) - 1)
    rows = [list(columns), rule, *zip(*columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(run: dict[str, Results], path: Path) -> None:
    """A bar for each engine's speed over PyTorch's best. Without such a ratio there is no chart."""
    from matplotlib.figure import Figure

    bars = {engine: ratios for engine in _COLOURS if (ratios := speedups(run, engine))}
    if not bars:
        path.unlink(missing_ok=True)
        return
    figure = Figure(figsize=(8, 1.3 + 0.22 * len(run) * (len(bars) + 0.5)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(bars)
    for index, (engine, ratios) in enumerate(bars.items()):
        rows = [list(run).index(workload) + (index + 0.5) * height - 0.4 for workload in ratios]
        drawn = axes.barh(
            rows, list(ratios.values()), height, color=_COLOURS[engine], label=TITLES[engine]
        )
        over_the_line = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
        axes.bar_label(drawn, fmt="%.2f×", padding=3, fontsize=8, bbox=over_the_line)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_yticks(range(len(run)), [WORKLOADS[workload].title for workload in run])
    axes.set_xlabel("Speed of a training step (PyTorch's best in float32 is 1; longer is faster)")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=min(len(bars), 5), frameon=False)
    figure.savefig(path, dpi=130)
