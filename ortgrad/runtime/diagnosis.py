"""What runtime is installed, and why CUDA cannot be had when it cannot."""

import ctypes
import functools
import importlib.metadata
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import cudart, fork, telemetry
from ortgrad.runtime.failures import FAILURES, reason

CUDA_PROVIDER = "CUDAExecutionProvider"
_WHEEL = re.compile(r"onnxruntime(-(gpu|training|training-cpu|directml|openvino|qnn|rocm))?")
_START_FAILURES: tuple[type[Exception], ...] = (OrtgradError, *FAILURES)
RELEASE: str = ort.__version__
VERSION = tuple(map(int, RELEASE.split(".")[:2]))
_OLDEST_FOR_CUDA = (1, 26)  # also the newest wheel for CUDA 12
_FOR_CUDA_12 = "pip install 'onnxruntime-gpu[cuda,cudnn]==1.26.*'"


@dataclass(frozen=True)
class Problem:
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


@dataclass(frozen=True)
class Diagnosis:
    """The installed runtime. Each of its `problems` has a `cause` and a `fix`."""

    version: str
    wheels: dict[str, str]  # installed distributions that provide `onnxruntime`, with versions
    providers: list[str]  # built into the wheel, whether or not they can start
    cuda_devices: int  # usable ones
    cuda_problem: Problem | None  # why there is none; harmless to those who want the CPU
    problems: list[Problem]  # faults of the installation, whatever the device
    notes: list[str]


def of_installation() -> Diagnosis:
    """What can be told without making a context on any GPU."""
    wheels, problem = installed_wheels(), cuda_problem()
    faults = [_clash(wheels) if len(wheels) > 1 else None, _outdated_wheel()]
    sending = "ONNX Runtime may send telemetry, because ORT_DISABLE_TELEMETRY is 0."
    return Diagnosis(
        version=ort.__version__,
        wheels=wheels,
        providers=ort.get_available_providers(),
        cuda_devices=0 if problem else cudart.device_count(),
        cuda_problem=problem,
        problems=[fault for fault in faults if fault],
        notes=[sending] if telemetry.is_on() else [],
    )


def installed_wheels() -> dict[str, str]:
    """Those in the folder of the imported package. Any others are shadowed, and do no harm."""
    folder = str(Path(ort.__file__).parents[1])
    found = ((d.name or "", d) for d in importlib.metadata.distributions(path=[folder]))
    named = ((name.lower().replace("_", "-"), d) for name, d in found)
    return {name: d.version for name, d in named if _WHEEL.fullmatch(name)}


def has_cuda_provider() -> bool:
    """Whether the wheel was built with it. It is listed even where it cannot start."""
    return CUDA_PROVIDER in ort.get_available_providers()


@functools.cache
def cuda_problem() -> Problem | None:
    """The first thing that stands between this process and a CUDA session."""
    if not has_cuda_provider():
        wheels = installed_wheels()
        if len(wheels) > 1:
            return _clash(wheels)
        name = next(iter(wheels), "onnxruntime")
        return Problem(
            f"The installed wheel, {name}, has no CUDA provider.",
            f"Run: pip uninstall -y {name} && pip install 'onnxruntime-gpu[cuda,cudnn]'",
        )
    if outdated := _outdated_wheel():
        return outdated
    if cudart.is_lost:
        return Problem(cudart.FORKED, cudart.USE_SPAWN)
    try:
        count = cudart.device_count()
    except OSError:
        return Problem(
            f"The NVIDIA driver ({cudart.DRIVER}) was not found.",
            "Install it, or start the container with --gpus all.",
        )
    if count == 0:
        return Problem(
            "The NVIDIA driver reports no GPU.", "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    return _provider_problem()


fork.in_child(cuda_problem.cache_clear)


def _outdated_wheel() -> Problem | None:
    version = tuple(map(int, ort.__version__.split(".")[:2]))
    if version >= _OLDEST_FOR_CUDA or not has_cuda_provider():
        return None
    return Problem(
        f"ONNX Runtime {ort.__version__} is too old to train on CUDA, which needs 1.26 or newer.",
        f"Run: {_FOR_CUDA_12} for CUDA 12, or pip install -U 'onnxruntime-gpu[cuda,cudnn]' "
        "for CUDA 13.",
    )


def _provider_problem() -> Problem | None:
    cudart.preload()
    needed = cudart.wheel_version()
    otherwise = f" With CUDA 12, run: {_FOR_CUDA_12}" if needed > 12 else ""
    if missing := _missing_libraries():
        return Problem(
            f"The CUDA provider needs {', '.join(missing)}, which could not be found.",
            f"Run: pip install 'onnxruntime-gpu[cuda,cudnn]', or set LD_LIBRARY_PATH.{otherwise}",
        )
    try:
        if (driver := cudart.driver_version()) < needed:
            return Problem(
                f"This wheel needs CUDA {needed}, and the NVIDIA driver runs CUDA {driver}.",
                f"Update the driver.{otherwise}",
            )
        # Unlike a session, this raises instead of settling for the CPU. Being empty, it makes no
        # context on a GPU that may not be ours.
        ort.OrtValue.ortvalue_from_shape_and_type([0], np.uint8, "cuda", 0)
    except _START_FAILURES as error:
        return Problem(
            f"The CUDA provider did not start ({reason(error)}).",
            "Check that the driver, CUDA and cuDNN have the versions that this wheel needs.",
        )
    return None


def _missing_libraries() -> list[str]:
    """The runtime only logs these. Loading its provider ourselves to find out would crash."""
    provider = Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
    if not shutil.which("ldd"):
        return []
    listing = subprocess.run(["ldd", provider], capture_output=True, text=True).stdout
    missing = []
    for library in re.findall(r"(\S+) => not found", listing):
        try:
            ctypes.CDLL(library)  # succeeds if it was preloaded from elsewhere
        except OSError:
            missing.append(library)
    return missing


def _clash(wheels: dict[str, str]) -> Problem:
    keep = "onnxruntime-gpu" if "onnxruntime-gpu" in wheels else max(wheels)
    return Problem(
        f"{' and '.join(sorted(wheels))} are installed together and overwrite each other's files.",
        f"Run: pip uninstall -y {' '.join(sorted(wheels))} && pip install {keep}",
    )
