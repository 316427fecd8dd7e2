"""Operators with kinks, said as a decision and a choice that is smooth once that is made."""

from gradient_builders.core import Node, Tensor, op

DECISIONS = frozenset("ArgMax ArgMin Greater GreaterOrEqual Less LessOrEqual MaxPool TopK".split())
"""Their integer and boolean results jump as their float inputs move."""


def as_choice(node: Node) -> list[Tensor] | None:
    """The outputs of `node`, with its decision as a tensor. Ties fall as in the gradient rules."""
    x = node.inputs[0] if node.inputs else None
    if x is None or not x.is_float:
        return None
    match node.operator:
        case "Relu":
            return [op.Where(x > 0, x, 0)]
        case "LeakyRelu":
            return [op.Where(x > 0, x, x * node.attr("alpha"))]
        case "PRelu":
            return [op.Where(x > 0, x, op.Mul(x, node.inputs[1]))]
        case "Clip":
            for bound, beyond in zip(node.inputs[1:], (op.Less, op.Greater), strict=False):
                x = x if bound is None else op.Where(beyond(x, bound), bound, x)
            return [x]
        case "MaxPool":
            _, indices = op.MaxPool(x, outputs=2, **{**node.attrs, "storage_order": 0})
            return [op.Gather(x.reshape([-1]), indices), *node.outputs[1:]]
    return None
