"""The instructions of generated loops, counted in the environment that has NVRTC."""

import json
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from gradient_builders.core.targets import Gpu
from scripts import sass

_ROOT = Path(__file__).resolve().parents[2]


def per_element(sources: Collection[str], gpu: Gpu) -> dict[str, float]:
    request = json.dumps([[*sources], gpu.architecture, gpu.cuda_version, gpu.tf32])
    command = ["scripts/test-cuda", "--run", "python", "-m", __name__]
    answer = subprocess.check_output(command, input=request, text=True, cwd=_ROOT)
    return dict(zip(sources, json.loads(answer), strict=True))


if __name__ == "__main__":
    sources, *card = json.load(sys.stdin)
    print(json.dumps([sass.instructions_per_element(source, Gpu(*card)) for source in sources]))
