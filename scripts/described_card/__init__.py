"""Plans from the real cuDNN, for a card that is only described.

cuDNN chooses an engine and compiles it from a card's properties alone. It does so in a process of
its own, over a driver that does nothing, so that no other code takes that driver for a GPU.
"""

import hashlib
import json
import os
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

from ortgrad.compiler.kernels import Arguments, toolchain
from ortgrad.errors import OrtgradError
from ortgrad.files import replacing

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

_lock = threading.Lock()


def plan(host: str, problem: Arguments, architecture: int, **_card: Any) -> dict[str, Any]:
    """In the place of `ortgrad.compiler.kernels.cudnn.plan`."""
    with _lock:
        server = _server()
        assert server.stdin and server.stdout
        print(json.dumps([host, problem, architecture]), file=server.stdin, flush=True)
        answer: dict[str, Any] | str = json.loads(server.stdout.readline())
    if isinstance(answer, str):
        raise OrtgradError(answer)
    return answer


@cache
def _server() -> subprocess.Popen[str]:
    """It ends with its input, and so with this process."""
    cudnn, nvrtc, toolkit = (_fetched(group) for group in ("cudnn", "nvrtc", "toolkit"))
    folders = [_stubs(toolkit), cudnn / "cudnn/lib", cudnn / "cu13/lib", nvrtc / "cu13/lib"]
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("CUDNN_")}
    return subprocess.Popen(
        [sys.executable, "-m", "scripts.described_card"],
        cwd=ROOT,
        env={**inherited, "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _fetched(group: str) -> Path:
    return Path(
        subprocess.check_output([ROOT / "scripts/fetch", group], text=True).strip(), "nvidia"
    )


def _stubs(toolkit: Path) -> Path:
    source = HERE / "no_device.c"
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    folder = toolchain.find_toolchain().folder / f"described-{digest}"
    folder.mkdir(exist_ok=True)
    for name in ("libcuda.so.1", "libcudart.so.13"):
        with replacing(folder / name) as temporary:
            flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", f"-I{toolkit}/cu13/include"]
            subprocess.run(["cc", *flags, source, "-o", temporary], check=True)
    return folder
