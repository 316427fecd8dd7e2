"""How far a run has come, and what it tells those who watch it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile


@dataclass(frozen=True, slots=True)
class Report:
    """The state of a run after a batch, a validation or an epoch.

    Attributes:
        step: The updates that the trainer has made.
        epoch: The one in progress or just finished, counting from 1.
        loss: The batch's, or the mean over the epoch so far. NaN in a private run.
        learning_rate: Of the last update, after the schedule.
        batches: Those that this run has done, out of `total_batches` if that is known.
        validation: The loss and the metrics on the validation data, if it has just been evaluated.
        ends_epoch: False after a batch, and after a validation within an epoch.
        reward: Under GRPO, the mean of the batch's answers, or of the epoch's batches so far.
    """

    step: int
    epoch: int
    loss: float
    learning_rate: float
    batches: int
    total_batches: int | None
    validation: dict[str, float] = field(default_factory=dict)
    ends_epoch: bool = True
    reward: float | None = None

    def numbers(self) -> dict[str, float]:
        held_out = {f"validation_{name}": value for name, value in self.validation.items()}
        own = {} if math.isnan(self.loss) else {"loss": self.loss}
        own |= {} if self.reward is None else {"reward": self.reward}
        return {**own, "learning_rate": self.learning_rate, **held_out}


@dataclass
class Progress:
    """One run of `fit`, which may be spread over several processes. It is saved as JSON."""

    first_epoch: int = 0
    first_step: int = 0
    epoch: int = 0  # those that the trainer has finished, which decides the order of the data
    position: int = 0  # rows of this epoch that are done
    rows: int | None = None  # in the data
    batch_size: int | None = None  # with the tokens, what this epoch's order was made for
    batch_tokens: int | None = None
    batches: int = 0
    finished: bool = True
    rate: float = 0.0  # the learning rate of the last batch

    # Of this epoch so far.
    loss_sum: float = 0.0
    weight_sum: float = 0.0
    reward_sum: float = 0.0
    rewarded: int = 0  # batches
    taken: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0

    best_epoch: int = 0
    best_step: int | None = None
    history: list[Report] = field(default_factory=list)

    @property
    def best(self) -> Report | None:
        return next(filter(self._is_best, self._validations()), None)

    @property
    def since_best(self) -> int:
        """How many validations have not done better."""
        return len(list(takewhile(lambda report: not self._is_best(report), self._validations())))

    @property
    def validated_step(self) -> int:
        return next((report.step for report in self._validations()), self.first_step)

    @property
    def mean_loss(self) -> float:
        return self.loss_sum / (self.weight_sum or math.nan)

    @property
    def mean_reward(self) -> float | None:
        return self.reward_sum / self.rewarded if self.rewarded else None

    def _validations(self) -> Iterator[Report]:
        """The latest first."""
        return (report for report in reversed(self.history) if report.validation)

    def _is_best(self, report: Report) -> bool:
        return (report.epoch, report.step) == (self.best_epoch, self.best_step)

    def without_losses(self) -> "Progress":
        """What a private run may save: nothing that was measured on the training data."""
        history = [replace(report, loss=math.nan) for report in self.history]
        unmeasured = replace(self, loss_sum=0.0, weight_sum=0.0, history=history)
        return replace(unmeasured, taken=self.taken + self.skipped, skipped=0, skipped_in_a_row=0)

    def next_epoch(self) -> None:
        self.epoch += 1
        self.position = self.taken = self.skipped = self.rewarded = 0
        self.loss_sum = self.weight_sum = self.reward_sum = 0.0
