"""Data-parallel training on torch.distributed. docs/distributed.md describes it.

Every rank holds the whole state and makes the same update, from the same averaged gradients,
unless `sharded` divides both.

The transfers of each call follow a `barrier`, whose message always has the same length. So
ranks that are out of step get an error, where the transfer itself would crash or mix up data.
"""

import atexit
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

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
from ortgrad.runtime.failures import reason, with_remedy
from ortgrad.sessions import available_cores
from ortgrad.trainer import buckets
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.buckets import Bucket, Buckets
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

# PyTorch has renamed it, and warns of the older name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

# How Gloo, NCCL and the store say that a peer is gone or silent.
_LOST_CONTACT = re.compile(
    "connection (closed|reset|refused)|closed by peer|broken pipe|socket.* closed|read error"
    "|remote process exited|(?<!launch )timed out|timeout",
    re.IGNORECASE,
)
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

    def average_for(self, rank: int, buffer: Buffer, share: float | None) -> None:
        """As `average`, but only one rank gets the result. The others' buffers are spoilt."""
        with self._sharing(buffer) as tensor:
            dist.reduce(_scaled(tensor, share), rank, group=self._device)

    def all_gather(self, buffer: Buffer) -> None:
        """Fill each equal part of the buffer from the rank that it belongs to."""
        with self._sharing(buffer) as tensor:
            for piece in self._pieces(tensor):
                gathered = piece.new_empty(piece.numel())
                _all_gather(gathered, piece[self.rank], group=self._device)
                piece.copy_(gathered.view_as(piece))

    def _pieces(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        """Views with a row for each rank. Gloo copies what it is given, so that is kept small."""
        count = tensor.numel() // buckets.BUCKET_ELEMENTS + 1
        return tensor.view(self.size, -1).tensor_split(count, dim=1)

    def broadcast(self, buffer: Buffer) -> None:
        with self._sharing(buffer) as tensor:
            dist.broadcast(tensor, 0, group=self._device)

    def refuse_fork(self) -> None:
        if os.getpid() != self._process:
            raise OrtgradError(
                "A forked process cannot speak for its parent's rank. Use a distributed trainer "
                "only in the process that made it."
            )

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
            # The runtime's stream does not wait for PyTorch's, and may still be making buckets.
            if self._is_cuda:
                torch.cuda.current_stream(self._index).synchronize()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        self.refuse_fork()
        try:
            yield
        except RuntimeError as error:
            if not _LOST_CONTACT.search(text := reason(error)):
                raise OrtgradError(
                    f"Rank {self.rank} failed in an exchange with the others: {with_remedy(text)}"
                ) from error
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


class _Totals(NamedTuple):
    """Of all ranks' shares of a batch."""

    rows: float
    weight: float
    loss: float
    share: float | None  # of the weight, that is this rank's. None if it has no rows


class DataParallel(Distribution):
    """After `combined`, every rank holds the loss and the gradients of all ranks' rows together.

    All that follows works element by element, and so gives every rank the same bits. The one sum
    among it, the norm that clipping divides by, is taken from rank 0.
    """

    group: TorchGroup
    buckets: Buckets

    def __init__(self, group: TorchGroup, fields: Sequence[Field]) -> None:
        self.group, self._fields = group, fields

    def plan(self, state: State, backend: Backend) -> None:
        self._state, self.buckets = state, Buckets(state, backend)

    def start(self, state: State) -> None:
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

    def combined(self, batch: Mapping[str, Any], passes: Callable[[], RowBuffers]) -> RowBuffers:
        state, group, rows = self._state, self.group, self._row_count(batch)
        group.refuse_fork()  # before the passes, whose signals would reach the parent
        sparse: RowBuffers = {}
        self._totals: _Totals | None = None
        try:
            if rows:
                sparse = self.buckets.overlap(passes, partial(self._reduce_dense, rows))
            else:
                self._reduce_dense(0, 0.0, 0.0, iter(self.buckets.order))
        except Exception:
            if self._totals:  # the others have summed what this rank never finished
                with suppress(OrtgradError):
                    self._compare_endings(has_failed=True)
            raise
        self._compare_endings(has_failed=False)
        totals = self._totals
        assert totals
        state.loss.copy_from(np.array(totals.loss))
        state.weight.copy_from(np.array(totals.weight))
        joint = {name: self._average_rows(name, sparse, totals.share) for name in state.step.sparse}
        if state.statistics.next:
            group.average(state.statistics.flat, rows / totals.rows if rows else None)
        return joint

    def _reduce_dense(
        self, rows: int, loss: float, weight: float, arriving: Iterator[Bucket]
    ) -> None:
        state = self._state
        place = f"step {state.steps} with the learning rate {state.learning_rate}"
        all_rows, total, loss_sum = map(sum, self.group.barrier(place, rows, weight, loss * weight))
        divisor = total or math.inf  # where no target counts, the loss and the gradients are zero
        share = weight / divisor if rows else None
        for bucket in arriving:
            self._reduce_bucket(bucket, share)
        self._totals = _Totals(all_rows, total, loss_sum / divisor, share)

    def _reduce_bucket(self, bucket: Bucket, share: float | None) -> None:
        self.group.average(self._state.dense.view([bucket.size], bucket.start), share)

    def _compare_endings(self, *, has_failed: bool) -> None:
        """A single bucket leaves a rank only after its passes, and so needs no such check."""
        if len(self.buckets.order) > 1:
            (failures,) = self.group.barrier("the end of the backward pass", has_failed)
            if any(failures):
                raise OrtgradError(
                    f"The backward pass of rank {failures.index(1)} failed, so no rank has taken "
                    "this step. See that rank's error."
                )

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
