"""Usage: python -m scripts.gpu_check.exports PART [WORKLOAD...]

Fills the cache with the networks that a part needs.
"""

import multiprocessing
import os
import sys
from operator import methodcaller

from models.architecture import Architecture
from models.zoo import ARCHITECTURES
from scripts.benchmark.workloads import WORKLOADS
from tests.gpu import jobs


def needed(part: str, *workloads: str) -> list[Architecture]:
    return {
        "networks": list(ARCHITECTURES.values()),
        "kernels": list(ARCHITECTURES.values()),
        "jobs": [jobs.RESNET] if jobs.published_minilm() else [jobs.RESNET, jobs.RANDOM_MINILM],
        "speed": [WORKLOADS[name].architecture for name in workloads],
    }.get(part, [])


if __name__ == "__main__":
    with multiprocessing.Pool(max((os.cpu_count() or 1) // 5, 1)) as pool:
        pool.map(methodcaller("export"), needed(*sys.argv[1:]), chunksize=1)
