"""Native kernels: C functions that one custom operator runs, in ortgrad's own sessions only."""

from ortgrad.compiler.kernels.library import (
    CFunction,
    Kernel,
    is_launch_of,
    launch,
    launch_for,
    load,
)
from ortgrad.compiler.kernels.nvidia import Cudnn, cuda_kernel, cuda_source
from ortgrad.compiler.kernels.toolchain import Kernels, are_native, has_wide_vectors, source

__all__ = [
    "CFunction",
    "Cudnn",
    "Kernel",
    "Kernels",
    "are_native",
    "cuda_kernel",
    "cuda_source",
    "has_wide_vectors",
    "is_launch_of",
    "launch",
    "launch_for",
    "load",
    "source",
]
