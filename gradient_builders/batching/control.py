"""If, Loop and Scan, where all examples take the same way through them."""

from collections.abc import Sequence

from gradient_builders.core import Body, Tensor, cond, loop, scan
from gradient_builders.core.batching import BatchContext, batching


@batching("If", over=())
def if_(
    ctx: BatchContext, condition: Tensor, *, then_branch: Body, else_branch: Body
) -> Sequence[Tensor] | None:
    then, otherwise = (ctx.subgraphs.outputs_batched(b, []) for b in (then_branch, else_branch))
    if then is None or otherwise is None:
        return None
    wanted = [a or b for a, b in zip(then, otherwise, strict=True)]
    outputs = cond(
        condition,
        lambda: ctx.subgraphs.replay(then_branch, [], [], wanted),
        lambda: ctx.subgraphs.replay(else_branch, [], [], wanted),
    )
    return _marked(ctx, outputs, wanted)


@batching("Loop", over=None)
def loop_(ctx: BatchContext, *inputs: Tensor, body: Body) -> Sequence[Tensor] | None:
    trips, condition = (*inputs, None, None)[:2]
    state = inputs[2:]
    # The condition is the first of the state, and the index comes before it.
    given = [False, *(x in ctx.batched for x in (condition, *state))]
    found = _settled(ctx, body, given, range(1, len(given)))
    if found is None or trips in ctx.batched:
        return None
    flags, wanted = found
    stacks = zip(body.outputs[1 + len(state) :], wanted[1 + len(state) :], strict=True)
    if flags[1] or any(is_batched and not y.has_rank for y, is_batched in stacks):
        return None
    outputs = list(
        loop(
            lambda *given: ctx.subgraphs.replay(body, given, flags, wanted),
            trips,
            condition,
            _widened(ctx, state, flags[2:]),
        )
    )
    for i, stack in enumerate(outputs):
        if i >= len(state) and wanted[1 + i]:  # after no trip, the runtime forgets the batch size
            length, _, *sizes = stack.sizes
            outputs[i] = stack.swapaxes(0, 1).reshape([ctx.size, length, *sizes])
    return _marked(ctx, outputs, wanted[1:])


@batching("Scan", over=None)
def scan_(
    ctx: BatchContext, *inputs: Tensor, body: Body, num_scan_inputs: int
) -> Sequence[Tensor] | None:
    count = len(inputs) - num_scan_inputs
    found = _settled(ctx, body, [x in ctx.batched for x in inputs], range(count))
    if found is None:
        return None
    flags, wanted = found

    def moved(name: str, batched: Sequence[bool]) -> list[int]:
        pairs = zip(ctx.attrs[name] or [0] * len(batched), batched, strict=True)
        return [axis + (is_batched and axis >= 0) for axis, is_batched in pairs]

    outputs = scan(
        lambda *given: ctx.subgraphs.replay(body, given, flags, wanted),
        _widened(ctx, inputs[:count], flags),
        inputs[count:],
        scan_input_axes=moved("scan_input_axes", flags[count:]),
        scan_output_axes=moved("scan_output_axes", wanted[count:]),
        scan_input_directions=ctx.attrs["scan_input_directions"],
        scan_output_directions=ctx.attrs["scan_output_directions"],
    )
    return _marked(ctx, outputs, wanted)


def _settled(
    ctx: BatchContext, body: Body, flags: list[bool], state: range
) -> tuple[list[bool], list[bool]] | None:
    """Which inputs and outputs are batched in any iteration. The first outputs feed `state`."""
    while (results := ctx.subgraphs.outputs_batched(body, flags)) is not None:
        fed = [i for i, result in zip(state, results, strict=False) if result and not flags[i]]
        if not fed:
            return flags, [flags[i] for i in state] + results[len(state) :]
        flags = [flag or i in fed for i, flag in enumerate(flags)]
    return None


def _widened(ctx: BatchContext, state: Sequence[Tensor], flags: Sequence[bool]) -> list[Tensor]:
    return [ctx.whole(x) if flag else x for x, flag in zip(state, flags, strict=False)]


def _marked(
    ctx: BatchContext, outputs: Sequence[Tensor], flags: Sequence[bool]
) -> Sequence[Tensor]:
    ctx.shared.update(y for y, flag in zip(outputs, flags, strict=True) if not flag)
    return outputs
