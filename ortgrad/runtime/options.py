"""Where and how a model's graphs run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ortgrad.files import StrPath, as_paths
from ortgrad.runtime.device import Device, Providers, choose_device
from ortgrad.runtime.frozen import FrozenWeights


@dataclass(frozen=True)
class SessionOptions:
    """What all sessions of one model share."""

    device: Device
    threads: int | None = None
    custom_ops: Sequence[Path] = ()
    kernels: str = "auto"
    frozen_weights: FrozenWeights | None = field(default_factory=FrozenWeights)


def session_options(
    device: str | Device = "auto",
    providers: Providers | None = None,
    tf32: bool = True,
    threads: int | None = None,
    custom_ops: Iterable[StrPath] = (),
    kernels: str = "auto",
) -> SessionOptions:
    """From the arguments as the public functions take them."""
    chosen = choose_device(device, providers=providers, tf32=tf32)
    return SessionOptions(chosen, threads, as_paths(custom_ops), kernels)
