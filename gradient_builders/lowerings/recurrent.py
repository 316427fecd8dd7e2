"""RNN, GRU and LSTM, as one large product for the inputs and a Scan for the rest.

Inside the Scan a state is [hidden, batch]. That makes the recurrent weight the first factor of its
product, which the CPU reads in place. As the second it would be repacked in every iteration.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gradient_builders.core import (
    DataType,
    Node,
    NodeContext,
    PatternContext,
    Tensor,
    arange,
    dims,
    full,
    lowering,
    op,
    pattern,
    scalar,
    scan,
)
from gradient_builders.errors import OrtgradError, quoted
from gradient_builders.rules.recurrent import recurrence

Activation = Callable[[Tensor], Tensor]
Cell = Callable[..., list[Tensor]]
"""`cell(projected input, *state)` is the next state, the hidden one first."""

# The defaults of alpha and beta, for those that take them. They are the runtime's.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (op.Relu, ()),
    "tanh": (op.Tanh, ()),
    "sigmoid": (op.Sigmoid, ()),
    "softsign": (op.Softsign, ()),
    "softplus": (op.Softplus, ()),
    "affine": (lambda a, b, x: a * x + b, (0, 0)),
    "scaledtanh": (lambda a, b, x: a * op.Tanh(b * x), (0, 0)),
    "leakyrelu": (lambda a, x: op.LeakyRelu(x, alpha=a), (0.01,)),
    "thresholdedrelu": (lambda a, x: op.ThresholdedRelu(x, alpha=a), (0,)),
    "hardsigmoid": (lambda a, b, x: op.HardSigmoid(x, alpha=a, beta=b), (0.2, 0.5)),
    "elu": (lambda a, x: op.Elu(x, alpha=a), (1,)),
}


@dataclass(frozen=True)
class _Direction:
    """One direction of a layer: what its cell is made from, and how that runs over time."""

    node: Node
    reverse: int
    lengths: Tensor | None  # of each row's sequence
    weight: Tensor  # the recurrent one
    inner_bias: Tensor | None  # what a GRU's reset gate multiplies
    peepholes: Tensor | None
    activations: Sequence[Activation]
    hidden: int

    def clip(self, x: Tensor) -> Tensor:
        limit = self.node.attr("clip")
        return x if limit is None else op.Clip(x, -limit, limit)


def _rnn(d: _Direction) -> Cell:
    (f,) = d.activations
    return lambda x, h: [f(d.clip(x + op.Gemm(d.weight, h)))]


def _gru(d: _Direction) -> Cell:
    f, g = d.activations
    sizes = [2 * d.hidden, d.hidden]
    gate_weight, new_weight = op.Split(d.weight, sizes, outputs=2)
    inner_bias = None if d.inner_bias is None else d.inner_bias.unsqueeze(1)

    def cell(x: Tensor, h: Tensor) -> list[Tensor]:
        x_gates, x_new = op.Split(x, sizes, outputs=2)
        update, reset = _equal_parts(f(d.clip(x_gates + op.Gemm(gate_weight, h))), 2)
        if d.node.attr("linear_before_reset"):
            recurrent = reset * op.Gemm(new_weight, h, inner_bias)
        else:
            recurrent = op.Gemm(new_weight, reset * h)
        new = g(d.clip(x_new + recurrent))
        return [new + update * (h - new)]

    return cell


def _lstm(d: _Direction) -> Cell:
    f, g, output_activation = d.activations
    peepholes = () if d.peepholes is None else _equal_parts(d.peepholes.unsqueeze(1), 3)

    def cell(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        *gates, cell_gate = _equal_parts(x + op.Gemm(d.weight, h), 4)

        def gate(which: int, seen: Tensor) -> Tensor:
            return f(d.clip(gates[which] + peepholes[which] * seen if peepholes else gates[which]))

        input_gate = gate(0, c)
        forget_gate = 1 - input_gate if d.node.attr("input_forget") else gate(2, c)
        c = forget_gate * c + input_gate * g(d.clip(cell_gate))
        output_gate = gate(1, c)
        return [output_gate * output_activation(c), c]

    return cell


# The cell, its gates and states, and its usual activations.
_KINDS = {
    "RNN": (_rnn, 1, 1, ["Tanh"]),
    "GRU": (_gru, 3, 1, ["Sigmoid", "Tanh"]),
    "LSTM": (_lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"]),
}


@lowering(*_KINDS, when="read")
def time_first(ctx: NodeContext, *inputs: Tensor | None, layout: int) -> list[Tensor] | None:
    """The runtime has no kernel for the layout with the batch first."""
    if not layout:
        return None
    turned = [
        x.transpose(1, 0, 2) if x is not None and i in (0, 5, 6) else x
        for i, x in enumerate(inputs)
    ]
    attrs = {**ctx.node.attrs, "layout": None}
    y, *final = op[ctx.node.op_type](*turned, outputs=len(ctx.outputs), **attrs)
    return [y.transpose(2, 0, 1, 3), *(state.transpose(1, 0, 2) for state in final)]


@pattern("LSTM", "GRU", kernels=["cpu"])
def usual_cells(ctx: PatternContext, x: Tensor, *_: Tensor | None) -> list[Tensor] | None:
    """Those that PyTorch and Keras write."""
    attrs, usual = ctx.attrs, [name.lower() for name in _KINDS[ctx.node.op_type][3]]
    names = [name.lower() for name in ctx.node.attrs.get("activations") or usual]
    is_usual = names in (usual, usual * 2) and attrs.get("linear_before_reset", 1)
    has_extras = (
        attrs["clip"] is not None or attrs.get("input_forget") or ctx.optional(7) is not None
    )
    has_kernel = is_usual and not has_extras and x.dtype == DataType.FLOAT
    return _layer(ctx, x, _as_one_node) if has_kernel else None


@lowering(*_KINDS)
def recurrent(ctx: NodeContext, x: Tensor, *_: Tensor | None) -> list[Tensor]:
    return _layer(ctx, x, _scanned)


def _layer(ctx: NodeContext, x: Tensor, over_time: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
    _, gates, states, usual = _KINDS[ctx.node.op_type]
    ways = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[ctx.attrs["direction"]]
    hidden = ctx.attrs["hidden_size"] or ctx.inputs[2].shape[2]
    if not isinstance(hidden, int):
        raise OrtgradError(f"{ctx.node} has no hidden_size. Export the model again.")
    x = x if x.has_rank else x.assume(dims.unknown(3))
    batch, width = x.shape[1:]

    def each_way(position: int, *shape: dims.Dim) -> Sequence[Any]:
        if (given := ctx.optional(position)) is None:
            return [None] * len(ways)
        parts = _equal_parts(given.assume((len(ways), *shape)), len(ways))
        return [part.squeeze(0) for part in parts]

    rows = gates * hidden
    projections, weights = each_way(1, rows, width), each_way(2, rows, hidden)
    biases, peepholes = each_way(3, 2 * rows), each_way(7, 3 * hidden)
    initial = [each_way(5 + i, batch, hidden) for i in range(states)]
    zeros = full([x.size(1), hidden], 0, x.dtype)
    activations = _activations(ctx, usual * len(ways))

    if (lengths := ctx.optional(4)) is not None:
        lengths = lengths.assume((batch,)).cast(DataType.INT64)
        x = op.Where(_running(x, lengths).unsqueeze(2), x, 0)  # padding may hold anything, NaN too

    results = []
    for i, way in enumerate(ways):
        functions = [next(activations) for _ in usual]
        bias, inner_bias = _biases(biases[i], hidden, ctx.attrs.get("linear_before_reset"))
        direction = _Direction(
            ctx.node, way, lengths, weights[i], inner_bias, peepholes[i], functions, hidden
        )
        projected = op.Gemm(op.Flatten(x, axis=2), projections[i], bias, transB=1)
        projected = projected.reshape([*x.sizes[:2], rows])
        state = [zeros if given[i] is None else given[i] for given in initial]
        y, *final = over_time(direction, projected, state)
        if lengths is not None:  # the runtime ends a sequence of no steps with zeros
            final = [op.Where(lengths.unsqueeze(1) > 0, last, 0) for last in final]
        results.append([y, *final])
    ys, *finals = zip(*results, strict=True)
    return [_stack(ys, 1), *(_stack(lasts, 0) for lasts in finals)]


def _biases(both: Tensor | None, hidden: int, reset_last: int | None) -> tuple[Tensor | None, ...]:
    """The one for the projected input, and the one that a GRU's reset gate multiplies."""
    if both is None:
        return None, None
    outer, inner = _equal_parts(both, 2)
    if not reset_last:
        return outer + inner, None
    gates, new = op.Split(inner, [2 * hidden, hidden], outputs=2)
    return outer + op.Concat(gates, full([hidden], 0, gates.dtype), axis=0), new


