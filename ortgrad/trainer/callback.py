"""Watching a run of `fit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ortgrad.files import StrPath
from ortgrad.trainer.progress import Report

if TYPE_CHECKING:
    from ortgrad.trainer.trainer import Trainer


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

    def on_step(self, trainer: Trainer, report: Report) -> bool | None:
        """After each batch."""

    def on_validation(self, trainer: Trainer, report: Report) -> bool | None:
        """After each validation. At an epoch's end, `on_epoch` then gets the same report."""

    def on_epoch(self, trainer: Trainer, report: Report) -> bool | None:
        """After each epoch."""

    def on_end(self, trainer: Trainer, report: Report) -> None:
        """However the run ends."""
