"""`ortgrad doctor`."""

import dataclasses
import platform

import typer

import ortgrad
from ortgrad.cli import options
from ortgrad.cli.output import plain, print_json, print_table


def doctor(device: str | None = options.DEVICE, as_json: bool = options.JSON) -> None:
    """Describe the runtime, its providers, the C compiler and what is wrong with them.

    If there is a GPU, a kernel is run on it. The status is 1 if the installation is faulty, or if
    --device cannot be used.

    \b
    Example:
      ortgrad doctor --device cuda
    """
    import onnx

    needs_cuda = device and device != "auto" and options.device_kind(device) == "cuda"
    found = ortgrad.diagnose(device or "auto")
    problems = list(found.problems)
    if needs_cuda and found.cuda_problem and found.cuda_problem not in problems:
        problems.append(found.cuda_problem)
    found = dataclasses.replace(found, problems=problems)
    versions = {"python": platform.python_version(), "onnx": onnx.__version__}
    try:
        versions["kernels"] = f"native, {ortgrad.find_toolchain()}"
    except ortgrad.OrtgradError as error:
        versions["kernels"] = f"portable. {error}"

    if as_json:
        print_json(versions | dataclasses.asdict(found))
    else:
        wheels = ", ".join(f"{name} {version}" for name, version in found.wheels.items())
        rows = {
            **versions,
            "runtime": wheels or found.version,
            "providers": ", ".join(found.providers),
            "cuda": found.cuda_problem or f"{found.cuda_devices} usable",
        }
        print_table("Installation", rows.items())
        for note in found.notes:
            print(f"Note: {note}")
        for problem in problems:
            print(f"Problem: {plain(problem.cause)}\n  {plain(problem.fix)}")
        if not problems:
            print("No problem found.")
    raise typer.Exit(1 if problems else 0)
