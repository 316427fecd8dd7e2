"""Nodes that hold subgraphs, made from Python functions. Bodies may read any outer tensor."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from gradient_builders.core import dims, schemas
from gradient_builders.core.fixpoint import Search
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
    """`function(*inputs)` as one node, until the compiler gives it a form.

    Its gradient is the rule for `op_type` in `COMPOSITE`, or without one that of `function`.
    """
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
    return emit(op_type, inputs, attrs, specs, definition=definition, **identity)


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
    batched = op_type == "Scan" and identity.get("version") == 8
    tracer: Callable[..., _Traced] = _trace_batched_scan if batched else _TRACERS[op_type]
    bodies, specs = tracer(inputs, attrs, **functions)
    return emit(op_type, inputs, {**attrs, **bodies}, specs, **identity)


_Traced = tuple[dict[str, Body], list[Spec]]


def _trace_if(_inputs: object, _attrs: object, **branches: Function) -> _Traced:
    bodies = {name: Body.trace(function) for name, function in branches.items()}
    pairs = zip(bodies["then_branch"].outputs, bodies["else_branch"].outputs, strict=True)
    return bodies, [a.spec.either(b.spec) for a, b in pairs]


def _trace_loop(inputs: Sequence[Tensor], _attrs: object, body: Function) -> _Traced:
    traced, state = _trace_until_stable(body, [x.spec for x in inputs[2:]])
    # After no iteration, the runtime gives 0 for each size of a stack that is not fixed.
    slices = (_renamed(y.spec, _is_symbol) for y in traced.outputs[1 + len(state) :])
    trips = dims.fresh()
    return {"body": traced}, state + [_stacked(spec, 0, trips) for spec in slices]


def _trace_scan(inputs: Sequence[Tensor], attrs: schemas.Attrs, body: Function) -> _Traced:
    count = attrs["num_scan_inputs"]
    pairs = list(zip(inputs[-count:], attrs.get("scan_input_axes", [0] * count), strict=True))
    lengths = [x.shape[axis] for x, axis in pairs if x.spec.shape]
    length = min(lengths, key=dims.is_vague, default=dims.fresh())
    state = [replace(x.spec, value=None) for x in inputs[:-count]]  # Scan's keeps its shape
    slices = [_sliced(x.spec, axis) for x, axis in pairs]
    traced = Body.trace(body, [placeholder(spec) for spec in state + slices])
    outputs = traced.outputs[len(state) :]
    axes = attrs.get("scan_output_axes", [0] * len(outputs))
    stacked = [_stacked(y.spec, axis, length) for y, axis in zip(outputs, axes, strict=True)]
    return {"body": traced}, state + stacked


def _trace_batched_scan(inputs: Sequence[Tensor], attrs: schemas.Attrs, body: Function) -> _Traced:
    """Opset 8's Scan takes lengths first, and every tensor has a batch axis."""
    bodies, specs = _trace_scan([placeholder(_sliced(x.spec, 0)) for x in inputs[1:]], attrs, body)
    batch = inputs[-1].shape[0] if inputs[-1].spec.shape else dims.fresh()
    return bodies, [_stacked(spec, 0, batch) for spec in specs]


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


_tracing: ContextVar[Search[tuple[list[Spec], set[dims.Dim]]] | None] = ContextVar(
    "tracing", default=None
)


def _trace_until_stable(body: Function, state: list[Spec]) -> tuple[Body, list[Spec]]:
    """Trace with what holds for the state in every iteration, found by weakening the first's."""
    header = [Spec(DataType.INT64, ()), Spec(DataType.BOOL, ())]
    search = Search.begin(_tracing, str([(spec.dtype, spec.kind) for spec in state]))
    earlier, loosened = search.found or (state, set())
    state = [_resumed(*pair, loosened) for pair in zip(state, earlier, strict=True)]
    while True:
        with search.attempt():
            traced = Body.trace(body, [placeholder(spec) for spec in header + state])
        results = traced.outputs[1 : 1 + len(state)]
        weaker = [_weakened(s, y.spec, loosened) for s, y in zip(state, results, strict=True)]
        if weaker == state:
            search.found = state, loosened
            return traced, [_renamed(spec, loosened.__contains__) for spec in state]
        state = weaker


def _resumed(first: Spec, earlier: Spec, loosened: set[dims.Dim]) -> Spec:
    """`first`, less what an earlier trace of the same loop has seen change."""
    if first.empty or (earlier.shape is None and not earlier.empty):
        return earlier
    if first.shape is None or earlier.shape is None or len(first.shape) != len(earlier.shape):
        return first
    pairs = zip(earlier.shape, first.shape, strict=True)
    return replace(first, shape=tuple(old if old in loosened else new for old, new in pairs))


def _weakened(assumed: Spec, result: Spec, loosened: set[dims.Dim]) -> Spec:
    joined = assumed.either(result)
    if assumed.shape is None or joined.shape is None:
        return joined
    pairs = list(zip(assumed.shape, joined.shape, strict=True))
    shape = tuple(old if old in loosened else new for old, new in pairs)
    loosened.update(new for old, new in pairs if old != new)
    return replace(joined, shape=shape)


def _renamed(spec: Spec, changes: Callable[[dims.Dim], bool] = dims.is_vague) -> Spec:
    """`spec` with new names for sizes that change from one iteration or element to the next."""
    shape = spec.shape and tuple(dims.fresh() if changes(n) else n for n in spec.shape)
    return replace(spec, shape=shape, value=None)


def _is_symbol(size: dims.Dim) -> bool:
    return not isinstance(size, int)


def _sliced(spec: Spec, axis: int) -> Spec:
    if not spec.shape:
        return Spec(spec.dtype)
    shape = list(spec.shape)
    del shape[axis]
    return Spec(spec.dtype, tuple(shape))


def _stacked(spec: Spec, axis: int, length: dims.Dim) -> Spec:
    if spec.shape is None:
        return Spec(spec.dtype)
    shape = list(spec.shape)
    shape.insert(axis % (len(shape) + 1), length)
    return Spec(spec.dtype, tuple(shape))
