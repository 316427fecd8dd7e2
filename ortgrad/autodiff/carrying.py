"""If, Loop and Scan in forward mode. Tangents travel beside their values: nothing is recorded."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from gradient_builders import traits
from gradient_builders.core import Body, Node, Tensor, cond, loop, scan
from gradient_builders.core.sequences import zero
from gradient_builders.core.tensor import carries_gradient

Tangents = list[Tensor | None]
Given = Mapping[Tensor, Tensor]
Push = Callable[[Body, Sequence[Tensor], Given], tuple[list[Tensor], Tangents]]
"""Runs a body on inputs, given the tangents of some of its own inputs and captures."""
Carried = tuple[Sequence[Tensor], Tangents]


def _if(node: Node, tangents: Given, push: Push) -> Carried:
    branches = node.attrs["then_branch"], node.attrs["else_branch"]
    moving = sorted({i for body in branches for i in _moving(body, tangents.keys(), {})})

    def branch(body: Body) -> list[Tensor]:
        outputs, found = push(body, [], tangents)
        return [*outputs, *_chosen(outputs, found, moving)]

    results = cond(node.input(), *(partial(branch, body) for body in branches))
    count = len(node.outputs)
    return results[:count], _spread(results[count:], moving, count)


def _loop(node: Node, tangents: Given, push: Push) -> Carried:
    body: Body = node.attrs["body"]
    (trips, condition), state = (*node.inputs, None, None)[:2], _inputs(node)[2:]
    formals, count = body.inputs[2:], len(state)
    varied = {formal for formal, x in zip(formals, state, strict=True) if x in tangents}
    feeds = dict(enumerate(formals, 1))  # the condition comes first
    moving = [i - 1 for i in _moving(body, varied | tangents.keys(), feeds)]
    carried = [i for i in moving if i < count]

    def step(*inputs: Tensor) -> list[Tensor]:
        given = {formals[i]: t for i, t in zip(carried, inputs[2 + count :], strict=True)}
        (going, *outputs), (_, *found) = push(body, inputs[: 2 + count], {**tangents, **given})
        return [going, *_joined(outputs, found, moving, count)]

    start = _chosen(state, [tangents.get(x) for x in state], carried)
    return _parted(loop(step, trips, condition, [*state, *start]), moving, count)


def _scan(node: Node, tangents: Given, push: Push) -> Carried:
    body: Body = node.attrs["body"]
    inputs = _inputs(node)
    count = len(inputs) - node.attrs["num_scan_inputs"]
    varied = {formal for formal, x in zip(body.inputs, inputs, strict=True) if x in tangents}
    moving = _moving(body, varied | tangents.keys(), dict(enumerate(body.inputs[:count])))
    fed = [i for i, x in enumerate(inputs) if (i in moving if i < count else x in tangents)]

    def step(*arguments: Tensor) -> list[Tensor]:
        values, known = _parted(arguments, fed, count)
        given = {x: t for x, t in zip(body.inputs, known, strict=True) if t is not None}
        return _joined(*push(body, values, {**tangents, **given}), moving, count)

    def extended(name: str, positions: Iterable[int]) -> list[int] | None:
        own = node.attr(name)
        return own and [*own, *(own[i - count] for i in positions if i >= count)]

    attrs = {
        f"scan_{side}_{what}": extended(f"scan_{side}_{what}", positions)
        for side, positions in (("input", fed), ("output", moving))
        for what in ("axes", "directions")
    }
    joined = _joined(inputs, [tangents.get(x) for x in inputs], fed, count)
    cut = count + sum(i < count for i in fed)
    return _parted(scan(step, joined[:cut], joined[cut:], **attrs), moving, count)


CARRIERS: dict[str, Callable[[Node, Given, Push], Carried]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
}


def _moving(body: Body, varied: Collection[Tensor], feeds: Mapping[int, Tensor]) -> list[int]:
    """The positions of the outputs that have a tangent in some iteration, or feed one that has."""
    reached, nodes = set(varied), body.nodes
    while True:
        for node in nodes:
            if node.operator not in traits.SHAPE_ONLY and not reached.isdisjoint(node.operands):
                reached.update(filter(carries_gradient, node.outputs))
        if not (fed := {x for i, x in feeds.items() if body.outputs[i] in reached} - reached):
            return [i for i, y in enumerate(body.outputs) if {y, feeds.get(i)} & reached]
        reached |= fed


def _inputs(node: Node) -> list[Tensor]:
    return list(node.inputs)  # type: ignore[arg-type]


def _chosen(values: Sequence[Tensor], tangents: Tangents, positions: Iterable[int]) -> list[Tensor]:
    return [zero(values[i]) if (tangent := tangents[i]) is None else tangent for i in positions]


def _spread(tangents: Sequence[Tensor], positions: Sequence[int], count: int) -> Tangents:
    return list(map(dict(zip(positions, tangents, strict=True)).get, range(count)))


def _joined(
    values: Sequence[Tensor], tangents: Tangents, positions: Sequence[int], state: int
) -> list[Tensor]:
    """The state and its tangents, then the slices and theirs."""
    chosen, cut = _chosen(values, tangents, positions), sum(i < state for i in positions)
    return [*values[:state], *chosen[:cut], *values[state:], *chosen[cut:]]


def _parted(joined: Sequence[Tensor], positions: Sequence[int], state: int) -> Carried:
    carried = sum(i < state for i in positions)
    middle, end = state + carried, len(joined) - len(positions) + carried
    values = [*joined[:state], *joined[middle:end]]
    return values, _spread([*joined[state:middle], *joined[end:]], positions, len(values))
