"""Device code, which NVRTC compiles and NVIDIA's driver loads."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

from gradient_builders.core.targets import Gpu
from gradient_builders.errors import OrtgradError
from ortgrad.compiler.kernels.cache import CHECKSUM_BYTES, cached
from ortgrad.compiler.kernels.declarations import helper_names
from ortgrad.compiler.kernels.library import Kernel, address_of
from ortgrad.compiler.kernels.toolchain import CUDA_SOURCES, find_toolchain, headers, source

# Nothing is contracted, so a value that two kernels compute is the same in both.
_FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")
_REMEDY = "Run: pip install 'onnxruntime-gpu[cuda,cudnn]', or use kernels=\"portable\"."


@dataclass(frozen=True)
class DeviceCode:
    """The driver's cuLaunchKernel, and then these kernels of a source."""

    source: str
    kernels: tuple[str, ...]
    gpu: Gpu
    uses_cuda: ClassVar[bool] = True

    def addresses(self) -> list[int]:
        """A library, unlike a module, is loaded for every device's context."""
        driver, library, found = load_library("libcuda.so.1"), c_void_p(), c_void_p()
        _call(
            driver,
            "cuLibraryLoadData",
            byref(library),
            cubin(self.source, self.gpu),
            *[None, None, 0] * 2,
        )
        addresses = [address_of(driver, "cuLaunchKernel")]
        for name in self.kernels:
            _call(driver, "cuLibraryGetKernel", byref(found), library, name.encode())
            addresses.append(found.value or 0)
        return addresses


def cuda_source(name: str) -> str:
    """One of the files in cuda/."""
    return source(name, CUDA_SOURCES)


def cuda_kernel(host: str, function: str, device: str, gpu: Gpu) -> Kernel:
    """A function of the file `host`, whose helpers are kernels of the source `device`."""
    kernels = tuple(name.lower() for name in helper_names(cuda_source(host)))
    return Kernel(cuda_source(host), function, DeviceCode(device, kernels, gpu))


def library_versions(cuda_version: int) -> str:
    """Those of NVIDIA's libraries that native kernels need. If one is missing, an error."""
    nvrtc, version = _nvrtc(cuda_version)
    cudnn, driver = load_library("libcudnn.so.9"), load_library("libcuda.so.1")
    cublas = load_library(f"libcublas.so.{cuda_version}")
    cudnn.cudnnGetVersion.restype = c_size_t
    # Their own version numbers leave out the patch level, which a file's name or size tells.
    files = [
        _file_of(driver, "cuLaunchKernel"),
        _file_of(nvrtc, "nvrtcVersion"),
        _file_of(cublas, "cublasCreate_v2"),
    ]
    stamps = [f"{file.name} of {file.stat().st_size} bytes" for file in files]
    return ", ".join([f"NVRTC {version}", f"cuDNN {cudnn.cudnnGetVersion()}", *stamps])


def card_name(index: int) -> str:
    """As in "NVIDIA H100 80GB HBM3". Asking makes no context."""
    driver, device, name = load_library("libcuda.so.1"), c_int(), ctypes.create_string_buffer(256)
    _call(driver, "cuDeviceGet", byref(device), index)
    _call(driver, "cuDeviceGetName", name, len(name), device)
    return name.value.decode(errors="replace")


@cache  # the driver may go on reading it
def cubin(code: str, gpu: Gpu) -> bytes:
    """From the cache on disk, if it is there."""
    nvrtc, version = _nvrtc(gpu.cuda_version)
    flags = [*_FLAGS, f"--gpu-architecture=sm_{gpu.architecture}"]
    identity = "\n".join([version, *flags, *headers().values(), code])

    def compile_to(path: Path) -> None:
        path.write_bytes(_compiled(nvrtc, code, flags))

    path = cached(find_toolchain().folder, identity, ".cubin", compile_to)
    return path.read_bytes()[:-CHECKSUM_BYTES]


def _compiled(nvrtc: ctypes.CDLL, code: str, flags: Sequence[str]) -> bytes:
    def strings(texts: Sequence[str]) -> ctypes.Array[c_char_p]:
        return (c_char_p * len(texts))(*(text.encode() for text in texts))

    def result(name: str) -> bytes:
        _call(nvrtc, f"nvrtcGet{name}Size", program, byref(size := c_size_t()))
        _call(nvrtc, f"nvrtcGet{name}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    program, included = (
        c_void_p(),
        (len(headers()), strings([*headers().values()]), strings([*headers()])),
    )
    _call(nvrtc, "nvrtcCreateProgram", byref(program), code.encode(), b"kernel.cu", *included)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), strings(flags)):
            log = result("ProgramLog").decode(errors="replace").strip("\0\n")
            raise OrtgradError(f'NVRTC failed: {log[:1500]}\nUse kernels="portable".')
        return result("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


@cache
def _nvrtc(cuda_version: int) -> tuple[ctypes.CDLL, str]:
    """The library and its version.

    It opens its builtins by name, and pip's 13.0.88 has no RPATH that leads to its own folder.
    """
    nvrtc, major, minor = load_library(f"libnvrtc.so.{cuda_version}"), c_int(), c_int()
    _call(nvrtc, "nvrtcVersion", byref(major), byref(minor))
    version = f"{major.value}.{minor.value}"
    builtins = _file_of(nvrtc, "nvrtcVersion").with_name(f"libnvrtc-builtins.so.{version}")
    if builtins.exists():
        load_library(str(builtins))
    return nvrtc, version


class _DlInfo(ctypes.Structure):
    _fields_ = (
        ("dli_fname", c_char_p),
        ("dli_fbase", c_void_p),
        ("dli_sname", c_char_p),
        ("dli_saddr", c_void_p),
    )


def _file_of(library: ctypes.CDLL, function: str) -> Path:
    """Where the loader found the library that has this function."""
    info = _DlInfo()
    ctypes.CDLL(None).dladdr(c_void_p(address_of(library, function)), byref(info))
    return Path(os.fsdecode(info.dli_fname)).resolve()


def _call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := library[function](*arguments):
        raise OrtgradError(f'{function} failed with the code {status}. Use kernels="portable".')


@cache
def load_library(name: str) -> ctypes.CDLL:
    """By now the runtime has loaded those of NVIDIA's pip packages, so their names suffice."""
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise OrtgradError(
            f"Native kernels on CUDA need {name}, and so Linux. {_REMEDY}"
        ) from error
