"""Working with sequences. The gradient of a sequence is the sequence of its elements' gradients."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from gradient_builders.core.control import cond, loop
from gradient_builders.core.ops import full, op, zeros_like
from gradient_builders.core.spec import DataType
from gradient_builders.core.tensor import Tensor


def empty(dtype: DataType) -> Tensor:
    return op.SequenceEmpty(dtype=int(dtype))


def extended(
    sequences: Sequence[Tensor], count: Tensor, elements: Callable[[Tensor], Sequence[Tensor]]
) -> tuple[Tensor, ...]:
    """`sequences`, each followed by its part of `elements(i)` for every i below `count`."""

    def append(index: Tensor, going: Tensor, *so_far: Tensor) -> list[Tensor]:
        return [going, *map(op.SequenceInsert, so_far, elements(index))]

    return loop(append, count, None, sequences)


def mapped(function: Callable[..., Tensor], *sequences: Tensor) -> Tensor:
    """`function` of the elements at each position. It keeps their type."""
    return extended(
        [empty(sequences[0].dtype)],
        op.SequenceLength(sequences[0]),
        lambda index: [function(*(op.SequenceAt(sequence, index) for sequence in sequences))],
    )[0]


def plus(a: Tensor, b: Tensor) -> Tensor:
    """The sum of two tensors, or of two sequences."""
    return mapped(op.Add, a, b) if a.spec.kind == "sequence" else a + b


def zero(x: Tensor) -> Tensor:
    """The zero gradient of a tensor, a sequence or an optional tensor."""
    if x.spec.kind == "other":
        present = op.OptionalHasElement(x)
        return cond(present, lambda: [zeros_like(op.OptionalGetElement(x))], lambda: [filler(x)])[0]
    return mapped(zeros_like, x) if x.spec.kind == "sequence" else zeros_like(x)


def filler(x: Tensor) -> Tensor:
    """What a branch gives in place of an `x` that nothing will read. It keeps the fixed sizes."""
    if x.spec.kind == "sequence":
        return empty(x.dtype)
    shape = x.shape if x.has_rank else [0]
    return full([size if isinstance(size, int) else 0 for size in shape], 0, x.dtype)


def as_sequence(optional: Tensor) -> Tensor:
    """A sequence of one element or none."""
    return cond(
        op.OptionalHasElement(optional),
        lambda: [op.SequenceConstruct(op.OptionalGetElement(optional))],
        lambda: [empty(optional.dtype)],
    )[0]


def as_optional(sequence: Tensor) -> Tensor:
    kind = ir.AttrTypeProto("type", ir.TypeAndShape(ir.TensorType(sequence.dtype), None))
    return cond(
        op.SequenceLength(sequence) > 0,
        lambda: [op.Optional(op.SequenceAt(sequence, 0))],
        lambda: [op.Optional(type=kind)],
    )[0]
