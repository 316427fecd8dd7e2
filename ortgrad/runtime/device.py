"""Choosing where a model runs."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import onnxruntime as ort
from onnxruntime.capi._pybind_state import OrtDevice

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.runtime import cudart, diagnosis
from ortgrad.runtime.diagnosis import CUDA_PROVIDER

CPU_PROVIDER = "CPUExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]

logger = logging.getLogger("ortgrad")


@dataclass(frozen=True)
class Device:
    """Where buffers live, and the providers that compute on them. Equal means the same memory."""

    kind: Literal["cpu", "cuda"]
    index: int = 0
    providers: Mapping[str, Mapping[str, Any]] = field(
        default_factory=dict, compare=False, repr=False
    )

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"

    @property
    def is_plain(self) -> bool:
        """Whether no provider but the CPU's and CUDA's runs nodes."""
        return self.providers.keys() <= {CPU_PROVIDER, CUDA_PROVIDER}

    @property
    def takes_a_stream(self) -> bool:
        """Whether sessions can be given a `Stream`: the user's options have not chosen one."""
        chosen = self.providers.get(CUDA_PROVIDER, {}).keys()
        return self.kind == "cuda" and not chosen & {"user_compute_stream", "gpu_external_alloc"}

    @property
    def native(self) -> Any:
        kind = OrtDevice.cpu() if self.kind == "cpu" else OrtDevice.cuda()
        return OrtDevice(kind, OrtDevice.default_memory(), self.index)

    def current(self) -> AbstractContextManager[None]:
        """For a call to the runtime, which would leave its GPU as the thread's current one."""
        return cudart.current(self.index) if self.kind == "cuda" else nullcontext()

    def idle(self) -> AbstractContextManager[None]:
        """As `current`, for a run. The runtime's stream waits for no other library's.

        Those may still be writing its inputs, or reading outputs whose memory it will use again.
        """
        return cudart.idle(self.index) if self.kind == "cuda" else nullcontext()


CPU = Device("cpu")


def choose_device(
    device: str | Device = "auto", *, providers: Providers | None = None, tf32: bool = True
) -> Device:
    """Resolve "cpu", "cuda", "cuda:N" or "auto". A `Device` is returned as it is.

    `providers` is ONNX Runtime's list, and decides for "auto": buffers are on CUDA when its
    provider is listed. `tf32` lets CUDA round the factors of float32 matmuls to 10 bits.
    """
    if isinstance(device, Device) and providers is None:
        return device
    name, chosen = str(device), _by_name(providers or ())
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise OrtgradError(f'Unknown device {quoted(name)}. Use "cpu", "cuda", "cuda:N" or "auto".')
    if name == "auto":
        name = ("cuda" if CUDA_PROVIDER in chosen else "cpu") if chosen else _best_available()
    if chosen and (name == "cpu") == (CUDA_PROVIDER in chosen):
        raise OrtgradError(
            f"The device {quoted(name)} contradicts the providers {list(chosen)}. Give only one."
        )
    if name == "cpu":
        return Device("cpu", providers=chosen)

    given = chosen.get(CUDA_PROVIDER, {})
    index = int(name.partition(":")[2] or given.get("device_id", 0))
    if int(given.get("device_id", index)) != index:
        raise OrtgradError(f"The device {quoted(name)} contradicts device_id. Give only one.")
    if problem := diagnosis.cuda_problem():
        raise OrtgradError(f"CUDA was asked for and cannot be used. {problem}")
    if not 0 <= index < (count := cudart.device_count()):
        raise OrtgradError(f"There is no cuda:{index}. The last GPU is cuda:{count - 1}.")
    chosen[CUDA_PROVIDER] = {"use_tf32": int(tf32), **given}
    return Device("cuda", index, chosen)


def _best_available() -> str:
    if not diagnosis.has_cuda_provider():
        logger.info("Running on the CPU: the installed ONNX Runtime has no CUDA provider.")
        return "cpu"
    if problem := diagnosis.cuda_problem():  # whoever installed this wheel expects a GPU
        logger.warning("Running on the CPU. %s", problem)
        return "cpu"
    logger.info("Running on cuda:0.")
    return "cuda"


def _by_name(providers: Providers) -> dict[str, Mapping[str, Any]]:
    entries = [providers] if isinstance(providers, str) else providers
    named = dict((entry, {}) if isinstance(entry, str) else entry for entry in entries)
    available = ort.get_available_providers()
    for name in named:
        if name not in available and name != CUDA_PROVIDER:  # that one gets a diagnosis
            raise OrtgradError(
                f"This ONNX Runtime has no provider {quoted(name)}. It has {', '.join(available)}."
            )
    return named
