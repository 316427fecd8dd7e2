"""Simpler forms of If, Loop and Scan."""

from collections.abc import Sequence

from gradient_builders.core import (
    Body,
    NodeContext,
    Tensor,
    cond,
    constant,
    full,
    loop,
    lowering,
    op,
    replay,
    scalar,
    scan,
    upgrade,
)
from gradient_builders.core.node import random_nodes, source
from gradient_builders.core.sequences import filler


@lowering("If", when="read")
def known_branch(
    _: NodeContext, condition: Tensor, *, then_branch: Body, else_branch: Body
) -> list[Tensor] | None:
    """Exporters guard a Squeeze with an If, whose result has no rank until this is done."""
    if condition.value is None:
        return None
    return replay(then_branch if condition.value.item() else else_branch, [], exact=True)


@lowering("Loop", when="read")
def scalar_condition(
    ctx: NodeContext, *inputs: Tensor | None, body: Body
) -> Sequence[Tensor] | None:
    """A condition may be a vector of one, but bodies are traced with a scalar."""
    condition = ctx.optional(1)
    if not any(x is not None and x.spec.shape for x in (condition, body.outputs[0])):
        return None

    def step(*formals: Tensor) -> list[Tensor]:
        going, *results = replay(body, formals, exact=True)
        return [going.reshape([]), *results]

    first = None if condition is None else condition.reshape([])
    return loop(step, ctx.optional(0), first, [x for x in inputs[2:] if x is not None])


@lowering("Loop")
def counted_loop(ctx: NodeContext, *_: Tensor | None, body: Body) -> Sequence[Tensor] | None:
    """A Scan where that does the same. On CUDA, a Loop waits for the device every time round."""
    limit, condition, state = ctx.optional(0), ctx.optional(1), ctx.node.inputs[2:]
    initial = [x for x in state if x is not None]
    if limit is None or not _can_scan(body, initial):
        return None
    trips = scalar(limit)
    # What the body gathers by its index is scanned, and so gets its gradient as one stack.
    picks = {
        node.outputs[0]: (x, node.attr("axis"))
        for node in body.nodes
        if node.operator == "Gather" and (x := node.inputs[0]) in body.captures and x is not None
        if (index := node.inputs[1]) is not None and source(index) is body.inputs[0]
    }

    def step(*inputs: Tensor) -> list[Tensor]:
        index, *slices = inputs[len(initial) :]
        formals = [index, constant(True), *inputs[: len(initial)]]
        return replay(body, formals, dict(zip(picks, slices, strict=True)), exact=True)[1:]

    def some() -> Sequence[Tensor]:
        scanned = (x.slice(axis, 0, trips).moveaxis(axis, 0) for x, axis in picks.values())
        return scan(step, initial, [op.Range(0, trips, 1), *scanned])

    def none() -> Sequence[Tensor]:  # which a Scan cannot do
        return [*initial, *map(filler, ctx.outputs[len(initial) :])]

    starts = trips > 0 if condition is None else (trips > 0) & condition.reshape([])
    return some() if _is_true(starts) else cond(starts, some, none)


def _can_scan(body: Body, initial: Sequence[Tensor]) -> bool:
    """A Scan does not stop early, change shapes or carry sequences, and may refuse random draws."""
    tensors = (*body.inputs, *body.outputs, *body.captures)
    return (
        (source(body.outputs[0]) is body.inputs[1] or _is_true(body.outputs[0]))
        and all(x.spec.kind == "tensor" and x.has_rank for x in tensors)
        and all(map(Tensor.same_shape, initial, body.inputs[2:]))
        and not random_nodes(body.nodes)
    )


def _is_true(x: Tensor) -> bool:
    return x.value is not None and bool(x.value.all())


@lowering("Scan")
def first_axes(
    ctx: NodeContext,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
) -> list[Tensor] | None:
    if not any((*scan_input_axes, *scan_output_axes)):
        return None
    count = len(inputs) - num_scan_inputs
    reads = dict(enumerate(scan_input_axes, count))
    writes = dict(enumerate(scan_output_axes, count))
    moved = [x.moveaxis(reads[i], 0) if reads.get(i) else x for i, x in enumerate(inputs)]
    results = scan(
        lambda *formals: replay(body, formals, exact=True),
        moved[:count],
        moved[count:],
        **{name: value for name, value in ctx.node.attrs.items() if name.endswith("directions")},
    )
    return [y.moveaxis(0, writes[i]) if writes.get(i) else y for i, y in enumerate(results)]


@upgrade("Scan", before=9)
def batched_scan(
    _: NodeContext,
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] | None,
) -> tuple[Tensor, ...]:
    """Opset 8 scans each row of a batch, as far as its length, and fills the rest with zeros."""
    count = len(inputs) - num_scan_inputs

    def row(*slices: Tensor) -> list[Tensor]:
        scanned, length = slices[count : len(inputs)], slices[len(inputs) :]
        results = scan(
            lambda *formals: replay(body, formals),
            slices[:count],
            [x.slice(0, 0, length[0]) for x in scanned] if length else scanned,
            scan_input_directions=directions,
        )
        if not length:
            return list(results)
        missing = scanned[0].size(0) - length[0]
        padded = (
            op.Concat(y, full([missing, op.Shape(y, start=1)], 0, y.dtype), axis=0)
            for y in results[count:]
        )
        return [*results[:count], *padded]

    return scan(row, [], [*inputs] if lengths is None else [*inputs, lengths])
