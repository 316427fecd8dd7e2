"""Sequences and optional values, where lowerings could not do away with them."""

from gradient_builders.core import Context, Tensor, gradient, loop, op, scalar, zeros_like
from gradient_builders.core.sequences import mapped, zero
from gradient_builders.errors import OrtgradError


@gradient("Optional", "OptionalGetElement")
def optional(ctx: Context, dy: Tensor) -> Tensor:
    """The gradient of an optional value is that of the tensor in it."""
    if any(x.spec.kind == "sequence" for x in ctx.inputs):
        raise OrtgradError("It wraps a sequence. Export the model with a plain sequence instead.")
    return dy


@gradient("SequenceConstruct")
def construct(ctx: Context, dy: Tensor) -> list[Tensor]:
    return [op.SequenceAt(dy, i) for i in range(len(ctx.inputs))]


@gradient("SequenceAt", wrt=[0])
def at(ctx: Context, dy: Tensor) -> Tensor:
    sequence, position = ctx.inputs
    position = _from_start(position, sequence)
    return op.SequenceInsert(op.SequenceErase(zero(sequence), position), dy, position)


@gradient("SequenceInsert", wrt=[0, 1])
def insert(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    given = ctx.optional(2)
    position = -1 if given is None else _from_start(given, ctx.inputs[0])
    return op.SequenceErase(dy, position), op.SequenceAt(dy, position)


@gradient("SequenceErase", wrt=[0])
def erase(ctx: Context, dy: Tensor) -> Tensor:
    sequence, given = ctx.inputs[0], ctx.optional(1)
    position = op.SequenceLength(dy) if given is None else _from_start(given, sequence)
    return op.SequenceInsert(dy, zeros_like(op.SequenceAt(sequence, position)), position)


@gradient("SplitToSequence", wrt=[0])
def split(ctx: Context, dy: Tensor, *, axis: int, keepdims: int) -> Tensor:
    x = ctx.inputs[0]
    if not keepdims and ctx.optional(1) is None:
        dy = mapped(lambda piece: piece.unsqueeze(axis), dy)
    # An empty axis gives an empty sequence, which cannot be joined on its own.
    return op.ConcatFromSequence(op.SequenceInsert(dy, zeros_like(x.slice(axis, 0, 0))), axis=axis)


@gradient("ConcatFromSequence")
def concat(ctx: Context, dy: Tensor, *, axis: int, new_axis: int) -> Tensor:
    if new_axis:
        return op.SplitToSequence(dy, axis=axis, keepdims=0)
    (sequence,) = ctx.inputs

    def measure(index: Tensor, going: Tensor) -> list[Tensor]:
        return [going, op.Gather(op.Shape(op.SequenceAt(sequence, index)), axis)]

    (sizes,) = loop(measure, op.SequenceLength(sequence), None, [])
    return op.SplitToSequence(dy, sizes, axis=axis)


def _from_start(position: Tensor, sequence: Tensor) -> Tensor:
    """`position`, never negative, so that it stays right when the length changes."""
    if position.value is not None and position.value.item() >= 0:
        return position
    length = op.SequenceLength(sequence)
    position = scalar(position)
    return op.Where(position < 0, position + length, position)
