"""The processes that train one model together. Here, one on its own; `distributed` has several."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradient_builders.core import Array
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.buckets import Buckets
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
    buckets: Buckets | None = None

    def __init__(self) -> None:
        self.group = ProcessGroup()

    def plan(self, state: State, backend: Backend) -> None:
        """Choose the `buckets` of a new state, before its graphs are built."""

    def start(self, state: State) -> None:
        """Make the ranks agree on a new state."""

    def agreement_on_norm(self) -> Callable[[float], float] | None:
        """From this rank's squared norm to the one that all go on with, if they could differ."""
        return None

    def combined(self, batch: Mapping[str, Any], passes: Callable[[], RowBuffers]) -> RowBuffers:
        """Run the `passes` over a batch, and combine the ranks' results in place.

        Both return sparse gradients: this rank's own, and the joint ones.
        """
        return passes()

    def complete_gradients(self) -> None:
        """After `combined`, give every rank all of the joint dense gradients."""

    def share_weights(self) -> None:
        """After an update, give every rank all of the new weights."""

    def gather_state(self) -> dict[str, Array]:
        """On rank 0, the tensors that the ranks divide among them. All ranks must ask."""
        return {}
