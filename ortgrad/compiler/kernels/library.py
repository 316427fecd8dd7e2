"""Kernels as nodes of a graph, and as functions that are loaded into this process."""

import ctypes
import os
import secrets
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gradient_builders import traits
from gradient_builders.core import Node, Spec, Tensor, nested
from gradient_builders.core.ops import emit
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.compiler.kernels.toolchain import SOURCES, find_toolchain


@dataclass(frozen=True)
class Kernel:
    """A C function of the type `Kernel` in c/kernel.h. No text of a model may reach its source."""

    source: str
    function: str
    helper: str = ""  # a second source, whose function `helper` it is given


_keys: dict[Kernel, int] = {}
_unloaded: dict[int, Kernel] = {}
_lock = threading.Lock()


@cache
def source(name: str) -> str:
    """One of the files in c/."""
    return (SOURCES / name).read_text()


def launch(
    kernel: Kernel, inputs: Sequence[Tensor], outputs: Sequence[Spec], arguments: Iterable[int] = ()
) -> tuple[Tensor, ...]:
    """The outputs of a node that runs `kernel`. Each needs a type and a rank."""
    with _lock:
        if kernel not in _keys:
            _keys[kernel] = key = secrets.randbits(63)
            _unloaded[key] = kernel
    attrs = {"key": _keys[kernel], "arguments": tuple(map(int, arguments)) or (0,)}
    specs = [Spec(spec.dtype, spec.shape) for spec in outputs]
    return emit("Kernel", inputs, attrs, specs, domain=traits.KERNELS, version=1).outputs


def launch_for(
    node: Node, file: str, function: str, arguments: Iterable[int] = ()
) -> tuple[Tensor, ...]:
    """A hand-written kernel that takes the inputs of `node`, and gives its outputs."""
    inputs = [x for x in node.inputs if x is not None]
    return launch(Kernel(source(file), function), inputs, [y.spec for y in node.outputs], arguments)


def load(nodes: Iterable[Node]) -> list[Path]:
    """Compile what these nodes run, and return the operator libraries that their session needs."""
    keys = {node.attrs["key"] for node in nested(nodes) if node.domain == traits.KERNELS}
    if not keys:
        return []
    operator = find_toolchain().build(source("operator.c"))
    wanted = {key: kernel for key in keys if (kernel := _unloaded.get(key))}
    sources = {text for k in wanted.values() for text in (k.source, k.helper) if text}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        longest_first = sorted(sources, key=len, reverse=True)
        built = dict(
            zip(longest_first, pool.map(find_toolchain().build, longest_first), strict=True)
        )
    with _lock:
        for key in wanted.keys() & _unloaded.keys():
            kernel = wanted[key]
            function = _opened(built[kernel.source])[kernel.function]
            helper = _opened(built[kernel.helper]).helper if kernel.helper else None
            if not _opened(operator).register_kernel(ctypes.c_int64(key), function, helper):
                raise MemoryError
            del _unloaded[key]
    return [operator]


@cache
def _opened(library: Path) -> ctypes.CDLL:
    """It stays loaded for good: the runtime would unload the operator with its last session."""
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise OrtgradError(
            f"Cannot load a compiled kernel ({error}). Delete {quoted(library.parent)}, name a "
            'folder that allows programs in $ORTGRAD_CACHE, or use kernels="portable".'
        ) from error
