"""RNN, GRU and LSTM, as one large product for the inputs and a Scan for the rest.

Inside the Scan a state is [hidden, batch]. That makes the recurrent weight the first factor of its
product, which the CPU reads in place. As the second it would be repacked in every iteration.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gradient_builders.core import NodeContext, Tensor, arange, dims, full, lowering, op, scan
from gradient_builders.errors import OrtgradError, quoted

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
    """What the cell of one direction is made from."""

    weight: Tensor  # the recurrent one
    biases: Sequence[Tensor]  # for the input and for the state, or none
    peepholes: Tensor | None
    activations: Sequence[Activation]
    hidden: int
    attrs: dict[str, Any]

    @property
    def bias(self) -> Tensor | None:
        return self.biases[0] + self.biases[1] if self.biases else None

    def clip(self, x: Tensor) -> Tensor:
        limit = self.attrs["clip"]
        return x if limit is None else op.Clip(x, -limit, limit)


def _rnn(d: _Direction) -> tuple[Cell, Tensor | None]:
    """Like the others, it returns the cell and the bias for the projected input."""
    (f,) = d.activations
    return lambda x, h: [f(d.clip(x + op.Gemm(d.weight, h)))], d.bias


def _gru(d: _Direction) -> tuple[Cell, Tensor | None]:
    f, g = d.activations
    sizes = [2 * d.hidden, d.hidden]
    gate_weight, new_weight = op.Split(d.weight, sizes, outputs=2)
    bias, inner_bias, reset_last = d.bias, None, d.attrs["linear_before_reset"]
    if reset_last and d.biases:
        gate_bias, new_bias = op.Split(d.biases[1], sizes, outputs=2)
        bias = d.biases[0] + op.Concat(gate_bias, full([d.hidden], 0, gate_bias.dtype), axis=0)
        inner_bias = new_bias.unsqueeze(1)

    def cell(x: Tensor, h: Tensor) -> list[Tensor]:
        x_gates, x_new = op.Split(x, sizes, outputs=2)
        update, reset = _equal_parts(f(d.clip(x_gates + op.Gemm(gate_weight, h))), 2)
        if reset_last:
            recurrent = reset * op.Gemm(new_weight, h, inner_bias)
        else:
            recurrent = op.Gemm(new_weight, reset * h)
        new = g(d.clip(x_new + recurrent))
        return [new + update * (h - new)]

    return cell, bias


def _lstm(d: _Direction) -> tuple[Cell, Tensor | None]:
    f, g, squash = d.activations
    peepholes = () if d.peepholes is None else _equal_parts(d.peepholes.unsqueeze(1), 3)

    def cell(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        *gates, new = _equal_parts(x + op.Gemm(d.weight, h), 4)

        def gate(which: int, seen: Tensor) -> Tensor:
            return f(d.clip(gates[which] + peepholes[which] * seen if peepholes else gates[which]))

        admit = gate(0, c)
        keep = 1 - admit if d.attrs["input_forget"] else gate(2, c)
        c = keep * c + admit * g(d.clip(new))
        return [gate(1, c) * squash(c), c]

    return cell, d.bias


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


@lowering(*_KINDS)
def recurrent(
    ctx: NodeContext, x: Tensor, *_: Tensor | None, direction: str, hidden_size: int | None
) -> list[Tensor]:
    make_cell, gates, states, usual = _KINDS[ctx.node.op_type]
    ways = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
    hidden = hidden_size or ctx.inputs[2].shape[2]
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
    zeros = full([hidden, x.size(1)], 0, x.dtype)
    activations = _activations(ctx, usual * len(ways))

    running = None
    if (lengths := ctx.optional(4)) is not None:
        times = arange(x.size(0)).unsqueeze(1)
        running = times < lengths.assume((batch,)).cast(times.dtype)
        x = op.Where(running.unsqueeze(2), x, 0)  # the padding may hold anything, NaN too

    results = []
    for i, way in enumerate(ways):
        halves = () if biases[i] is None else _equal_parts(biases[i], 2)
        functions = [next(activations) for _ in usual]
        cell, bias = make_cell(
            _Direction(weights[i], halves, peepholes[i], functions, hidden, ctx.attrs)
        )
        projected = op.Gemm(op.Flatten(x, axis=2), projections[i], bias, transB=1)
        state = [zeros if given[i] is None else given[i].mT for given in initial]
        results.append(_run(cell, projected.reshape([*x.sizes[:2], rows]), state, running, way))
    y, *final = zip(*results, strict=True)
    return [_stack(y, 1), *(_stack(state, 0) for state in final)]


def _run(
    cell: Cell, projected: Tensor, initial: list[Tensor], running: Tensor | None, way: int
) -> list[Tensor]:
    """The hidden state at each time, then the final states."""

    def step(*inputs: Tensor) -> list[Tensor]:
        old, (x, *mask) = inputs[: len(initial)], inputs[len(initial) :]
        new = cell(x.mT, *old)
        if not mask:
            return [*new, new[0].mT]
        return [*map(partial(op.Where, *mask), new, old), op.Where(*mask, new[0], 0).mT]

    scanned = [projected] if running is None else [projected, running]
    *final, y = scan(
        step,
        initial,
        scanned,
        scan_input_directions=[way] * len(scanned),
        scan_output_directions=[way],
    )
    if running is not None:  # the runtime ends a sequence of no steps with zeros
        final = [op.Where(running.slice(0, 0, 1), state, 0) for state in final]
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
