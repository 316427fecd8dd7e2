"""A rotary embedding as operators that fuse into one loop, which reads its input as stored."""

from gradient_builders.core import COMPOSITE, Node, Tensor, op
from gradient_builders.core.node import producer
from gradient_builders.core.registry import rewrite
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.patterns.rotary import halves
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

_ROTATE = f"{COMPOSITE}::Rotate"


@rewrite("identities", "Shape")
def _shape_before_rotation(node: Node) -> Tensor | None:
    """Once the rotation is spelled out, a slice would be copied only to be measured."""
    rotation = producer(node.input(), _ROTATE)
    return with_inputs(node, [rotation.input()])[0] if rotation else None


@form(_ROTATE, kernels="cuda")
def in_one_loop(node: Node, options: CompileOptions) -> list[Tensor] | None:
    """A loop reads a slice in place. It fuses a cast only of its own shape, hence the Expand."""
    x, cast = node.input(), producer(node.input(), "Cast")
    if not cast or cast.input().dtype not in options.target.half_types:
        return None
    first, second = (op.Expand(half, [2, 1]).cast(x.dtype) for half in halves(cast.input()))
    return [first * node.input(1) + second * node.input(2)]
