"""The processes that train one model together. Here, one on its own; `distributed` has several."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradient_builders.core import Array
from ortgrad.trainer.state import State
from ortgrad.trainer.updater import RowBuffers


class ProcessGroup:
    """Who takes part. `rank` is this process's number, from 0 to below `size`."""

    rank, size = 0, 1

    def barrier(self, place: str, *numbers: float) -> Sequence[Sequence[float]]:
        """Wait until all have come to the same place. For each number, every rank's value."""
        return [(number,) for number in numbers]

    def concatenate(self, table: Array) -> Array:
        """The rows of every rank's matrix of float64, in the order of the ranks."""
        return table

    def close(self) -> None:
        return


class Distribution:
    """How a group shares the work of a step. An `Engine` is given one."""

    is_sharded = False

    def __init__(self) -> None:
        self.group = ProcessGroup()

    def start(self, state: State) -> None:
        """Make the ranks agree on a new state."""

    def agreement_on_norm(self) -> Callable[[float], float] | None:
        """From this rank's squared norm to the one that all go on with, if they could differ."""
        return None

    def has_work(self, batch: Mapping[str, Any]) -> bool:
        return True

    def reduce(self, batch: Mapping[str, Any], sparse: RowBuffers) -> RowBuffers:
        """Combine the ranks' results of a batch, in place. Returns the joint sparse gradients."""
        return sparse

    def complete_gradients(self) -> None:
        """After `reduce`, give every rank all of the joint dense gradients."""

    def share_weights(self) -> None:
        """After an update, give every rank all of the new weights."""

    def gather_state(self) -> dict[str, Array]:
        """On rank 0, the tensors that the ranks divide among them. All ranks must ask."""
        return {}
