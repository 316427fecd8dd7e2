"""Running tests under NVIDIA's compute-sanitizer."""

import ctypes
import os
import re
import shutil
from pathlib import Path
from typing import Any

# The names of NVIDIA's kernels have digits, and those of the runtime's are mangled.
OUR_KERNELS = "^[a-z_]+$"
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)")
_LINES_SHOWN = 20


def find() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def launcher(tool: str, log: Path) -> list[object]:
    """What goes before a command. The command's children are watched too."""
    # The runtime makes calls that may fail. A worker starts CUDA only after its imports.
    options = ["--padding", 256, "--report-api-errors", "no"] if tool == "memcheck" else []
    return [
        *(find(), "--tool", tool, "--kernel-name", f"regex={OUR_KERNELS}", *options),
        *("--target-processes", "all", "--launch-timeout", 0, "--show-backtrace", "device"),
        *("--log-file", str(log).replace("%", "%%")),
    ]


def is_clean(log: Path) -> bool:
    """Without a summary, the tool has not seen the run to its end."""
    return set(_SUMMARY.findall(_text(log))) == {"0"}


def findings(log: Path) -> list[str]:
    """The first lines of the log, and its summary."""
    lines = [text for line in _text(log).splitlines()[1:] if (text := line.strip("= "))]
    return [*lines[:_LINES_SHOWN], *filter(_SUMMARY.search, lines[_LINES_SHOWN:])]


def _text(log: Path) -> str:
    return log.read_text(errors="replace") if log.exists() else ""


def allocate_each_tensor_apart() -> None:
    """In the runtime's arena, what lies past the end of a tensor is valid memory."""
    import onnxruntime

    from ortgrad.runtime import cudart

    cudart.preload()
    runtime = ctypes.CDLL(f"libcudart.so.{cudart.wheel_version()}")

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def allocate(size: int) -> int | None:
        runtime.cudaMalloc(ctypes.byref(memory := ctypes.c_void_p()), ctypes.c_size_t(size))
        return memory.value

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model: Any, options: Any = None, providers: Any = (), **rest: Any):
            cuda = dict(p for p in providers if isinstance(p, tuple)).get("CUDAExecutionProvider")
            # The runtime takes no allocator with a stream, and a capture may not allocate.
            if cuda and not (cuda.get("enable_cuda_graph") or "user_compute_stream" in cuda):
                for name, function in ("alloc", allocate), ("free", runtime.cudaFree):
                    cuda[f"gpu_external_{name}"] = ctypes.cast(function, ctypes.c_void_p).value
                options.enable_mem_pattern = options.enable_mem_reuse = False
            super().__init__(model, options, providers, **rest)

    onnxruntime.InferenceSession = Session
