"""Kernels that call cuBLAS, alone or between their own launches."""

import ctypes
from dataclasses import dataclass, replace
from typing import ClassVar

from gradient_builders.core.targets import Gpu
from ortgrad.compiler.kernels.library import Kernel, address_of
from ortgrad.compiler.kernels.nvidia import DeviceCode, cuda_source, load_library


@dataclass(frozen=True)
class _Gemm:
    gpu: Gpu
    uses_cuda: ClassVar[bool] = True

    def addresses(self) -> list[int]:
        return [address_of(_cublas(self.gpu.cuda_version), "cublasGemmEx")]


@dataclass(frozen=True)
class _DeviceCodeAndGemm(DeviceCode):
    def addresses(self) -> list[int]:
        return [*super().addresses(), *_Gemm(self.gpu).addresses()]


def cublas_kernel(host: str, function: str, gpu: Gpu) -> Kernel:
    """A function of the file `host`, whose only helper is cublasGemmEx."""
    return Kernel(cuda_source(host), function, _Gemm(gpu))


def with_cublas(kernel: Kernel) -> Kernel:
    """A kernel of `cuda_kernel`, whose last helper is then cublasGemmEx."""
    code = kernel.helpers
    assert isinstance(code, DeviceCode)
    return replace(kernel, helpers=_DeviceCodeAndGemm(code.source, code.kernels, code.gpu))


def _cublas(cuda_version: int) -> ctypes.CDLL:
    """The one that the provider links with, and so has loaded. Its handle fits no other."""
    return load_library(f"libcublas.so.{cuda_version}")
