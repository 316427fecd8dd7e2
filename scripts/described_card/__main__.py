"""Answers each line of JSON, a kernel's problem and an architecture, with a plan or an error."""

import ctypes
import json
import sys

from ortgrad.compiler.kernels.cudnn import plan
from ortgrad.compiler.kernels.cudnn_frontend import frontend, has_cudnn

# Multiprocessors, the threads and blocks that each holds, its shared KiB, and the L2 cache's MiB.
CARDS = {
    75: ("Tesla T4", 40, 1024, 16, 64, 4),
    80: ("NVIDIA A100", 108, 2048, 32, 163, 40),
    89: ("NVIDIA GeForce RTX 4090", 128, 1536, 24, 99, 72),
    90: ("NVIDIA H100", 132, 2048, 32, 227, 50),
    120: ("NVIDIA GeForce RTX 5090", 170, 1536, 24, 99, 96),
}


def description(architecture: int) -> dict[str, object]:
    name, multiprocessors, threads, blocks, shared, cache = CARDS[architecture]
    return {
        "deviceName": name,
        "deviceVer": 10 * architecture,
        "driverVer": 13000,
        "multiProcessorCount": multiprocessors,
        "maxThreadsPerSM": threads,
        "maxCtasPerSM": blocks,
        "maxSharedMemoryPerBlockOptin": shared << 10,
        "l2CacheSize": cache << 20,
        "maxSharedMemoryPerBlock": 48 << 10,
        "reservedSharedMemoryPerBlock": 1024 * (architecture >= 80),
        "maxRegistersPerSM": 1 << 16,
        "regsPerBlock": 1 << 16,
        "warpSize": 32,
        "maxThreadsPerBlock": 1024,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "totalGlobalMem": 16 << 30,
        "smClockRateKHz": 1_800_000,
        "memClockRateKHz": 2_000_000,
        "supportCoopLaunch": 1,
        **dict.fromkeys(["smCountOrigin", "pciDeviceId", "isTccDriver", "cudaDeviceId"], 0),
    }


assert has_cudnn(13)
for line in sys.stdin:
    host, problem, architecture = json.loads(line)
    ctypes.c_int.in_dll(ctypes.CDLL("libcudart.so.13"), "architecture").value = architecture
    card = frontend().create_device_properties(json.dumps(description(architecture)))
    try:
        answer: object = plan(host, problem, architecture, device_property=card)
    except Exception as error:
        answer = f"{type(error).__name__}: {error}"
    print(json.dumps(answer), flush=True)
