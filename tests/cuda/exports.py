"""The exported networks. `python -m tests.cuda.exports` prints what CUDA_TEST_MODELS must hold."""

import json
import os
import sys
from contextlib import redirect_stdout

import numpy as np
import pytest

from models.zoo import ARCHITECTURES
from scripts.benchmark.workloads import WORKLOADS

NETWORKS = {
    f"{name}-{exporter}": (architecture, exporter)
    for name, architecture in ARCHITECTURES.items()
    for exporter in architecture.exporters
}
if os.environ.get("FULL_SIZE"):
    whole = {name: w for name, w in WORKLOADS.items() if not w.lora_rank}  # every weight is trained
    NETWORKS |= {f"full-{name}": (w.architecture, "torchscript") for name, w in whole.items()}


COUNTED = {name: WORKLOADS[name] for name in ("resnet18", "minilm")}  # at full size, always


def path_of(name):
    if "CUDA_TEST_MODELS" not in os.environ:
        pytest.fail("This test needs the exported networks: run scripts/test-cuda.")
    return json.loads(os.environ["CUDA_TEST_MODELS"])[name]


def classified_batch(name, rows=4):
    """For a network with one label for each row."""
    return {**NETWORKS[name][0].inputs(rows, 64), "target": np.zeros(rows, np.int64)}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        paths = {name: str(a.export(exporter)) for name, (a, exporter) in NETWORKS.items()}
        paths |= {f"full-{n}": str(w.architecture.export()) for n, w in COUNTED.items()}
    print(json.dumps(paths))
