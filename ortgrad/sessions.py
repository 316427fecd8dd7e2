"""From a graph to a session of our own: compiled for this machine, with its kernels loaded."""

import os
from dataclasses import replace
from typing import Any

from gradient_builders.core import targets
from ortgrad.arguments import check_count
from ortgrad.compiler import kernels
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import Compiled
from ortgrad.runtime import Session, SessionOptions, channel_block, cudart
from ortgrad.runtime.diagnosis import CUDA_PROVIDER, VERSION


def compile_options(options: SessionOptions) -> CompileOptions:
    """All that this machine allows. Inputs that nothing reads are dropped."""
    if options.threads is not None:
        check_count("threads", options.threads)
    device, is_plain = options.device, options.device.is_plain
    is_native, gpu = kernels.are_native(options.kernels, device.kind if is_plain else None), None
    if is_native and device.kind == "cuda":
        tf32 = str(device.providers[CUDA_PROVIDER]["use_tf32"]) not in ("0", "False")
        gpu = targets.Gpu(cudart.compute_capability(device.index), cudart.wheel_version(), tf32)
    block = channel_block() if is_plain and device.kind == "cpu" else 0
    target = targets.named(device.kind)
    target = replace(target, runtime=VERSION, has_kernels=is_native, channel_block=block, gpu=gpu)
    return CompileOptions(target, options.threads or available_cores(), keep_inputs=())


def open_session(compiled: Compiled, options: SessionOptions, **changes: Any) -> Session:
    """`changes` are further keywords of `Session`."""
    shared: dict[str, Any] = {
        "threads": options.threads,
        "custom_ops": [*options.custom_ops, *kernels.load(compiled.graph.nodes)],
        "frozen_weights": options.frozen_weights,
    }
    return Session(compiled.to_ir(), options.device, **compiled.session_options | shared | changes)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
