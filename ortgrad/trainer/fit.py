"""The loop over epochs."""

import logging
import math
import sys
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from threading import Lock
from typing import Any

from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_count
from ortgrad.data import Batch, Dataset, Sampler, prefetch
from ortgrad.files import StrPath
from ortgrad.graph.names import select
from ortgrad.losses import GRPO
from ortgrad.trainer.callback import Callback, lags
from ortgrad.trainer.engine import QueuedStep
from ortgrad.trainer.progress import Report
from ortgrad.trainer.rollouts import mean_reward
from ortgrad.trainer.signals import deferred_signals
from ortgrad.trainer.stepper import FINDING_THE_CAUSE, DivergedError, Stepper
from ortgrad.trainer.summary import Summary, batch_text, optimizer_text

logger = logging.getLogger("ortgrad")

UNTIL_MAX_STEPS = sys.maxsize  # as a number of epochs

_MOST_SKIPPED_IN_A_ROW = 10
_MOST_SKIPPED_SHARE = 0.05  # of an epoch's batches, if that is more than one


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of `Trainer.fit` that steer the loop."""

    epochs: int
    batch_size: int | None  # at least one of the two, by the time that the loop starts
    batch_tokens: int | None
    shuffle: bool
    max_steps: int | None
    monitor: str
    patience: int | None
    keep_best: bool
    callbacks: Sequence[Callback]
    checkpoint: StrPath | None
    checkpoint_every: int | None
    validate_every: int | None

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        counts = "batch_size", "batch_tokens", "max_steps", "patience"
        for name in (*counts, "checkpoint_every", "validate_every"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value, least=0 if name == "checkpoint_every" else 1)
        if self.checkpoint is None and self.checkpoint_every:
            raise OrtgradError("checkpoint_every needs a file to write. Give checkpoint.")
        if not isinstance(self.callbacks, Sequence) or not all(
            isinstance(callback, Callback) for callback in self.callbacks
        ):
            raise OrtgradError("callbacks must be a list of ortgrad.callbacks.Callback objects.")

    @property
    def most_rows(self) -> int:
        """Of a batch. Every example has at least one token."""
        return self.batch_size or self.batch_tokens or 1


class Loop:
    """One call of `fit`. Whatever must survive it is in the `State`."""

    def __init__(
        self,
        trainer: Any,  # the `Trainer`, which callbacks are handed
        stepper: Stepper,
        data: Dataset,
        validation: Dataset | None,
        options: FitOptions,
        higher_is_better: Mapping[str, bool],  # for each metric
        summary: Summary,
    ) -> None:
        engine = stepper.engine
        self._trainer, self._engine, self._stepper = trainer, engine, stepper
        data.check_augmentation()
        self._data, self._validation, self._options = data, validation, options
        self._reading = Lock()  # the two sides of a split share a reader, and so its tokenizer
        self._state = engine.state
        self._progress = engine.state.progress
        self._group = engine.group
        self._callbacks = [c for c in options.callbacks if c.on_every_rank or not self._group.rank]
        self._queues = stepper.can_queue and all(map(lags, self._callbacks))
        self._queues &= not data.reads_weights
        self._queued: deque[tuple[Batch, QueuedStep]] = deque()  # yet to be collected
        self._stopped = False  # by a callback
        self._saw_only_ignored_labels = False
        self._signal = 0  # that some rank has received
        self._summary, self._is_private = summary, bool(self._state.step.optimizer.privacy)
        self._tokens, self._seconds, self._clock = 0, 0.0, 0.0  # of this call's steps
        if validation is None and (options.patience or options.keep_best or options.validate_every):
            raise OrtgradError(
                "patience, keep_best and validate_every need validation data. Give validation."
            )
        select(options.monitor, higher_is_better, "metric of this loss", globs_over=())
        self._sign = -1 if higher_is_better[options.monitor] else 1
        self._last_step, self._total_batches = self._length()

    def _length(self) -> tuple[int | None, int | None]:
        """The step at which the run ends, and its number of batches, where they are known."""
        options, progress, window = self._options, self._progress, self._stepper.window
        accumulate = self._state.step.accumulate // window
        most_steps = options.max_steps and max(options.max_steps - progress.first_step, 0)
        most_batches = None if most_steps is None else most_steps * accumulate
        if options.batch_tokens and options.epochs == UNTIL_MAX_STEPS:
            return options.max_steps, most_batches
        # Batches that are sized in tokens differ in number from one epoch to the next.
        distinct = options.epochs if options.batch_tokens and options.shuffle else 1
        steps = batches = 0
        for epoch in range(progress.first_epoch, progress.first_epoch + distinct):
            most = None if most_batches is None else most_batches * window + 1
            if (count := self._data.batch_count(self._sampler(epoch), most)) is None:
                return options.max_steps, None
            count = math.ceil(count / window)
            steps += math.ceil(count / accumulate) * (options.epochs // distinct)
            batches += count * (options.epochs // distinct)
            if most_steps is not None and steps > most_steps:
                return options.max_steps, most_batches
        return progress.first_step + steps, batches

    def _sampler(self, epoch: int) -> Sampler:
        return Sampler(
            self._options.most_rows,
            seed=self._state.seed if self._options.shuffle else None,
            epoch=epoch,
            rank=self._group.rank,
            ranks=self._group.size,
            batch_tokens=self._options.batch_tokens,
            augmentation_seed=self._state.seed,
        )

    def _tell_recipe(self) -> None:
        state, options, summary = self._state, self._options, self._summary
        steps = self._last_step and self._last_step - self._progress.first_step
        logger.info(
            "Training %s parameters%s%s.",
            f"{summary.trained_parameters:,}",
            f" ({summary.job})" if summary.job else "",
            f" for {steps} step{'s' * (steps > 1)}" if steps else "",
        )
        size = None if self._data.rows is None else options.batch_size
        logger.info(
            "Recipe: %s; %s.",
            optimizer_text(state.step.optimizer, state.learning_rate, steps),
            batch_text(size, options.batch_tokens, state.step.accumulate),
        )

    def run(self) -> None:
        options = self._options
        self._group.barrier(self._plan())
        with self._state.scheduled_run(self._last_step), deferred_signals() as self._signals:
            self._tell_recipe()
            try:
                self._train()
            except Exception:
                # Ctrl-C also reaches a loader's workers, whose death then raises here. After a
                # second signal, an update may be half made.
                if len(self._signals) == 1:
                    self._save()
                raise
            if self._signals and not self._signal:  # it came while the callbacks were ending
                self._save()
            if self._signal and not self._signals:
                self._signals.append(self._signal)
            if self._signals and options.checkpoint is not None:
                logger.warning("Stopped at step %d, and saved the checkpoint.", self._state.steps)
        if options.keep_best and self._state.best and (best := self._progress.best):
            self._state.assign(self._state.best)
            logger.info("Kept the weights of %s.", _place(best))

    def _train(self) -> None:
        options, progress = self._options, self._progress
        with ExitStack() as ending:
            for callback in self._callbacks:
                callback.on_start(self._trainer, self._report(math.nan))
                ending.callback(self._end, callback)
            if self._is_over() or self._is_at_last_step():
                logger.warning("The run had already ended, at step %d.", self._state.steps)
            going = True
            while going and not self._is_over():
                progress.finished = False
                going = self._train_epoch() and self._end_epoch() and not self._is_at_last_step()
            progress.finished = self._is_over()
            self._must_stop("the end of fit")
            if self._signal or options.checkpoint_every != 0:
                self._save()
            self._group.barrier("the last checkpoint")  # a launcher ends all ranks when one exits

    def _plan(self) -> str:
        """What all ranks must have in common."""
        names = "epochs", "batch_size", "shuffle", "max_steps", "monitor", "patience", "keep_best"
        more = "validate_every", "batch_tokens"
        plan = {name: getattr(self._options, name) for name in (*names, *more)}
        plan |= {"step": self._state.steps, "rows": self._data.rows}
        return f"the start of fit ({', '.join(f'{name} {x}' for name, x in plan.items())})"

    def _must_stop(self, place: str) -> bool:
        """Whether a callback or a signal has said so, on any rank."""
        signal = self._signals[0] if self._signals else 0
        stops, signals = self._group.barrier(place, self._stopped, signal)
        self._stopped, self._signal = any(stops), int(max(signals))
        return self._stopped or bool(self._signal)

    def _is_over(self) -> bool:
        progress, patience = self._progress, self._options.patience
        if patience and progress.since_best >= patience:
            return True
        return progress.epoch - progress.first_epoch >= self._options.epochs

    def _is_at_last_step(self) -> bool:
        return self._state.steps >= (self._options.max_steps or math.inf)

    def _is_validation_due(self, *, is_last: bool = False) -> bool:
        """By `validate_every`. The run's last step is judged too, wherever it falls."""
        if not (every := self._options.validate_every):
            return False
        if is_last or self._is_at_last_step():
            every = 1
        return self._state.steps // every > self._progress.validated_step // every

    def _train_epoch(self) -> bool:
        """Whether it came to the end of the data."""
        with closing(self._batches()) as batches, ExitStack() as ending:
            ending.callback(self._catch_up)
            for batch in batches:
                if self._must_stop(f"the batch that ends at row {batch.position}"):
                    return False
                # Only a further batch shows that the last step did not end the epoch.
                if self._is_validation_due() and not self._validate_within_epoch():
                    return False
                if self._is_at_last_step():
                    self._require_learning(whole_epoch=False)
                    return False
                (self._queue if self._queues else self._train_batch)(batch)
        self._require_learning(whole_epoch=True)
        return True

    def _train_batch(self, batch: Batch) -> None:
        before = self._state.steps
        self._end_step(batch, before, is_finite=self._stepper.train(batch))

    def _queue(self, batch: Batch) -> None:
        """Start this step before hearing of the last, so that the device is never out of work."""
        if step := self._stepper.queue(batch.arrays, follows=bool(self._queued)):
            self._queued.append((batch, step))
            self._catch_up(leave=0 if self._will_need_the_state() else 1)
        else:
            self._catch_up()
            self._train_batch(batch)

    def _catch_up(self, leave: int = 0) -> None:
        queued = self._queued
        while len(queued) > leave:
            (batch, step), before = queued[0], self._state.steps
            is_finite = self._engine.collect(step)
            queued.popleft()
            held_back = queued.pop()[0] if queued and not is_finite else None
            self._end_step(batch, before, is_finite=is_finite)
            if held_back:
                self._train_batch(held_back)

    def _will_need_the_state(self) -> bool:
        """Whether the queued steps, if all are taken, lead to a validation, a save or the end."""
        options, (steps, pending) = self._options, self._state.counts_after(len(self._queued))
        if options.checkpoint_every and not pending and steps % options.checkpoint_every == 0:
            return True
        if (
            every := options.validate_every
        ) and steps // every > self._progress.validated_step // every:
            return True
        return steps >= (options.max_steps or math.inf)

    def _require_learning(self, *, whole_epoch: bool) -> None:
        """A run that has learned nothing, or from only a part of its data, must not succeed."""
        progress = self._progress
        batches = progress.skipped + progress.taken
        if progress.skipped > min(progress.taken, max(_MOST_SKIPPED_SHARE * batches, 1)):
            self._diverge(f"{progress.skipped} of this epoch's {batches}")
        is_all = whole_epoch or progress.epoch == progress.first_epoch
        if is_all and self._saw_only_ignored_labels and not progress.weight_sum:
            raise OrtgradError(
                "There is nothing to learn: the loss ignores every label in the data. Check the "
                "labels against ignore_index, and that max_length does not cut the answers off."
            )

    def _batches(self) -> Generator[Batch, None, None]:
        progress = self._progress
        if not (progress.position and progress.batch_size):
            progress.batch_size = self._options.most_rows
            progress.batch_tokens = self._options.batch_tokens
        # A resumed epoch keeps the order that it began with.
        began_with = progress.batch_size, progress.batch_tokens
        sampler = replace(
            self._sampler(progress.epoch), start=progress.position, grouped_for=began_with
        )
        batches, self._clock = self._data.batches(sampler), time.perf_counter()
        if not self._is_private:
            count = self._stepper.feeder.tokens
            batches = (batch._replace(tokens=count(batch.arrays)) for batch in batches)
        if isinstance(loss := self._state.step.task.loss, GRPO):
            batches = (x._replace(reward=mean_reward(loss, x.arrays, self._group)) for x in batches)
        if (self._state.device.kind == "cuda" and self._stepper.window == 1) or self._queues:
            batches = self._engine.uploader.uploaded(batches, self._stepper.feeder.is_full)
        shares_cores = self._data.in_memory and self._state.device.kind == "cpu"
        if self._data.can_prefetch and not (shares_cores or self._data.reads_weights):
            batches = prefetch(batches, self._reading)
        yield from self._stepper.in_windows(batches)

    def _end_step(self, batch: Batch, steps_before: int, *, is_finite: bool) -> None:
        outcome, progress = self._engine.outcome, self._progress
        progress.position, progress.rate = batch.position, outcome.rate
        progress.batches += 1
        if batch.reward is not None:
            progress.reward_sum += batch.reward
            progress.rewarded += 1
        if is_finite:
            progress.loss_sum += outcome.loss * outcome.weight
            progress.weight_sum += outcome.weight
            progress.taken += 1
            progress.skipped_in_a_row = 0
            if not progress.weight_sum:
                self._saw_only_ignored_labels = self._stepper.feeder.ignores_all(batch.arrays)
        else:
            self._note_skip(batch)
        if not self._is_private:
            self._summarize(batch, steps_before)
        if self._callbacks:
            report = replace(self._report(outcome.loss), reward=batch.reward)
            answers = [c.on_step(self._trainer, report) for c in self._callbacks]
            self._stopped = any(answers)
        if self._options.checkpoint_every:
            self._save_if_due(steps_before)

    def _summarize(self, batch: Batch, steps_before: int) -> None:
        summary, progress, now = self._summary, self._progress, time.perf_counter()
        tokens = sum(part.tokens for part in (*batch.earlier, batch))
        self._tokens += tokens * self._group.size  # the ranks' shares are about equal
        self._seconds, self._clock = self._seconds + now - self._clock, now
        summary.tokens_per_second = self._tokens / self._seconds if self._tokens else None
        if steps_before == progress.first_step < self._state.steps and progress.weight_sum:
            summary.initial_loss, reward = progress.mean_loss, progress.mean_reward
            shown = ("Loss", progress.mean_loss) if reward is None else ("Reward", reward)
            logger.info("%s before training: %.4g, on the first step's data.", *shown)

    def _note_skip(self, batch: Batch) -> None:
        engine, progress = self._engine, self._progress
        if engine.outcome.overflowed:  # that is how the scale is found, and no sign of divergence
            message = "Skipped batch %d: a float16 gradient overflowed. The loss scale is now %g."
            logger.warning(message, progress.batches, self._state.loss_scale)
            return
        for part in (*batch.earlier, batch):
            self._stepper.feeder.refuse_nan(part.arrays)
        progress.skipped += 1
        progress.skipped_in_a_row += 1
        message = "Skipped batch %d: its loss or gradient is not finite. %s"
        logger.warning(message, progress.batches, FINDING_THE_CAUSE)
        if progress.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            self._diverge(f"the last {progress.skipped_in_a_row}")

    def _diverge(self, which: str) -> None:
        raise DivergedError(
            f"Training diverged at step {self._state.steps}: in {which} batches, the loss or a "
            "gradient was not finite. Lower the learning rate, clip the gradients, or look for "
            f"NaN and huge values in the data. {FINDING_THE_CAUSE}"
        )

    def _validate_within_epoch(self) -> bool:
        """Whether to go on."""
        self._announce(self._record(validates=True, ends_epoch=False))
        return not (self._must_stop("a validation") or self._is_over())

    def _end_epoch(self) -> bool:
        """Whether to go on."""
        engine, options, progress = self._engine, self._options, self._progress
        before = self._state.steps
        engine.flush()
        is_last = progress.epoch + 1 - progress.first_epoch >= options.epochs
        is_due = not options.validate_every or self._is_validation_due(is_last=is_last)
        report = self._record(validates=is_due, ends_epoch=True)
        progress.next_epoch()
        progress.finished = self._is_over()
        self._announce(report)
        if options.checkpoint_every is None and not progress.finished:
            self._save()
        self._save_if_due(before)
        return not self._must_stop("the end of an epoch")

    def _record(self, *, validates: bool, ends_epoch: bool) -> Report:
        """Add a report to the history."""
        metrics: dict[str, float] = {}
        if validates and self._validation is not None:
            size, tokens, start = (
                self._options.batch_size,
                self._options.batch_tokens,
                time.perf_counter(),
            )
            with self._reading:
                metrics = self._trainer.evaluate(self._validation, size, batch_tokens=tokens)
            self._clock += time.perf_counter() - start
        report = replace(self._report(self._progress.mean_loss), reward=self._progress.mean_reward)
        report = replace(report, validation=metrics, ends_epoch=ends_epoch)
        if metrics:
            self._judge(report)
        self._progress.history.append(report)
        return report

    def _judge(self, report: Report) -> None:
        progress, monitor = self._progress, self._options.monitor
        best = progress.best.validation.get(monitor) if progress.best else None
        score = self._sign * report.validation[monitor]
        if score < (math.inf if best is None else self._sign * best):
            progress.best_epoch, progress.best_step = report.epoch, report.step
            if self._options.keep_best:
                self._state.best = self._state.read_for_inference()

    def _announce(self, report: Report) -> None:
        shown = {n: x for n, x in report.numbers().items() if n != "learning_rate"}
        summary = ", ".join(f"{name.replace('_', ' ')} {x:.4g}" for name, x in shown.items())
        if speed := self._summary.tokens_per_second:
            summary += f", {speed:,.0f} tokens/s"
        logger.info("%s: %s", _place(report).capitalize(), summary or "done")
        hooks = [c.on_validation for c in self._callbacks if report.validation]
        hooks += [c.on_epoch for c in self._callbacks if report.ends_epoch]
        answers = [hook(self._trainer, report) for hook in hooks]
        self._stopped |= any(answers)

    def _report(self, loss: float) -> Report:
        progress = self._progress
        counts = progress.batches, self._total_batches
        return Report(
            self._state.steps, progress.epoch + 1, loss, progress.rate, *counts, ends_epoch=False
        )

    def _end(self, callback: Callback) -> None:
        history = self._progress.history
        is_between_epochs = history and not self._progress.position
        report = history[-1] if is_between_epochs else self._report(self._engine.outcome.loss)
        callback.on_end(self._trainer, report)

    def _save_if_due(self, steps_before: int) -> None:
        every, steps = self._options.checkpoint_every, self._state.steps
        if every and steps != steps_before and steps % every == 0:
            self._save()

    def _save(self) -> None:
        if self._options.checkpoint is not None:
            self._trainer.save_checkpoint(self._options.checkpoint)


def _place(report: Report) -> str:
    return f"epoch {report.epoch}" if report.ends_epoch else f"step {report.step}"