def _running(x: Tensor, lengths: Tensor) -> Tensor:
    return arange(x.size(0)).unsqueeze(1) < lengths


def _as_one_node(d: _Direction, projected: Tensor, initial: Sequence[Tensor]) -> Sequence[Tensor]:
    lengths = d.lengths

    def loop(x: Tensor, weight: Tensor, bias: Tensor, ends: Tensor, *state: Tensor) -> list[Tensor]:
        own = replace(d, weight=weight, inner_bias=bias, lengths=None if lengths is None else ends)
        return _scanned(own, x, state)

    bias = full([d.hidden], 0, projected.dtype) if d.inner_bias is None else d.inner_bias
    ends = op.Expand(scalar(projected.size(0)), [projected.size(1)]) if lengths is None else lengths
    inputs = projected, d.weight, bias, ends, *initial
    return recurrence(loop, *inputs, gates=len(initial) + 2, reverse=d.reverse)


def _scanned(d: _Direction, projected: Tensor, initial: Sequence[Tensor]) -> list[Tensor]:
    """The hidden state at each time, then the final states."""
    make_cell, *_ = _KINDS[d.node.op_type]
    cell = make_cell(d)

    def step(*inputs: Tensor) -> list[Tensor]:
        old, (x, *mask) = inputs[: len(initial)], inputs[len(initial) :]
        new = cell(x.mT, *old)
        if not mask:
            return [*new, new[0].mT]
        return [*map(partial(op.Where, *mask), new, old), op.Where(*mask, new[0], 0).mT]

    scanned = [projected] if d.lengths is None else [projected, _running(projected, d.lengths)]
    *final, y = scan(
        step,
        [state.mT for state in initial],
        scanned,
        scan_input_directions=[d.reverse] * len(scanned),
        scan_output_directions=[d.reverse],
    )
    return [y, *(state.mT for state in final)]


def _activations(ctx: NodeContext, usual: list[str]) -> Iterator[Activation]:
    """Each takes the next alpha and beta if it has them."""
    given = [iter(ctx.attrs[f"activation_{name}"] or ()) for name in ("alpha", "beta")]
    names = ctx.node.attrs.get("activations") or usual
    if len(names) < len(usual):
        raise OrtgradError(
            f"{ctx.node} names {len(names)} of its {len(usual)} activations. "
            "Export the model again."
        )
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise OrtgradError(
                f"{ctx.node} has the activation {quoted(name)}, which ONNX does not define. "
                "Export the model again."
            )
        function, defaults = _ACTIVATIONS[name.lower()]
        pairs = zip(given, defaults, strict=False)
        yield partial(function, *(float(next(values, default)) for values, default in pairs))


def _equal_parts(x: Tensor, count: int) -> tuple[Tensor, ...]:
    return (x,) if count == 1 else op.Split(x, num_outputs=count, outputs=count)


def _stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    blocks = [part.unsqueeze(axis) for part in parts]
    return op.Concat(*blocks, axis=axis) if len(blocks) > 1 else blocks[0]
