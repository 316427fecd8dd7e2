"""Which axis of a tensor holds its classes or features, as far as the graph tells."""

from collections.abc import Iterator

from gradient_builders import traits
from gradient_builders.core import Node, Tensor
from ortgrad.graph import quotients
from ortgrad.graph.probabilities import is_fixed

_KEEPING_AXES = (traits.ELEMENTWISE | traits.POOL | traits.SOFTMAX) | frozenset(
    "Resize Dropout BatchNormalization LayerNormalization InstanceNormalization "
    "GroupNormalization".split()
)


def softmax_axis(y: Tensor) -> int | None:
    """That along which `y` has been normalised, by an operator or by a formula."""
    for node, axes in _lineage(y):
        if node.operator in traits.SOFTMAX:
            return axes[int(node.attr("axis"))]
        if share := quotients.normalized(node) or quotients.log_normalized(node):
            return axes[share[1][0]] if len(share[1]) == 1 else None
        if len(computed_inputs(node)) > 1:
            break
    return None


def layer_axis(y: Tensor) -> int | None:
    """That of the output channels of the linear layer or the convolution that makes `y`."""
    for node, axes in _lineage(y):
        if node.operator in ("Conv", "ConvTranspose"):
            return axes[1]
        if node.op_type in ("MatMul", "MatMulNBits") and is_fixed(node.input(1)):
            return axes[-1]
    return None


def _lineage(y: Tensor) -> Iterator[tuple[Node, list[int]]]:
    """The nodes that `y` has its axes from, each with the place in `y` of its own result's axes."""
    axes = list(range(y.rank)) if y.has_rank else []
    while (node := y.node) and y.has_rank and y.rank == len(axes):
        yield node, axes
        computed = computed_inputs(node)
        if node.operator == "If":
            y = node.bodies[0].outputs[node.outputs.index(y)]
        elif node.operator == "Transpose":
            order = node.attr("perm") or range(y.rank)[::-1]
            y, axes = node.input(), [axes[order.index(axis)] for axis in range(y.rank)]
        elif computed and (node.operator in _KEEPING_AXES or _keeps_rows_whole(node)):
            y = computed[0]
        else:
            return


def computed_inputs(node: Node) -> list[Tensor]:
    return [x for x in node.inputs if x is not None and x.is_float and not is_fixed(x)]


def _keeps_rows_whole(node: Node) -> bool:
    """As an idle reshape does, and the slice that drops a short batch's padding."""
    x, y = node.input(), node.outputs[0]
    is_move = node.operator in traits.VIEW or node.operator == "Slice"
    return is_move and x.has_rank and x.shape[1:] == y.shape[1:]
