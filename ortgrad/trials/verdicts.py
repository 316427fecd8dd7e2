"""Which kinds of kernel may be used on a card. Verdicts are kept with the compiled kernels."""

import contextvars
import hashlib
import logging
import os
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path

from gradient_builders.core.targets import DeviceTarget, KernelKind
from gradient_builders.errors import OrtgradError
from ortgrad.compiler.kernels.cache import CHECKSUM_BYTES, cached
from ortgrad.compiler.kernels.toolchain import find_toolchain
from ortgrad.runtime import Device, kernel_problem
from ortgrad.trials.cases import TRIALS
from ortgrad.trials.comparison import Card, first_mismatch
from ortgrad.version import __version__

logger = logging.getLogger("ortgrad")


class _Inconclusive(Exception):
    """An error that may pass, such as a lack of memory. The next process tries again."""


class Verdicts:
    """`identity` tells the card and the versions of all that runs on it, apart from ortgrad."""

    def __init__(self, card: Card, identity: str) -> None:
        self._card, self._identity = card, identity
        self._allowed: dict[KernelKind, bool] = {}
        self._lock = threading.Lock()

    def guarded_target(self) -> DeviceTarget:
        """One whose forms ask here. Every native step has loops, so without them it is portable."""
        target, gpu = self._card.target, replace(self._card.gpu, allows=self.allows)
        return replace(target, gpu=gpu) if self.allows("loops") else target.without_kernels()

    def allows(self, kind: KernelKind) -> bool:
        if os.environ.get("ORTGRAD_TRUST_KERNELS") == "1":
            return True
        with self._lock:
            if kind not in self._allowed:
                # A form asks in the middle of a rewrite, whose names and scopes must stay out.
                self._allowed[kind] = contextvars.Context().run(self._decide, kind)
            return self._allowed[kind]

    def _decide(self, kind: KernelKind) -> bool:
        try:
            fault = self._remembered(kind)
        except _Inconclusive as error:
            fault = str(error)
        if fault:
            logger.warning(
                "Not using %s on %s, so steps are slower. The trial of %s failed: %s",
                "native kernels" if kind == "loops" else "one kind of native kernel",
                self._card.device,
                TRIALS[kind].title,
                fault,
            )
        return not fault

    def _remembered(self, kind: KernelKind) -> str:
        """What is wrong with this kind, or an empty string."""
        toolchain, device = find_toolchain(), self._card.device
        fatal: Exception | None = None  # it holds the session, whose destructor may not survive

        def try_out(path: Path) -> None:
            nonlocal fatal
            # Otherwise the kernel would be blamed for the card, or for an earlier fault.
            if earlier := kernel_problem(device):
                raise OrtgradError(str(earlier))
            logger.info("Checking the kernels for %s, once for this card.", TRIALS[kind].title)
            try:
                mismatch = first_mismatch(kind, self._card)
                fault = f"{mismatch}." if mismatch else ""
            except (OrtgradError, MemoryError) as error:
                fault = str(error) or "There is not enough memory."
                if not _has_lost_context(device):
                    raise _Inconclusive(fault) from error
                fatal = error
            path.write_bytes(fault.encode())

        parts = [kind, self._identity, repr(self._card.gpu), toolchain.identity, _own_sources()]
        path = cached(toolchain.folder, "\n".join(parts), ".verdict", try_out)
        fault = path.read_bytes()[:-CHECKSUM_BYTES].decode()
        if fatal:
            raise OrtgradError(
                f"The trial of {TRIALS[kind].title} has left {device} unusable in this "
                f"process: {fault} Run again, and those kernels will not be used."
            ) from fatal
        return fault and f"{fault} To repeat the trial, delete {path}."


def _has_lost_context(device: Device) -> bool:
    """After a fault such as an illegal address, every call fails. This one needs no memory."""
    try:
        with device.idle():
            return False
    except OrtgradError:
        return True


@cache
def _own_sources() -> str:
    """A digest of the kernels, of the code that generates and chooses them, and of the trials."""
    package, digest = Path(__file__).parents[1], hashlib.sha256(__version__.encode())
    for path in sorted([*package.glob("compiler/**/*.*"), *package.glob("trials/*.py")]):
        if "__pycache__" not in path.parts:
            digest.update(path.read_bytes())
    return digest.hexdigest()
