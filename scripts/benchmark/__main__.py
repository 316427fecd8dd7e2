"""Time a whole training step, in float32 on two threads, beside other engines.

Each engine has its own process, and the engines take turns. Only ratios within one run count.
The status is 1 if ortgrad fails, or if the engines' first losses or numbers of weights differ.
"""

import argparse
import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

from scripts.benchmark import measure, report
from scripts.benchmark.engines import ENGINES, THREADS
from scripts.benchmark.workloads import WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/bench",
        description=__doc__,
        epilog="Example: scripts/bench --workloads minilm lstm --engines ortgrad eager",
    )
    for option, names in (("--workloads", list(WORKLOADS)), ("--engines", list(report.TITLES))):
        choices = f"any of {', '.join(names)} (default: all)"
        parser.add_argument(
            option, nargs="+", choices=names, default=names, metavar="NAME", help=choices
        )
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--rounds", type=int, default=4, help="turns per engine (default: 4)")
    parser.add_argument("--seconds", type=float, default=1, help="length of a turn (default: 1)")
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
    options.engines = [engine for engine in options.engines if engine in able]
    if not options.engines:
        parser.error(f"on {kind}, --engines must name one of {', '.join(able)}")
    return options


def describe_machine() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    runtimes = metadata.packages_distributions()["onnxruntime"]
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
    engines = [engine for engine in dict.fromkeys(options.engines) if engine != "floor"]
    print("Exporting what is not in the cache ...", file=sys.stderr)
    models = measure.elsewhere(measure.export, options.workloads, engines)

    run = {}
    for workload in options.workloads:
        print(f"Timing {WORKLOADS[workload].title} ...", file=sys.stderr)
        results = measure.race(
            workload, engines, models[workload], options.rounds, options.seconds, options.device
        )
        for engine, result in results.items():
            outcome = result.get("error") or f"{result['median_ms']:.4g} ms"
            print(f"  {engine}: {outcome}", file=sys.stderr)
        run[workload] = results
    if "floor" in options.engines:
        for workload, floor in measure.elsewhere(measure.floors, options.workloads).items():
            run[workload]["floor"] = floor

    faults = [f"{name}: {fault}" for name in run for fault in measure.faults(run[name])]
    settings = {"device": options.device, "rounds": options.rounds, "seconds": options.seconds}
    record = {"machine": describe_machine(), **settings, "faults": faults, "results": run}
    tables = report.markdown(run)
    (options.out / "results.json").write_text(json.dumps(record, indent=2) + "\n")
    (options.out / "results.md").write_text(tables)
    report.draw(run, options.out / "chart.png")
    print(tables, end="")
    for fault in faults:
        print(f"Not a fair comparison. {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
