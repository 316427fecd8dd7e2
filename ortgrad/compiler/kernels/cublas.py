"""Kernels that call cuBLAS between their own launches."""

import ctypes
from dataclasses import dataclass, replace

from ortgrad.compiler.kernels.library import Kernel, address_of
from ortgrad.compiler.kernels.nvidia import DeviceCode


@dataclass(frozen=True)
class _DeviceCodeAndGemm(DeviceCode):
    def addresses(self) -> list[int]:
        return [*super().addresses(), address_of(_cublas(self.gpu.cuda_version), "cublasGemmEx")]


def with_cublas(kernel: Kernel) -> Kernel:
    """A kernel of `cuda_kernel`, whose last helper is then cublasGemmEx."""
    code = kernel.helpers
    assert isinstance(code, DeviceCode)
    return replace(kernel, helpers=_DeviceCodeAndGemm(code.source, code.kernels, code.gpu))


def _cublas(cuda_version: int) -> ctypes.CDLL:
    """The one that the provider links with, and so has loaded. Its handle fits no other."""
    return ctypes.CDLL(f"libcublas.so.{cuda_version}")
