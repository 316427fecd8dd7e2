"""The machine that is checked."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from scripts.benchmark.worker import ROOT

TOOLS = "torch transformers onnxscript huggingface_hub tokenizers pillow matplotlib pytest-xdist"
_WITHOUT = {
    "beautifulsoup4": "ortgrad reads no CSV file. No part needs one.",
    "nvidia-cudnn-frontend": (
        "Attention and convolutions run without cuDNN's graphs. Their trials and tests fail, and "
        "`full-size` and `speed` show only the slower kernels that replace them."
    ),
}


def is_rehearsal() -> bool:
    return "CUDA_STAND_INS" in os.environ


def environment() -> dict[str, str]:
    """The variables that the check's processes need."""
    # The runtime finds NVIDIA's pip packages only beside itself, so not from PYTHONPATH.
    nvidia = [str(lib) for folder in sys.path for lib in sorted(Path(folder).glob("nvidia/*/lib"))]
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *nvidia])
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "HF_HUB_OFFLINE": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",  # there is a process for each core
        "OPENBLAS_NUM_THREADS": "1",
    }


def describe(device: str) -> str:
    """The head of the report. If the device cannot be had, the error says why."""
    import onnxruntime

    from ortgrad.runtime import choose_device

    if choose_device(device).kind == "cpu":
        place = "the CPU (a dry run, which says nothing of any GPU)"
    elif is_rehearsal():
        place = "stand-ins for CUDA (a rehearsal: no value is right, and no time means anything)"
    else:
        place = f"{device}, of these cards and drivers: {_cards()}"
    versions = {"Python": platform.python_version(), "onnxruntime": onnxruntime.__version__}
    shown = "onnx torch transformers nvidia-cudnn-cu13 nvidia-cudnn-frontend".split()
    versions |= {name: version for name in shown if (version := _version(name))}
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    head = f"# ortgrad on {place}\n\n{software}; {os.cpu_count()} cores."
    if missing := missing_packages():
        head += f"\n\n**Not installed: {', '.join(missing)}.** "
        head += "Install them, or unpack their wheels in a folder on PYTHONPATH.\n"
        for name in missing:
            head += f"\n- {name}: {_WITHOUT.get(name, 'What needs it fails.')}"
    return head


def missing_packages() -> list[str]:
    """Of ortgrad's dependencies and the check's own. The runtime goes by several names."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["cuda"]
    names = [re.split(r"[^\w.-]", line)[0] for line in lines] + TOOLS.split()
    return [name for name in names if name != "onnxruntime" and not _version(name)]


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _cards() -> str:
    if not shutil.which("nvidia-smi"):
        return "unknown"
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    cards = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    return "; ".join(dict.fromkeys(cards))
