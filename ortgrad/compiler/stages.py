"""Applying the rewrites that are registered for one stage of the compiler."""

from gradient_builders.core import DeviceTarget, Node, Rewriter, Tensor, emitting
from gradient_builders.core.registry import Stage, rewrites_of
from ortgrad.compiler.options import CompileOptions


def first_rewrite(
    stage: Stage, node: Node, target: DeviceTarget, *arguments: object
) -> list[Tensor] | None:
    """What the first rewrite that fits gives for the node's outputs."""
    for entry in rewrites_of(node, [stage], target):
        if (result := entry.function(node, *arguments)) is not None:
            return [result] if isinstance(result, Tensor) else list(result)
    return None


def stage_rewriter(stage: Stage, options: CompileOptions, since: int = -1) -> Rewriter:
    """Rewrites each node once. A result that was computed in a wider type is cast back."""

    def visit(node: Node, _original: Node) -> list[Tensor] | None:
        if not rewrites_of(node, [stage], options.target):
            return None
        with emitting(name=node.name, internal=True):
            if (results := first_rewrite(stage, node, options.target, options)) is None:
                return None
            return [y.cast(old.dtype) for y, old in zip(results, node.outputs, strict=False)]

    return Rewriter(visit=visit, exact=True, since=since)
