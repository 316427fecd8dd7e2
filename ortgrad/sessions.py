"""From a graph to a session of our own: compiled for this machine, with its kernels loaded."""

import os
from typing import Any

from ortgrad.compiler import kernels
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import Compiled
from ortgrad.runtime import Session, SessionOptions, channel_block
from ortgrad.runtime.device import CPU_PROVIDER


def compile_options(options: SessionOptions) -> CompileOptions:
    """All that this machine allows. Inputs that nothing reads are dropped."""
    device = options.device
    on_cpu = device.kind == "cpu" and device.providers.keys() <= {CPU_PROVIDER}
    return CompileOptions(
        device.kind,
        own_session=True,
        channel_block=channel_block() if on_cpu else 0,
        kernels=kernels.are_native(options.kernels, on_cpu=on_cpu),
        threads=options.threads or available_cores(),
        keep_inputs=(),
    )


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
