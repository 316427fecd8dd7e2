"""What operators meant in opsets 7 to 20, said in opset 21."""

from gradient_builders.core import NodeContext, Tensor, op, upgrade

_REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]


@upgrade("Squeeze", "Unsqueeze", "ReduceSum", before=13)
@upgrade(*(f"Reduce{name}" for name in _REDUCTIONS), before=18)
def axes_as_input(
    ctx: NodeContext, x: Tensor, *, axes: tuple[int, ...] | None, keepdims: int | None
) -> Tensor:
    return op[ctx.node.op_type](x, axes or None, keepdims=keepdims)


@upgrade("Softmax", "LogSoftmax", "Hardmax", before=13)
def over_trailing_axes(ctx: NodeContext, x: Tensor, *, axis: int) -> Tensor:
    function = op[ctx.node.op_type]
    if axis == -1 or (x.has_rank and axis == x.rank - 1):
        return function(x, axis=-1)
    return function(op.Flatten(x, axis=axis), axis=-1).reshape_like(x)
