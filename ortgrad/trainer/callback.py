"""Watching a run of `fit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from ortgrad.files import StrPath
from ortgrad.trainer.progress import Report

if TYPE_CHECKING:
    from ortgrad.trainer.trainer import Trainer


_Hook = TypeVar("_Hook", bound=Callable[..., object])


def may_lag(on_step: _Hook) -> _Hook:
    """Marks an `on_step` that reads only its report, and never stops the run.

    On CUDA, the next step may then be under way when it is called.
    """
    vars(on_step)["may_lag"] = True
    return on_step


def lags(callback: Callback) -> bool:
    return hasattr(callback.on_step, "may_lag")


class Callback:
    """Override any of these. `on_step`, `on_validation` and `on_epoch` return True to stop.

    Attributes:
        on_every_rank: In distributed training. Set it to False in one that only shows or writes.
        output_files: What it writes. `fit` refuses to start if one of them is an input.
    """

    on_every_rank = True
    output_files: Sequence[StrPath] = ()

    def on_start(self, trainer: Trainer, report: Report) -> None:
        """Before the first batch."""

    @may_lag
    def on_step(self, trainer: Trainer, report: Report) -> bool | None:
        """After each batch."""

    def on_validation(self, trainer: Trainer, report: Report) -> bool | None:
        """After each validation. At an epoch's end, `on_epoch` then gets the same report."""

    def on_epoch(self, trainer: Trainer, report: Report) -> bool | None:
        """After each epoch."""

    def on_end(self, trainer: Trainer, report: Report) -> None:
        """However the run ends."""
