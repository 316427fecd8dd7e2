"""Native kernels: C functions that one custom operator runs, in ortgrad's own sessions only."""

from ortgrad.compiler.kernels.library import Kernel, launch, launch_for, load, source
from ortgrad.compiler.kernels.toolchain import Kernels, are_native, has_wide_vectors

__all__ = [
    "Kernel",
    "Kernels",
    "are_native",
    "has_wide_vectors",
    "launch",
    "launch_for",
    "load",
    "source",
]
