"""Simpler forms of If, Loop and Scan."""

from collections.abc import Sequence

from gradient_builders.core import (
    Body,
    NodeContext,
    Tensor,
    constant,
    full,
    lowering,
    op,
    replay,
    scalar,
    scan,
    upgrade,
)
from gradient_builders.core.node import source


@lowering("If", when="read")
def known_branch(
    _: NodeContext, condition: Tensor, *, then_branch: Body, else_branch: Body
) -> list[Tensor] | None:
    """Exporters guard a Squeeze with an If, whose result has no rank until this is done."""
    if condition.value is None:
        return None
    return replay(then_branch if condition.value.item() else else_branch, [], exact=True)


@lowering("Loop")
def counted_loop(ctx: NodeContext, *_: Tensor | None, body: Body) -> tuple[Tensor, ...] | None:
    """A Scan where that does the same, since on CUDA a Loop waits for the device every time round.

    A Scan cannot do no iterations, stop early or change its state's shape, and has no sequences.
    """
    trips, condition, state = ctx.optional(0), ctx.optional(1), ctx.inputs[2 : len(body.inputs)]
    goes_on = source(body.outputs[0]) is body.inputs[1] or _is_true(body.outputs[0])
    if trips is None or trips.value is None or trips.value.item() < 1:
        return None
    if not goes_on or not (condition is None or _is_true(condition)):
        return None
    if not all(x.same_shape(inside) for x, inside in zip(state, body.inputs[2:], strict=False)):
        return None
    if any(x.spec.kind != "tensor" for x in (*body.inputs, *body.captures)):
        return None
    if not all(y.has_rank for y in body.outputs):  # the runtime's Scan insists on these
        return None

    def step(*inputs: Tensor) -> list[Tensor]:
        return replay(body, [inputs[-1], constant(True), *inputs[:-1]], exact=True)[1:]

    return scan(step, state[: len(body.inputs) - 2], [op.Range(0, scalar(trips), 1)])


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
    reads, writes = (
        dict(enumerate(scan_input_axes, count)),
        dict(enumerate(scan_output_axes, count)),
    )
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
