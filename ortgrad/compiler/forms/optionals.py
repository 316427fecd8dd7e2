"""Optional values on CUDA."""

from functools import partial

from gradient_builders.core import Body, Node, Tensor, cond
from gradient_builders.core.registry import rewrite
from gradient_builders.core.rewrite import replay
from gradient_builders.core.sequences import as_optional, as_sequence
from ortgrad.compiler.options import CompileOptions


@rewrite("cuda_forms", "If")
def _returning_sequences(node: Node, _options: CompileOptions) -> list[Tensor] | None:
    """The runtime crashes on a branch that returns an empty optional and a tensor on the device."""
    optionals = [y.spec.kind == "other" and y.has_rank for y in node.outputs]
    if all(optionals) or not any(optionals):
        return None

    def wrapped(branch: Body) -> list[Tensor]:
        pairs = zip(replay(branch, []), optionals, strict=True)
        return [as_sequence(y) if is_optional else y for y, is_optional in pairs]

    branches = (partial(wrapped, node.attrs[name]) for name in ("then_branch", "else_branch"))
    pairs = zip(cond(node.input(), *branches), optionals, strict=True)
    return [as_optional(y) if is_optional else y for y, is_optional in pairs]
