"""Loading NVIDIA's frontend to cuDNN, from the package nvidia-cudnn-frontend."""

import importlib.machinery
import importlib.util
import logging
import os
import sys
from functools import cache
from typing import Any

from gradient_builders.errors import OrtgradError
from ortgrad.compiler.kernels import nvidia

_MODULE = "cudnn._compiled_module"
_OLDEST = 91002  # the first cuDNN with a window beside a bias or dropout


@cache
def frontend() -> Any:
    """Its compiled module alone, over the runtime's cuDNN. The package would import PyTorch."""
    if _MODULE not in sys.modules:
        package = importlib.util.find_spec("cudnn")
        folders = package.submodule_search_locations if package else None
        spec = importlib.machinery.PathFinder.find_spec(_MODULE, folders or [])
        if not spec or not spec.loader:
            raise ImportError("nvidia-cudnn-frontend is not installed")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[_MODULE] = module
    sys.modules[_MODULE]._set_dlhandle_cudnn(nvidia.load_library("libcudnn.so.9")._handle)
    return sys.modules[_MODULE]


@cache
def has_cudnn(cuda_version: int) -> bool:
    """Whether cuDNN's graphs can be planned. If not, it warns."""
    # Otherwise the frontend takes CUDA 12's runtime, wherever the system has that too.
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", f"libcudart.so.{cuda_version}")
    try:
        if (version := frontend().backend_version()) >= _OLDEST:
            return True
        cause = f"cuDNN's version is only {version}"
    except (ImportError, OrtgradError) as error:
        cause = str(error).partition(". ")[0]
    logging.getLogger("ortgrad").warning(
        "Attention and convolutions run without cuDNN's fast kernels: %s. Run: pip install "
        "'nvidia-cudnn-frontend==1.26.*' 'nvidia-cudnn-cu%d>=9.11'",
        cause,
        cuda_version,
    )
    return False
