"""Nodes that hold subgraphs, made from Python functions. Bodies may read any outer tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gradient_builders.core import dims, schemas
from gradient_builders.core.node import Body, Node
from gradient_builders.core.ops import emit, placeholder
from gradient_builders.core.spec import DataType, Spec
from gradient_builders.core.tensor import Tensor
from gradient_builders.errors import OrtgradError

Function = Callable[..., Sequence[Tensor]]

COMPOSITE = "ortgrad"
"""The domain of `composite` nodes. They are inlined before a graph is written."""


def cond(condition: Tensor, then: Function, otherwise: Function) -> tuple[Tensor, ...]:
    """An If. The branches take no arguments."""
    return with_bodies(
        "If", [condition], {}, {"then_branch": then, "else_branch": otherwise}
    ).outputs


def loop(
    body: Function, trips: Tensor | None, condition: Tensor | None, state: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """A Loop. `body(index, condition, *state)` returns `(condition, *state, *slices to stack)`."""
    return with_bodies("Loop", [trips, condition, *state], {}, {"body": body}).outputs


def scan(
    body: Function, state: Sequence[Tensor], scanned: Sequence[Tensor], **attrs: Any
) -> tuple[Tensor, ...]:
    """A Scan. `body(*state, *slices)` returns `(*state, *slices to stack)`."""
    given = {name: schemas.hashable(value) for name, value in attrs.items() if value}
    given["num_scan_inputs"] = len(scanned)
    return with_bodies("Scan", [*state, *scanned], given, {"body": body}).outputs


def composite(
    op_type: str, function: Function, *inputs: Tensor, **attrs: Any
) -> tuple[Tensor, ...]:
    """`function(*inputs)` as one node, whose gradient is the rule for `op_type` in `COMPOSITE`."""
    return call(op_type, inputs, attrs, function, domain=COMPOSITE, version=1).outputs


def call(
    op_type: str,
    inputs: Sequence[Tensor | None],
    attrs: schemas.Attrs,
    function: Function,
    **identity: Any,
) -> Node:
    """A node that is defined by `function` of those inputs that are present."""
    definition = Body.trace(function, [placeholder(x.spec) for x in inputs if x is not None])
    specs = [replace(y.spec, value=None) for y in definition.outputs]
    node = emit(op_type, inputs, attrs, specs, definition=definition, **identity)
    node.captures = definition.captures
    return node


def with_bodies(
    op_type: str,
    inputs: Sequence[Tensor | None],
    attrs: schemas.Attrs,
    functions: dict[str, Function],
    **identity: Any,
) -> Node:
    """Trace each of `functions` into the subgraph attribute of that name, and make the node."""
    if op_type not in _TRACERS or identity.get("domain"):
        raise OrtgradError(
            f"ortgrad cannot read the subgraphs of {op_type} nodes. Export the model without them."
        )
    bodies, specs = _TRACERS[op_type](inputs, attrs, **functions)
    return emit(op_type, inputs, {**attrs, **bodies}, specs, **identity)


_Traced = tuple[dict[str, Body], list[Spec]]


def _trace_if(_inputs: object, _attrs: object, **branches: Function) -> _Traced:
    bodies = {name: Body.trace(function) for name, function in branches.items()}
    pairs = zip(bodies["then_branch"].outputs, bodies["else_branch"].outputs, strict=True)
    return bodies, [a.spec.either(b.spec) for a, b in pairs]


def _trace_loop(inputs: Sequence[Tensor], _attrs: object, body: Function) -> _Traced:
    header = [Spec(DataType.INT64, ()), Spec(DataType.BOOL, ())]
    traced, state = _trace_until_stable(body, header, [x.spec for x in inputs[2:]], [], skip=1)
    trips = dims.fresh()
    stacked = [_stacked(y.spec, 0, trips) for y in traced.outputs[1 + len(state) :]]
    return {"body": traced}, state + stacked


def _trace_scan(inputs: Sequence[Tensor], attrs: schemas.Attrs, body: Function) -> _Traced:
    count = attrs["num_scan_inputs"]
    length: dims.Dim = dims.fresh()
    slices = []
    for x, axis in zip(inputs[-count:], attrs.get("scan_input_axes", [0] * count), strict=True):
        shape = list(x.shape) if x.has_rank else None
        if shape:
            size = shape.pop(axis)
            length = size if dims.is_vague(length) else length
        slices.append(Spec(x.dtype, None if shape is None else tuple(shape)))
    traced, state = _trace_until_stable(body, [], [x.spec for x in inputs[:-count]], slices, skip=0)
    outputs = traced.outputs[len(state) :]
    axes = attrs.get("scan_output_axes", [0] * len(outputs))
    stacked = [_stacked(y.spec, axis, length) for y, axis in zip(outputs, axes, strict=True)]
    return {"body": traced}, state + stacked


def _trace_sequence_map(inputs: Sequence[Tensor], _attrs: object, body: Function) -> _Traced:
    elements = [_renamed(x.spec) if x.spec.kind == "sequence" else x.spec for x in inputs]
    traced = Body.trace(body, [placeholder(replace(spec, kind="tensor")) for spec in elements])
    return {"body": traced}, [Spec(y.dtype, y.spec.shape, kind="sequence") for y in traced.outputs]


_TRACERS: dict[str, Callable[..., _Traced]] = {
    "If": _trace_if,
    "Loop": _trace_loop,
    "Scan": _trace_scan,
    "SequenceMap": _trace_sequence_map,
}


def _trace_until_stable(
    body: Function, before: list[Spec], state: list[Spec], after: list[Spec], skip: int
) -> tuple[Body, list[Spec]]:
    """Trace with what holds for the state in every iteration, found by weakening the first's."""
    state = [Spec(s.dtype, kind=s.kind) if s.kind != "tensor" else s for s in state]
    loosened: set[dims.Dim] = set()
    while True:
        traced = Body.trace(body, [placeholder(spec) for spec in before + state + after])
        results = traced.outputs[skip : skip + len(state)]
        weaker = [_weakened(s, y.spec, loosened) for s, y in zip(state, results, strict=True)]
        if weaker == state:
            return traced, [_renamed(spec, loosened) for spec in state]
        state = weaker


def _weakened(assumed: Spec, result: Spec, loosened: set[dims.Dim]) -> Spec:
    joined = assumed.either(result)
    if assumed.shape is None or joined.shape is None:
        return joined
    pairs = list(zip(assumed.shape, joined.shape, strict=True))
    shape = tuple(old if old in loosened else new for old, new in pairs)
    loosened.update(new for old, new in pairs if old != new)
    return replace(joined, shape=shape)


def _renamed(spec: Spec, these: set[dims.Dim] | None = None) -> Spec:
    """`spec` with new names for sizes that change from one iteration or element to the next."""
    changes = dims.is_vague if these is None else these.__contains__
    shape = spec.shape and tuple(dims.fresh() if changes(n) else n for n in spec.shape)
    return Spec(spec.dtype, shape, kind=spec.kind)


def _stacked(spec: Spec, axis: int, length: dims.Dim) -> Spec:
    if spec.shape is None:
        return Spec(spec.dtype)
    shape = list(spec.shape)
    shape.insert(axis % (len(shape) + 1), length)
    return Spec(spec.dtype, tuple(shape))
