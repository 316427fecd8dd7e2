"""Time a whole training step beside other engines, each in its own process on two threads.

On the CPU they take turns, in float32. On CUDA they run one after another, with TF32 or in mixed
precision. Only ratios within one run count.
The status is 1 if ortgrad fails, or if engines differ in their first three losses or their numbers
of weights.
"""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from scripts.benchmark import measure, report
from scripts.benchmark.engines import ENGINES, THREADS
from scripts.benchmark.workloads import CPU_SIZED, WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/bench",
        description=__doc__,
        epilog="Example: scripts/bench --workloads minilm lstm --engines ortgrad eager",
    )
    for option, names in (("--workloads", list(WORKLOADS)), ("--engines", list(report.TITLES))):
        choices = f"any of {', '.join(names)} (default: all that suit the device)"
        parser.add_argument(option, nargs="+", choices=names, metavar="NAME", help=choices)
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--rounds", type=int, default=4, help="turns per engine (default: 4)")
    parser.add_argument("--seconds", type=float, default=1, help="length of a turn (default: 1)")
    parser.add_argument("--timeout", type=float, help="seconds after which a silent engine fails")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("out/bench"),
        help="folder for results.json, results.md and chart.png (default: out/bench)",
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    kind = options.device.partition(":")[0]
    if kind not in ("cpu", "cuda"):
        parser.error("--device must be cpu, cuda or cuda:N")
    able = [e for e in report.TITLES if kind in (ENGINES[e].devices if e in ENGINES else ["cpu"])]
    options.engines = [e for e in dict.fromkeys(options.engines or able) if e in able]
    if not options.engines:
        parser.error(f"on {kind}, --engines must name one of {', '.join(able)}")
    options.workloads = options.workloads or list(CPU_SIZED if kind == "cpu" else WORKLOADS)
    return options


def describe_machine() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    runtimes = metadata.packages_distributions()["onnxruntime"][:1]  # the others are shadowed
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": os.cpu_count(),
        "threads": THREADS,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in (*runtimes, "torch", "transformers")},
    }


def main() -> int:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    settings = measure.Settings(options.device, options.rounds, options.seconds, options.timeout)
    engines = [engine for engine in options.engines if engine != "floor"]
    header = {"machine": describe_machine(), **asdict(settings)}
    run: dict[str, measure.Results] = {}

    def save() -> list[str]:
        """Write what is known so far, and return the faults."""
        faults = [f"{w}: {fault}" for w in run for fault in measure.faults(run[w], options.device)]
        record = {**header, "faults": faults, "results": run}
        (options.out / "results.json").write_text(json.dumps(record, indent=2) + "\n")
        (options.out / "results.md").write_text(report.markdown(run))
        return faults

    for workload in options.workloads:
        print(f"Timing {WORKLOADS[workload].title} ...", file=sys.stderr)
        for results in measure.race(workload, engines, settings):
            for engine, result in results.items():
                outcome = result.get("error") or f"{result['median_ms']:.4g} ms"
                print(f"  {engine}: {outcome}", file=sys.stderr)
            run.setdefault(workload, {}).update(results)
            save()
    if "floor" in options.engines:
        for workload, floor in measure.elsewhere(measure.floors, options.workloads).items():
            run[workload]["floor"] = floor

    faults = save()
    report.draw(run, options.out / "chart.png")
    print(report.markdown(run), end="")
    for fault in faults:
        print(f"Not a fair comparison. {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
