"""Watching `Trainer.fit`: a progress bar, logs, a picture, and the base class for your own."""

from __future__ import annotations

import json
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from gradient_builders.errors import quoted
from ortgrad.data.reading import require
from ortgrad.files import StrPath, check_writable, keep_beside, replacing, writing
from ortgrad.serving.picture import picture_format
from ortgrad.trainer.callback import Callback, may_lag
from ortgrad.trainer.progress import Report
from ortgrad.trainer.trainer import Trainer

__all__ = ["Callback", "JsonLog", "LossCurve", "Profiler", "ProgressBar", "Report", "TensorBoard"]

logger = logging.getLogger("ortgrad")


class _Recorder(Callback):
    on_every_rank = False

    def _will_write(self, path: StrPath) -> Path:
        check_writable(path)
        self.output_files = [path]
        return Path(path)

    def _keep_earlier(self, path: Path) -> None:
        """Forgetting to resume must not cost the record of the run that was to be resumed."""
        if path.is_file() and path.stat().st_size:
            with writing(path):
                kept = keep_beside(path, "previous")
            logger.warning("%s is from another run, and is kept as %s.", *map(quoted, (path, kept)))


class _Log(_Recorder, ABC):
    _every = 1

    @may_lag
    def on_step(self, trainer: Trainer, report: Report) -> None:
        if report.batches % self._every == 0:
            self._write("step", report)

    def on_validation(self, trainer: Trainer, report: Report) -> None:
        if not report.ends_epoch:
            self._write("validation", report)

    def on_epoch(self, trainer: Trainer, report: Report) -> None:
        self._write("epoch", report)

    @abstractmethod
    def _write(self, event: str, report: Report) -> None: ...


class ProgressBar(_Recorder):
    """The epoch, the loss, the speed and the time left, on a terminal's stderr."""

    def on_start(self, trainer: Trainer, report: Report) -> None:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            auto_refresh=False,  # its thread would take turns with the steps
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=report.total_batches, completed=report.batches)
        self._shown = time.monotonic(), report.batches
        self._bar.start()

    @may_lag
    def on_step(self, trainer: Trainer, report: Report) -> None:
        now, (then, batches) = time.monotonic(), self._shown
        if now - then > 0.2:
            rate = (report.batches - batches) / (now - then)
            loss = "" if math.isnan(report.loss) else f"  loss {report.loss:.4g}"
            loss += "" if report.reward is None else f"  reward {report.reward:.4g}"
            text = f"epoch {report.epoch}{loss}  {rate:,.1f} batches/s"
            if speed := trainer.summary.tokens_per_second:
                text += f"  {speed:,.0f} tokens/s"
            self._bar.update(self._task, completed=report.batches, description=text, refresh=True)
            self._shown = now, report.batches

    def on_end(self, trainer: Trainer, report: Report) -> None:
        self._bar.stop()


class JsonLog(_Log):
    """A line of JSON for each epoch, validation, and so many batches. A resumed run adds to it.

    The first line also holds `Trainer.run_info` as "run", and so does any line from which that
    differs.
    """

    def __init__(self, path: StrPath, every: int = 1) -> None:
        self._path, self._every = self._will_write(path), max(every, 1)

    def on_start(self, trainer: Trainer, report: Report) -> None:
        with replacing(self._path) as temporary:
            lines = list(self._lines_until(report, {past.step for past in trainer.history}))
            temporary.write_text("".join(lines), encoding="utf-8")
            if not lines:
                self._keep_earlier(self._path)
        with writing(self._path):
            self._file = self._path.open("ab", buffering=0)
        runs = [past["run"] for past in map(json.loads, lines) if "run" in past]
        # Not a line of its own, since readers expect a loss in each.
        self._untold = {} if runs[-1:] == [trainer.run_info] else {"run": trainer.run_info}

    def on_end(self, trainer: Trainer, report: Report) -> None:
        self._file.close()

    def _lines_until(self, start: Report, validated: set[int]) -> Iterator[str]:
        """What came after the checkpoint will be done again, and a kill may have cut a line."""
        if self._path.is_file():
            for line in self._path.read_text(encoding="utf-8", errors="replace").splitlines():
                try:
                    past = json.loads(line)
                    place = past["epoch"], past["event"] == "epoch", past["batch"]
                    is_past = place <= (start.epoch, False, start.batches)
                    is_past &= past["event"] != "validation" or past["step"] in validated
                except (ValueError, KeyError, TypeError):
                    is_past = False
                if is_past:
                    yield line + "\n"

    def _write(self, event: str, report: Report) -> None:
        numbers = {n: x if math.isfinite(x) else None for n, x in report.numbers().items()}
        record = {
            "event": event,
            "step": report.step,
            "epoch": report.epoch,
            "batch": report.batches,
        }
        with writing(self._path):
            self._file.write(json.dumps(record | numbers | self._untold).encode() + b"\n")
        self._untold = {}


