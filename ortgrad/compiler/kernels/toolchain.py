"""Finding a C compiler, and keeping what it makes on disk."""

import hashlib
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, get_args

from gradient_builders.core import DeviceKind
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import check_writable, replacing

Kernels = Literal["auto", "native", "portable"]

SOURCES, CUDA_SOURCES = Path(__file__).with_name("c"), Path(__file__).with_name("cuda")

_PROCESSOR = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
# No fast-math: NaN and infinity must reach the check. The two -fno flags change no value.
_FLAGS = (
    f"-std=gnu11 -O2 {_PROCESSOR} -ftree-vectorize -ffp-contract=off -fno-math-errno "
    "-fno-trapping-math -fno-strict-aliasing -fwrapv -fPIC -fvisibility=hidden"
).split()
_REMEDY = 'Install one, name one in $CC, or run: pip install "ortgrad[compiler]".'


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    identity: str  # of the compiler, the flags, the processor and the headers
    folder: Path

    def __str__(self) -> str:
        return f"compiled by {shlex.join(self.command)} and kept in {self.folder}"

    def build(self, source: str) -> Path:
        """A shared library, from the cache if it is there."""
        digest = hashlib.sha256(f"{self.identity}\n{source}".encode()).hexdigest()
        library = self.folder / f"{digest[:40]}.so"
        if not library.exists():  # it appears whole or not at all, whoever else is making it
            with replacing(library) as temporary:
                arguments = ["-I", SOURCES, "-I", CUDA_SOURCES, "-shared", "-o", temporary]
                _run(self.command, [*map(str, arguments), "-x", "c", "-"], source)
        return library


def are_native(kernels: str, provider: DeviceKind | None) -> bool:
    """What a user's choice comes to. `provider` is None if others than those two run nodes."""
    if kernels == "auto":
        kernels = os.environ.get("ORTGRAD_KERNELS") or kernels
    if kernels not in get_args(Kernels):
        raise OrtgradError(
            f'Unknown kernels {quoted(kernels)}. Use "auto", "native" or "portable".'
        )
    if kernels == "native" and not provider:
        raise OrtgradError(
            'Native kernels need the CPU provider or CUDA\'s, and no other. Use kernels="auto".'
        )
    if kernels == "auto":  # CUDA's have yet to pass scripts/gpu-check on a real card
        return provider == "cpu" and _is_at_hand()
    return kernels == "native" and bool(find_toolchain())


@cache
def find_toolchain() -> Toolchain:
    """The C compiler of native kernels, once it has been seen to work. Without one, an error."""
    if given := os.environ.get("CC"):
        try:
            command = tuple(shlex.split(given))
        except ValueError as error:
            raise OrtgradError(f"$CC is not a command: {error}.") from error
    elif shutil.which("cc"):
        command = ("cc",)
    elif importlib.util.find_spec("ziglang"):
        command = (sys.executable, "-m", "ziglang", "cc")
    else:
        raise OrtgradError(f"Native kernels need a C compiler, and there is none. {_REMEDY}")
    # The predefined macros tell both the compiler's version and what the processor can do.
    macros = sorted(_run(command, ["-E", "-dM", "-x", "c", "-"], "").splitlines())
    identity = "\n".join([*command, *_FLAGS, *macros, *headers().values()])
    found = Toolchain(command, identity, _cache_folder())
    found.build((SOURCES / "operator.c").read_text())
    return found


@cache
def headers() -> dict[str, str]:
    """By name, all that a kernel may include."""
    paths = sorted([*SOURCES.glob("*.h"), *CUDA_SOURCES.glob("*.*h")])
    return {path.name: path.read_text() for path in paths}


def has_wide_vectors() -> bool:
    return "#define __AVX2__ 1" in find_toolchain().identity


@cache
def _is_at_hand() -> bool:
    try:
        return bool(find_toolchain())
    except OrtgradError as error:
        logging.getLogger("ortgrad").warning("Using the slower, portable kernels. %s", error)
        return False


def _run(command: tuple[str, ...], arguments: list[str], source: str) -> str:
    try:
        done = subprocess.run(
            [*command, *_FLAGS, *arguments], input=source, capture_output=True, text=True
        )
    except OSError as error:
        raise OrtgradError(
            f"The C compiler {shlex.join(command)} does not run. {_REMEDY}"
        ) from error
    if done.returncode:
        raise OrtgradError(
            f"The C compiler {shlex.join(command)} failed: {done.stderr.strip()[-600:]}\n"
            f"Native kernels need GCC or Clang. {_REMEDY}"
        )
    return done.stdout


def _cache_folder() -> Path:
    """What lies there is run, so nobody else may write to it. Failing that, nothing is kept."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(os.environ.get("ORTGRAD_CACHE") or Path(home, "ortgrad"), "kernels").absolute()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        check_writable(folder / "trial")
        status = folder.stat()
        if sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o022):
            return folder
    except (OSError, OrtgradError):
        pass
    logging.getLogger("ortgrad").warning(
        "Kernels are compiled anew in each run, since %s is not a writable folder of yours alone. "
        "Name another in $ORTGRAD_CACHE.",
        quoted(folder),
    )
    return Path(_temporary_folder().name)


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="ortgrad-", ignore_cleanup_errors=True)
