"""CUDA's kernels on the CPU provider: the same plans and sources, on emulated threads."""

import ctypes
import hashlib
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

from gradient_builders.core.targets import CUDA, Gpu
from ortgrad import sessions
from ortgrad.compiler import kernels
from ortgrad.compiler.kernels import cublas, cudnn, library, nvidia, toolchain
from ortgrad.files import replacing
from ortgrad.trainer import backend
from tests.compiler import native
from tests.compiler.emulation import cudnn_graphs

HERE = Path(__file__).parent
STAND_INS = HERE.parents[2] / "scripts" / "cuda-stand-ins"


@contextmanager
def emulated_cuda():
    """Within it, a `Trainer` and `native.loaded` take native kernels to mean CUDA's."""

    def options_for_cuda(options):
        found = sessions.compile_options(options)
        gpu = Gpu(architecture=90, cuda_version=0, tf32=False)
        target = replace(CUDA, runtime=found.target.runtime, has_kernels=True, gpu=gpu)
        return replace(found, target=target) if found.target.has_kernels else found

    with (
        mock.patch.object(library, "CUDA_OPERATOR", "Kernel"),
        mock.patch.object(nvidia.DeviceCode, "addresses", _device_code),
        mock.patch.object(kernels, "has_cudnn", lambda _: True),
        mock.patch.multiple(cudnn, plan=cudnn_graphs.plan, _address=cudnn_graphs.address),
        mock.patch.object(
            cublas, "_cublas", lambda _: _built("c", (HERE / "cublas.c").read_text())
        ),
        mock.patch.object(backend, "compile_options", options_for_cuda),
        mock.patch.object(native, "compile_options", options_for_cuda),
    ):
        yield


def _device_code(code):
    driver = _built("c++", (HERE / "driver.cc").read_text(), ctypes.RTLD_GLOBAL)
    entries = "".join(f"\nENTRY({name})" for name in code.kernels)
    built = _built("c++", f'#include "device.h"\n{code.source}{entries}')
    kernels = (library.address_of(built, f"call_{name}") for name in code.kernels)
    return [library.address_of(driver, "cuLaunchKernel"), *kernels]


@cache
def _built(language, source, mode=ctypes.RTLD_LOCAL):
    headers = (HERE / "device.h", STAND_INS / "handle.h")
    texts = [source, *toolchain.headers().values(), *(path.read_text() for path in headers)]
    digest = hashlib.sha256("".join(texts).encode()).hexdigest()[:40]
    path = toolchain.find_toolchain().folder / f"emulated-{digest}.so"
    if not path.exists():
        folders = (HERE, STAND_INS, toolchain.SOURCES, toolchain.CUDA_SOURCES)
        # Each library keeps its own shared memory, and its own structures of one name.
        flags = "-O1 -shared -fPIC -ffp-contract=off -Wl,-Bsymbolic".split()
        with replacing(path) as temporary:
            command = ["cc", *flags, *(f"-I{f}" for f in folders), "-o", temporary, "-x", language]
            subprocess.run([*command, "-", "-lm"], input=source, text=True, check=True)
    return ctypes.CDLL(str(path), mode)
