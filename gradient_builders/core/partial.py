"""Gradients that are zero outside a part of their tensor, kept in that form while they can be."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

from gradient_builders.core.ops import full, op, zeros_like
from gradient_builders.core.sequences import plus
from gradient_builders.core.spec import DataType
from gradient_builders.core.tensor import Tensor


class Partial(ABC):
    """A rule may return one of these in place of a tensor."""

    @classmethod
    @abstractmethod
    def add(cls, like: Tensor, parts: Sequence[Self], dense: Tensor | None) -> Tensor:
        """The sum of `parts` and `dense`, as a whole gradient of `like`."""


@dataclass(frozen=True)
class Piece(Partial):
    """A gradient for positions `start` to `stop` of an axis whose size is fixed."""

    values: Tensor
    axis: int
    start: int
    stop: int

    @classmethod
    def add(cls, like: Tensor, parts: Sequence[Self], dense: Tensor | None) -> Tensor:
        layers: list[list[Piece]] = []  # each holds pieces that do not overlap, in order
        for piece in sorted(parts, key=lambda piece: (piece.start, piece.stop)):
            fitting = (
                layer
                for layer in layers
                if layer[-1].axis == piece.axis and layer[-1].stop <= piece.start
            )
            if (layer := next(fitting, None)) is None:
                layers.append([piece])
            else:
                layer.append(piece)
        terms = [_joined(like, layer) for layer in layers]
        return reduce(Tensor.__add__, terms if dense is None else [dense, *terms])


def _joined(like: Tensor, pieces: list[Piece]) -> Tensor:
    axis, blocks, position = pieces[0].axis, [], 0

    def fill(stop: int) -> None:
        if stop > position:
            sizes = like.sizes
            sizes[axis] = stop - position
            blocks.append(full(sizes, 0, like.dtype))

    for piece in pieces:
        fill(piece.start)
        blocks.append(piece.values)
        position = piece.stop
    size = like.shape[axis]
    assert isinstance(size, int)
    fill(size)
    return op.Concat(*blocks, axis=axis) if len(blocks) > 1 else blocks[0]


@dataclass(frozen=True)
class SparseRows(Partial):
    """A gradient for some rows. `indices` is an int64 vector; they may repeat or be negative."""

    indices: Tensor
    values: Tensor

    @staticmethod
    def join(parts: Sequence["SparseRows"]) -> "SparseRows":
        if len(parts) == 1:
            return parts[0]
        return SparseRows(
            op.Concat(*(part.indices for part in parts), axis=0),
            op.Concat(*(part.values for part in parts), axis=0),
        )

    @classmethod
    def add(cls, like: Tensor, parts: Sequence[Self], dense: Tensor | None) -> Tensor:
        rows = cls.join(parts)
        return add_at(zeros_like(like) if dense is None else dense, rows.indices, rows.values, 0)


def add_at(total: Tensor, indices: Tensor, values: Tensor, axis: int) -> Tensor:
    """Add the slices of `values` along `axis` to the slices of `total` that a vector names."""
    spread = indices.unsqueeze([i for i in range(total.rank) if i != axis % total.rank])
    return scatter_add(total, spread.expand_like(values), values, axis)


def scatter_add(total: Tensor, indices: Tensor, values: Tensor, axis: int) -> Tensor:
    # Not ScatterND: on two threads it loses updates where indices repeat.
    # No kernel on the CPU adds half-precision numbers.
    wide = DataType.DOUBLE if total.dtype == DataType.DOUBLE else DataType.FLOAT
    added = op.ScatterElements(
        total.cast(wide), indices, values.cast(wide), axis=axis, reduction="add"
    )
    return added.cast(total.dtype)


def add_all(like: Tensor, contributions: Sequence[Tensor | Partial]) -> Tensor:
    """The sum of one or more contributions to the gradient of `like`."""
    total: Tensor | None = None
    groups: defaultdict[type[Partial], list[Partial]] = defaultdict(list)
    for contribution in contributions:
        if isinstance(contribution, Tensor):
            total = contribution if total is None else plus(total, contribution)
        else:
            groups[type(contribution)].append(contribution)
    for kind, parts in groups.items():
        total = kind.add(like, parts, total)
    assert total is not None
    return total
