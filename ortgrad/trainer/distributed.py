"""Data-parallel training on torch.distributed. docs/distributed.md describes it.

Every rank holds the whole state and makes the same update, from the same averaged gradients,
unless `sharded` divides both.

Each transfer of tensors follows a `barrier`, whose message always has the same length. So
ranks that are out of step get an error, where the transfer itself would crash or mix up data.
"""

import atexit
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_count
from ortgrad.data import Field
from ortgrad.data.batch import row_count
from ortgrad.model.fingerprint import fingerprint
from ortgrad.runtime import (
    Buffer,
    Device,
    Providers,
    SessionOptions,
    choose_device,
)
from ortgrad.sessions import available_cores
from ortgrad.trainer.process_group import Distribution, ProcessGroup
from ortgrad.trainer.state import State
from ortgrad.trainer.updater import RowBuffers

try:
    import torch
    import torch.distributed as dist
    from torch.utils.dlpack import from_dlpack
except ImportError as error:
    raise OrtgradError(
        'Distributed training needs PyTorch. Install it with: pip install "ortgrad[distributed]"'
    ) from error

# PyTorch has renamed these two, and warns of the older names.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

_BUCKET_ELEMENTS = 1 << 22
_MESSAGE_LENGTH = 32
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def local_options(
    options: SessionOptions, device: str, providers: Providers | None, tf32: bool
) -> SessionOptions:
    """Each rank on a machine takes a GPU of its own and a share of the cores, unless told which."""
    chosen, threads = options.device, options.threads
    if chosen.kind == "cuda" and device in ("auto", "cuda") and "LOCAL_RANK" in os.environ:
        chosen = choose_device(f"cuda:{os.environ['LOCAL_RANK']}", providers=providers, tf32=tf32)
    if threads is None:
        threads = max(available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    return replace(options, device=chosen, threads=threads)


class TorchGroup(ProcessGroup):
    """All processes of the job. Numbers travel by Gloo, and buffers on a GPU by NCCL."""

    def __init__(self, device: Device, timeout: int) -> None:
        check_count("rank_timeout", timeout)
        self._timeout, limit = timeout, timedelta(seconds=timeout)
        self._is_cuda, self._index = device.kind == "cuda", device.index
        self._process = os.getpid()
        if self._is_cuda and not (dist.is_nccl_available() and torch.cuda.is_available()):
            raise OrtgradError(
                "Distributed training on CUDA needs a PyTorch with CUDA and NCCL. Install one, "
                'or use device="cpu".'
            )
        if not dist.is_initialized():
            _join(limit)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        with self._talking():
            # Groups of our own keep our time limit, and stay clear of the user's messages.
            self._host = self._device = dist.new_group(backend="gloo", timeout=limit)
            if self._is_cuda:
                torch.cuda.set_device(device.index)
                self._device = dist.new_group(backend="nccl", timeout=limit)

    def barrier(self, place: str, *numbers: float) -> Sequence[Sequence[float]]:
        table = np.zeros((_MESSAGE_LENGTH, self.size))
        table[: 1 + len(numbers), self.rank] = zlib.crc32(place.encode()), *numbers
        places, *columns = self._summed(table)[: 1 + len(numbers)].tolist()
        if others := [rank for rank, code in enumerate(places) if code != places[self.rank]]:
            raise OrtgradError(
                f"The ranks disagree: rank {self.rank} is at {place}, and rank {others[0]} is not. "
                "Make the same calls on every rank, with the same model, options and data, and "
                "keep the checkpoint where all can read it."
            )
        return list(columns)

    def concatenate(self, table: Array) -> Array:
        counts, widths = self.barrier("joining the ranks' rows", *table.shape)
        joined = np.zeros((int(sum(counts)), int(max(widths))), table.dtype)
        joined[int(sum(counts[: self.rank])) :][: len(table), : table.shape[1]] = table
        return self._summed(joined)

    def union(self, indices: Array) -> Array:
        """The sorted indices that any rank has."""
        return np.unique(self.concatenate(indices.astype(np.int64)[:, None]))

    def average(self, buffer: Buffer, share: float | None) -> None:
        """In place, the sum of each rank's buffer times its share. With None, it is not read."""
        with self._sharing(buffer) as tensor:
            dist.all_reduce(_scaled(tensor, share), group=self._device)

    def reduce_scatter(self, buffer: Buffer, share: float | None) -> None:
        """As `average`, but only this rank's equal part of the buffer gets the result."""
        with self._sharing(buffer) as tensor:
            for bucket in self._buckets(_scaled(tensor, share)):
                _reduce_scatter(bucket[self.rank], bucket.flatten(), group=self._device)

    def all_gather(self, buffer: Buffer) -> None:
        """Fill each equal part of the buffer from the rank that it belongs to."""
        with self._sharing(buffer) as tensor:
            for bucket in self._buckets(tensor):
                gathered = bucket.new_empty(bucket.numel())
                _all_gather(gathered, bucket[self.rank], group=self._device)
                bucket.copy_(gathered.view_as(bucket))

    def _buckets(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        """Views with a row for each rank. Gloo copies what it is given, so that is kept small."""
        return tensor.view(self.size, -1).tensor_split(
            tensor.numel() // _BUCKET_ELEMENTS + 1, dim=1
        )

    def broadcast(self, buffer: Buffer) -> None:
        with self._sharing(buffer) as tensor:
            dist.broadcast(tensor, 0, group=self._device)

    def close(self) -> None:
        if os.getpid() != self._process:
            return  # the connections are the parent's
        if dist.is_initialized():
            for group in {self._host, self._device}:
                dist.destroy_process_group(group)
        del self._host, self._device  # closes the connections, so that nobody waits for us

    def _summed(self, array: Array) -> Array:
        with self._talking():
            dist.all_reduce(torch.from_numpy(array), group=self._host)
        return array

    @contextmanager
    def _sharing(self, buffer: Buffer) -> Iterator[torch.Tensor]:
        with self._talking():
            yield from_dlpack(buffer)
            if self._is_cuda:  # the runtime's stream does not wait for PyTorch's
                torch.cuda.synchronize(self._index)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise OrtgradError(
                "A forked process cannot speak for its parent's rank. Use a distributed trainer "
                "only in the process that made it."
            )
        try:
            yield
        except RuntimeError as error:
            raise OrtgradError(
                f"Rank {self.rank} lost contact with another rank, which has ended or was silent "
                f"for {self._timeout} s (rank_timeout). See that rank's output, and start all "
                "ranks again with resume to go on from the last checkpoint."
            ) from error


def _scaled(tensor: torch.Tensor, share: float | None) -> torch.Tensor:
    return tensor.zero_() if share is None else tensor.mul_(share)


def _join(limit: timedelta) -> None:
    if missing := [name for name in _LAUNCH_VARIABLES if name not in os.environ]:
        raise OrtgradError(
            f"Distributed training needs a launcher, and {', '.join(missing)} is not set. Start "
            "the program with torchrun, or call torch.distributed.init_process_group first."
        )
    try:
        dist.init_process_group("gloo", timeout=limit)
    except (RuntimeError, ValueError) as error:
        raise OrtgradError(
            f"The ranks could not meet: {str(error).splitlines()[0]} See that all have started, "
            "and check MASTER_ADDR and MASTER_PORT."
        ) from error
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


class DataParallel(Distribution):
    """After `reduce`, every rank holds the loss and the gradients of all ranks' rows together.

    All that follows works element by element, and so gives every rank the same bits. The one sum
    among it, the norm that clipping divides by, is taken from rank 0.
    """

    group: TorchGroup

    def __init__(self, group: TorchGroup, fields: Sequence[Field]) -> None:
        self.group, self._fields = group, fields

    def start(self, state: State) -> None:
        self._state = state
        group, step, task = self.group, state.step, state.step.task
        shapes = {name: entry.shape for name, entry in state.layout.saved.items()}
        model = f"{fingerprint(task.model, task.state)}{shapes}{state.dtype}{[*step.sparse]}"
        halves = divmod(state.seed, 1 << 32)  # a float64 cannot hold a whole one
        high, low = group.barrier(
            f"a new trainer (model and state {zlib.crc32(model.encode()):08x}, "
            f"accumulate {step.accumulate}, shard {self.is_sharded}, on {state.device.kind})",
            *halves,
        )
        state.seed = int(high[0]) << 32 | int(low[0])
        for buffer in state.buffers.values():
            group.broadcast(buffer)

    def agreement_on_norm(self) -> Callable[[float], float] | None:
        """A GPU sums with atomics, so equal gradients give norms that differ in their last bits."""
        if not self._state.step.optimizer.clip_norm:
            return None
        return lambda own: self.group.barrier("the gradients' norm", own)[0][0]

    def has_work(self, batch: Mapping[str, Any]) -> bool:
        return self._row_count(batch) > 0

    def reduce(self, batch: Mapping[str, Any], sparse: RowBuffers) -> RowBuffers:
        state, group, rows = self._state, self.group, self._row_count(batch)
        loss, weight = (state.loss.item(), state.weight.item()) if rows else (0.0, 0.0)
        place = f"step {state.steps} with the learning rate {state.learning_rate}"
        all_rows, total, loss_sum = map(sum, group.barrier(place, rows, weight, loss * weight))
        divisor = total or math.inf  # where no target counts, the loss and the gradients are zero
        state.loss.copy_from(np.array(loss_sum / divisor))
        state.weight.copy_from(np.array(total))
        share = weight / divisor if rows else None
        if state.step.dense:
            self._reduce_dense(share)
        joint = {name: self._average_rows(name, sparse, share) for name in state.step.sparse}
        if state.statistics.next:
            group.average(state.statistics.flat, rows / all_rows if rows else None)
        return joint

    def _reduce_dense(self, share: float | None) -> None:
        self.group.average(self._state.dense, share)

    def _row_count(self, batch: Mapping[str, Any]) -> int:
        return int(batch.get(self._state.step.task.rows_name, row_count(batch, self._fields)))

    def _average_rows(
        self, name: str, sparse: RowBuffers, share: float | None
    ) -> tuple[Buffer, Buffer]:
        """Only the rows that some rank has read travel."""
        state = self._state
        own = np.zeros(0, np.int64) if share is None else sparse[name][0].numpy()
        union = self.group.union(own)
        values = Buffer.zeros(
            [len(union), *state.buffers[name].shape[1:]], state.dtype, state.device
        )
        if len(own):
            places = torch.from_numpy(np.searchsorted(union, own))
            from_dlpack(values)[places] = from_dlpack(sparse[name][1])
        self.group.average(values, share)
        return Buffer.from_numpy(union, state.device), values