class TensorBoard(_Log):
    """Scalars for TensorBoard, in a folder. Needs `ortgrad[tensorboard]`."""

    def __init__(self, folder: StrPath) -> None:
        require("tensorboard", "tensorboard")
        self._will_write(Path(folder, "events"))  # TensorBoard makes the name unique
        self._folder = folder

    def on_start(self, trainer: Trainer, report: Report) -> None:
        from tensorboard.summary import Writer

        with writing(self._folder):
            self._writer = Writer(str(self._folder))

    def on_end(self, trainer: Trainer, report: Report) -> None:
        with writing(self._folder):
            self._writer.close()

    def _write(self, event: str, report: Report) -> None:
        section = "step" if event == "step" else "epoch"  # all validations make one curve
        with writing(self._folder):
            for name, value in report.numbers().items():
                self._writer.add_scalar(f"{section}/{name}", value, report.step)


class LossCurve(_Recorder):
    """A picture of the losses (.png, .svg or .pdf), drawn at the end. Needs `ortgrad[plot]`."""

    def __init__(self, path: StrPath) -> None:
        self._path = self._will_write(path)
        self._format = picture_format(path)
        self._steps: list[tuple[int, float]] = []

    def on_start(self, trainer: Trainer, report: Report) -> None:
        self._starts_afresh = not report.step

    @may_lag
    def on_step(self, trainer: Trainer, report: Report) -> None:
        self._steps.append((report.step, report.loss))

    def on_end(self, trainer: Trainer, report: Report) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
        epochs = [(r.step, r.loss) for r in trainer.history if r.ends_epoch]
        held_out = [(r.step, r.validation["loss"]) for r in trainer.history if r.validation]
        for label, points, style in [
            ("each batch", self._steps, {"alpha": 0.35, "linewidth": 0.8}),
            ("mean of the epoch", epochs, {"marker": "."}),
            ("validation", held_out, {"marker": "."}),
        ]:
            if points:
                axes.plot(*zip(*points, strict=True), label=label, **style)  # type: ignore[arg-type]
                axes.legend()
        with replacing(self._path) as temporary:
            figure.savefig(temporary, format=self._format, dpi=120)
            if self._starts_afresh:
                self._keep_earlier(self._path)


class Profiler(_Recorder):
    """Ends the profiling of `Trainer(profile=True)` after some batches, and writes the trace.

    Attributes:
        milliseconds: Per step, "by_operator" and "by_node" of the model, longest first.
        rates: As `Profile.rates`.
    """

    def __init__(self, trace: StrPath, batches: int = 21) -> None:
        self._trace, self._left = self._will_write(trace), batches
        self.milliseconds: dict[str, dict[str, float]] = {}
        self.rates: dict[str, dict[str, float]] = {}

    def on_step(self, trainer: Trainer, report: Report) -> None:
        self._left -= 1
        if not self._left:
            self.on_end(trainer, report)

    def on_end(self, trainer: Trainer, report: Report) -> None:
        if not self.milliseconds:
            profile = trainer.end_profiling()
            profile.save_trace(self._trace)
            self.rates = profile.rates
            self.milliseconds = {
                kind: {name: 1000 * total / max(profile.runs, 1) for name, total in times.items()}
                for kind, times in [
                    ("by_operator", profile.by_operator),
                    ("by_node", profile.by_node),
                ]
            }
