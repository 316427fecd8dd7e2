"""Loop. A second Loop undoes its iterations, from the last to the first."""

from collections.abc import Iterable, Sequence
from itertools import islice

from gradient_builders.core import Body, Context, Tensor, constant, gradient, loop, op, scalar
from gradient_builders.core.node import random_nodes
from gradient_builders.core.pullback import Pullback
from gradient_builders.core.sequences import as_optional, as_sequence, empty, extended, plus, zero


@gradient("Loop", materialize_grads=False)
def loop_(ctx: Context, *dys: Tensor | None, body: Body) -> list[Tensor | None]:
    index, going, *state = body.inputs
    count = len(state)
    seeds = {i: dy for i, dy in enumerate(dys, 1) if dy is not None}  # the condition comes first
    feeds = {x: i for i, x in enumerate(state, 1)}
    step = Pullback.repeated(ctx, body, seeds, feeds)
    carried = [x for x in state if feeds[x] in step.seeds]
    summed = [x for x in body.captures if x in step.grads]
    if not step.grads:
        return [None] * len(ctx.inputs)
    wanted = [step.gradient(x) for x in (*carried, *summed)]

    changing = step.changing(wanted)
    drawn = {y for node in step.nodes(step.outputs) if random_nodes([node]) for y in node.outputs}
    residuals = step.residuals(
        wanted, lambda x: x in drawn or (x in changing and step.is_steady(x))
    )
    record = _Record([x for x in residuals if x not in (index, going)], step)

    def forward(*inputs: Tensor) -> list[Tensor]:
        given = dict(zip(body.inputs, inputs, strict=False))
        results = step.compute([*step.outputs, *record.tensors], given)
        values = dict(zip(record.tensors, results[len(step.outputs) :], strict=True))
        tapes, slices = record.write(values, inputs[len(body.inputs) :])
        own_slices = results[1 + count : len(step.outputs)]
        return [*results[: 1 + count], *tapes, *own_slices, *slices, inputs[0]]

    initial = [*ctx.inputs[2 : 2 + count], *(empty(x.dtype) for x in record.taped)]
    results = iter(loop(forward, ctx.optional(0), ctx.optional(1), initial))
    counts = count, len(record.taped), len(dys) - count
    final, tapes, outputs = ([*islice(results, n)] for n in counts)
    *stacks, indices = results
    ctx.replace_outputs([*final, *outputs])
    trips = scalar(indices.size(0))

    def backward(undone: Tensor, more: Tensor, *totals: Tensor) -> list[Tensor]:
        now = trips - 1 - undone
        given = {index: now, going: constant(True), **record.read(tapes, stacks, now)}
        given |= {step.seeds[feeds[x]]: dx for x, dx in zip(carried, totals, strict=False)}
        given |= {step.seeds[i]: op.Gather(dy, now) for i, dy in seeds.items() if i > count}
        grads, cut = step.compute(wanted, given), len(carried)
        return [more, *grads[:cut], *map(plus, totals[cut:], grads[cut:])]

    start = [seeds[feeds[x]] if feeds[x] in seeds else zero(final[feeds[x] - 1]) for x in carried]
    totals = loop(backward, trips, None, [*start, *map(zero, summed)])
    grads = dict(zip((*carried, *summed), totals, strict=True))
    return [grads.get(x) for x in (*body.inputs[: len(ctx.node.inputs)], *ctx.node.captures)]


class _Record:
    """Keeps `tensors` from every iteration: stacked where they have one shape, else in a sequence.

    There are no sequences of sequences. So a sequence adds all its elements to its tape, and
    stacks where they are. An optional tensor is kept as a sequence of at most one.
    """

    def __init__(self, tensors: Sequence[Tensor], step: Pullback) -> None:
        self.tensors = tensors
        self.taped = [x for x in tensors if not step.is_steady(x)]
        self._stacked = [x for x in tensors if step.is_steady(x)]

    def write(
        self, values: dict[Tensor, Tensor], tapes: Iterable[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The tapes after this iteration, and the slices to stack."""
        longer, slices = [], [values[x] for x in self._stacked]
        for x, tape in zip(self.taped, tapes, strict=True):
            if x.spec.kind != "tensor":
                elements = values[x] if x.spec.kind == "sequence" else as_sequence(values[x])
                length = op.SequenceLength(elements)
                slices += [op.SequenceLength(tape), length]
                longer.append(_copied(elements, constant(0), length, tape))
            else:
                longer.append(op.SequenceInsert(tape, values[x]))
        return longer, slices

    def read(
        self, tapes: Iterable[Tensor], stacks: Iterable[Tensor], iteration: Tensor
    ) -> dict[Tensor, Tensor]:
        slices = (op.Gather(stack, iteration) for stack in stacks)
        values = {x: next(slices) for x in self._stacked}
        for x, tape in zip(self.taped, tapes, strict=True):
            if x.spec.kind != "tensor":
                elements = _copied(tape, next(slices), next(slices), empty(x.dtype))
                values[x] = elements if x.spec.kind == "sequence" else as_optional(elements)
            else:
                values[x] = op.SequenceAt(tape, iteration)
        return values


def _copied(source: Tensor, start: Tensor, count: Tensor, onto: Tensor) -> Tensor:
    return extended([onto], count, lambda i: [op.SequenceAt(source, start + i)])[0]
