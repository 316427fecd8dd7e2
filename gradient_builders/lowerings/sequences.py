"""Saying with tensors what exporters say with sequences and optional values.

This is done as the model is read, so that shapes are known from there on. What is left has rules.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gradient_builders.core import (
    Body,
    Node,
    NodeContext,
    Tensor,
    constant,
    dims,
    loop,
    lowering,
    op,
    replay,
    scalar,
    topological,
    vector,
)
from gradient_builders.core.node import producer, source
from gradient_builders.core.pullback import outer_sizes
from gradient_builders.core.sequences import empty, extended

_MOST_LISTED = 256  # a node with more outputs than this is slower than the sequence


def _maker(x: Tensor, *op_types: str) -> Node | None:
    return producer(source(x), *op_types)


def _elements(sequence: Tensor) -> list[Tensor] | None:
    node = _maker(sequence, "SequenceConstruct", "SequenceEmpty")
    return None if node is None else [x for x in node.inputs if x is not None]


def _listed(elements: Sequence[Tensor], like: Tensor) -> Tensor:
    return op.SequenceConstruct(*elements) if elements else empty(like.dtype)


def _index(position: Tensor | None, default: int, length: int, room: int = 0) -> int | None:
    """A position from the start, if it is known and in range."""
    if position is not None and position.value is None:
        return None
    index = default if position is None or position.value is None else int(position.value.item())
    return (index + length if index < 0 else index) if -length <= index < length + room else None


def _unbound(sequence: Tensor) -> tuple[Tensor, int, int] | None:
    """The tensor whose slices `sequence` holds, the axis, and whether they keep that axis."""
    node = _maker(sequence, "SplitToSequence")
    if node is None or len(node.inputs) > 1 or (x := node.inputs[0]) is None:
        return None
    return x, node.attr("axis"), node.attr("keepdims")


@lowering("SplitToSequence", when="read")
def split(
    _: NodeContext, x: Tensor, sizes: Tensor | None = None, *, axis: int, keepdims: int
) -> Tensor | None:
    if sizes is None:
        return None  # its readers gather from `x`
    # PyTorch's unbind. Against the specification, the runtime drops the axis of these slices.
    if not keepdims and sizes.rank == 0:
        return op.SplitToSequence(x, axis=axis, keepdims=0)
    if not sizes.has_rank:
        return None
    if sizes.rank == 0:
        length = x.size(axis)
        if sizes.value is None or not isinstance(length, int) or (each := sizes.value.item()) < 1:
            return None
        sizes = constant([min(each, length - start) for start in range(0, length, each)])
    count = sizes.shape[0]
    if not isinstance(count, int) or not 0 < count <= _MOST_LISTED:
        return None
    return op.SequenceConstruct(*op.Split(x, vector([sizes]), axis=axis, outputs=count))


@lowering("SequenceAt", when="read")
def at(_: NodeContext, sequence: Tensor, position: Tensor) -> Tensor | None:
    if unbound := _unbound(sequence):
        x, axis, keepdims = unbound
        element = op.Gather(x, scalar(position), axis=axis)
        return element.unsqueeze(axis) if keepdims else element
    if cut := _maker(sequence, "SplitToSequence"):
        return _chunk(cut, position)
    elements = _elements(sequence) or []
    known = _index(position, 0, len(elements))
    return None if known is None else elements[known]


def _chunk(split: Node, position: Tensor) -> Tensor | None:
    """One of the chunks of equal size into which an axis of any length is cut."""
    x, size, axis = split.input(0), split.input(1), split.attr("axis")
    if size.spec.shape != () or position.value is None or (index := position.value.item()) < 0:
        return None
    size = scalar(size)
    return x.slice(axis, size * index, size * (index + 1))


@lowering("SequenceLength", when="read")
def length(_: NodeContext, sequence: Tensor) -> Tensor | None:
    if unbound := _unbound(sequence):
        return scalar(unbound[0].size(unbound[1]))
    return None if (elements := _elements(sequence)) is None else constant(len(elements))


@lowering("SequenceInsert", when="read")
def insert(
    _: NodeContext, sequence: Tensor, x: Tensor, position: Tensor | None = None
) -> Tensor | None:
    if (elements := _elements(sequence)) is None or len(elements) >= _MOST_LISTED:
        return None
    index = _index(position, len(elements), len(elements), room=1)
    return None if index is None else _listed([*elements[:index], x, *elements[index:]], x)


@lowering("SequenceErase", when="read")
def erase(_: NodeContext, sequence: Tensor, position: Tensor | None = None) -> Tensor | None:
    elements = _elements(sequence) or []
    index = _index(position, -1, len(elements))
    return None if index is None else _listed(elements[:index] + elements[index + 1 :], sequence)


@lowering("ConcatFromSequence", when="read")
def concat(_: NodeContext, sequence: Tensor, *, axis: int, new_axis: int) -> Tensor | None:
    if elements := _elements(sequence):
        return op.Concat(*(x.unsqueeze(axis) if new_axis else x for x in elements), axis=axis)
    if not (unbound := _unbound(sequence)) or unbound[2] or not unbound[0].has_rank:
        return None
    x, along, _keepdims = unbound
    if new_axis:
        return x.moveaxis(along, axis)
    axis %= x.rank - 1
    x = x.moveaxis(along, axis)
    sizes = x.sizes
    return x.reshape([*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :]])


@lowering("Loop", when="read")
def stack_appended(ctx: NodeContext, *_: Tensor | None, body: Body) -> list[Tensor] | None:
    """A Loop that only appends tensors of one shape to an empty sequence can stack them instead."""
    state = body.inputs[2:]
    initial = ctx.inputs[2 : 2 + len(state)]
    sizes = outer_sizes(ctx.node)
    for i, (start, formal) in enumerate(zip(initial, state, strict=True)):
        append = _maker(body.outputs[1 + i], "SequenceInsert")
        if _elements(start) != [] or append is None or len(append.inputs) > 2:
            continue
        sequence, element = append.input(0), append.input(1)
        if source(sequence) is not formal or not element.has_rank:
            continue
        outputs = (*body.outputs[: 1 + i], *body.outputs[2 + i :], element)
        read = {*outputs, *(x for n in topological(outputs, since=body.since) for x in n.operands)}
        if formal in read or not all(dims.follows_from(n, sizes) for n in element.shape):
            continue
        rest = replace(
            body, inputs=tuple(x for x in body.inputs if x is not formal), outputs=outputs
        )
        *results, stack = loop(
            partial(_replayed, rest),
            ctx.optional(0),
            ctx.optional(1),
            initial[:i] + initial[i + 1 :],
        )
        return [*results[:i], op.SplitToSequence(stack, keepdims=0), *results[i:]]
    return None


def _replayed(body: Body, *inputs: Tensor) -> list[Tensor]:
    return replay(body, inputs, exact=True)


@lowering("SequenceMap", when="read")
def sequence_map(ctx: NodeContext, *inputs: Tensor, body: Body) -> Sequence[Tensor]:
    def results(index: Tensor) -> list[Tensor]:
        picked = [op.SequenceAt(x, index) if x.spec.kind == "sequence" else x for x in inputs]
        return replay(body, picked)

    if elements := _elements(inputs[0]):
        rows = [results(constant(i)) for i in range(len(elements))]
        return [op.SequenceConstruct(*column) for column in zip(*rows, strict=True)]
    return extended([empty(y.dtype) for y in ctx.outputs], op.SequenceLength(inputs[0]), results)


@lowering("OptionalGetElement", when="read")
def get_element(_: NodeContext, x: Tensor) -> Tensor | None:
    if x.spec.kind != "other":
        return op.Identity(x)
    return node.inputs[0] if (node := _maker(x, "Optional")) and node.inputs else None


@lowering("OptionalHasElement", when="read")
def has_element(_: NodeContext, x: Tensor | None = None) -> Tensor | None:
    if x is None or x.spec.kind != "other":
        return constant(x is not None)
    return constant(bool(node.inputs)) if (node := _maker(x, "Optional")) else None
