"""Data-parallel training in which each rank keeps, and updates with, a part of the state."""

from collections.abc import Callable, Sequence

from gradient_builders.core import Array
from ortgrad.trainer.buckets import Bucket
from ortgrad.trainer.distributed import DataParallel


class Sharded(DataParallel):
    """After `combined`, only a rank's own shard of the dense gradients is the joint one.

    The rank updates that shard of the weights and averages, and all then gather those. Whatever is
    gathered passes through the buffer of the gradients, which have been spent by then.
    """

    is_sharded = True

    def complete_gradients(self) -> None:
        self._gather("gathering the gradients", [])

    def share_weights(self) -> None:
        state, shard = self._state, self._state.shard
        for buffers in shard.replicated:
            self._gather(f"the end of step {state.steps}", buffers)
            for name in buffers:
                whole = state.flat[name]
                whole.copy_from(state.dense.view(whole.shape, shard.starts[name]))

    def gather_state(self) -> dict[str, Array]:
        state, shard, whole = self._state, self._state.shard, {}
        for buffer in shard.divided:
            self._gather("save_checkpoint", [buffer])
            for name, entry in state.layout.saved.items():
                if entry.buffer == buffer and self.group.rank == 0:
                    start = shard.starts[buffer] + entry.offset
                    whole[name] = state.dense.view(entry.shape, start).numpy()
        return whole

    def agreement_on_norm(self) -> Callable[[float], float] | None:
        """Always, since the norm is also what tells that a gradient is not finite."""
        if self._state.shard.ranks == 1:
            return super().agreement_on_norm()
        return lambda own: sum(self.group.barrier("the shards' norms", own)[0])

    def _reduce_bucket(self, bucket: Bucket, share: float | None) -> None:
        size = self._state.shard.span.size
        for rank in range(self.group.size):
            start = max(bucket.start, rank * size)
            stop = min(bucket.start + bucket.size, (rank + 1) * size)
            if start < stop:
                self.group.average_for(rank, self._state.dense.view([stop - start], start), share)

    def _gather(self, place: str, buffers: Sequence[str]) -> None:
        for name in buffers:
            self._state.own_gradients(name).copy_from(self._state.own(name))
        self.group.barrier(place)
        self.group.all_gather(self._state.dense)
