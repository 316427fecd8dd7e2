"""Data-parallel training in which each rank keeps, and updates with, a part of the state."""

from collections.abc import Sequence

from gradient_builders.core import Array
from ortgrad.trainer.distributed import DataParallel
from ortgrad.trainer.state import State
from ortgrad.trainer.updater import Updater


class Sharded(DataParallel):
    """After `reduce`, only a rank's own shard of the dense gradients is the joint one.

    The rank updates that shard of the weights, and all then gather the new weights. Whatever is
    gathered passes through the buffer of the gradients, which have been spent by then.
    """

    is_sharded = True

    def complete_gradients(self) -> None:
        self._gather("gathering the gradients", [])

    def share_weights(self) -> None:
        state, shard = self._state, self._state.shard
        self._gather(f"the end of step {state.steps}", shard.weights)
        for name in shard.weights:
            weights = state.flat[name]
            weights.copy_from(self._updater.dense.view(weights.shape, shard.starts[name]))

    def gather_state(self) -> dict[str, Array]:
        state, shard, whole = self._state, self._state.shard, {}
        for buffer in shard.divided:
            self._gather("save_checkpoint", [buffer])
            for name, entry in state.layout.saved.items():
                if entry.buffer == buffer and self.group.rank == 0:
                    start = shard.starts[buffer] + entry.offset
                    whole[name] = self._updater.dense.view(entry.shape, start).numpy()
        return whole

    def _join_norms(self, state: State, updater: Updater) -> None:
        """Always, since the norm is also what tells that a gradient is not finite."""
        if state.shard.ranks == 1:
            return super()._join_norms(state, updater)
        return updater.share_norm(lambda own: sum(self.group.barrier("the shards' norms", own)[0]))

    def _reduce_dense(self, share: float | None) -> None:
        self.group.reduce_scatter(self._updater.dense, share)

    def _gather(self, place: str, buffers: Sequence[str]) -> None:
        for name in buffers:
            self._state.own_gradients(name).copy_from(self._state.own(name))
        self.group.barrier(place)
        self.group.all_gather(self._updater.dense)
