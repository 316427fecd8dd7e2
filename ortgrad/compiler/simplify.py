"""Making a graph smaller with exact rewrites: folding, sharing and a few identities."""

from collections.abc import Callable, Sequence

from gradient_builders import traits
from gradient_builders.core import COMPOSITE, Node, Rewriter, Tensor, constant, emitting
from gradient_builders.core.node import now, site
from ortgrad.compiler import identities  # noqa: F401 (it registers rewrites)
from ortgrad.compiler.forms import nchwc
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.stages import first_rewrite
from ortgrad.graph.validate import node_errors
from ortgrad.graph.write import literal_key

Lower = Callable[[Node], Sequence[Tensor] | None]

_PURE_DOMAINS = (COMPOSITE, nchwc.DOMAIN, traits.KERNELS)


def simplifier(options: CompileOptions, lower: Lower | None = None) -> Rewriter:
    """What `lower` makes of a node is simplified in its place. Without it, composites stay."""
    return Rewriter(visit=_Simplifier(options, lower).visit, exact=True)


class _Simplifier:
    def __init__(self, options: CompileOptions, lower: Lower | None) -> None:
        self._options, self._lower = options, lower
        self._seen: dict[object, Sequence[Tensor]] = {}

    def visit(self, node: Node, _original: Node) -> Sequence[Tensor] | None:
        start = now()
        made_for = node.name.rpartition("/")[0] if node.internal else ""
        with emitting(name=made_for or node.name, internal=True):
            if self._lower and (form := self._lower(node)) is not None:
                return self._again(form, start)
            if node.domain in _PURE_DOMAINS:
                return self._seen.setdefault((site().body, node.domain, _key(node)), node.outputs)
            if (
                node.domain
                or node.op_type in traits.RANDOM
                or node.bodies
                or node.outputs[0].spec.empty
            ):
                return None
            key = (site().body, _key(node))
            if self._options.keep_named and any(y.name for y in node.outputs):
                self._seen.setdefault(key, node.outputs)
                return None
            if (value := node.outputs[0].value) is not None:
                return [constant(value)]
            if key not in self._seen:
                with node_errors(node.op_type, node.name):
                    simpler = first_rewrite("identities", node, self._options.target)
                self._seen[key] = self._again(simpler, start) if simpler else node.outputs
            return self._seen[key]

    def _again(self, outputs: Sequence[Tensor], since: int) -> list[Tensor]:
        return Rewriter(visit=self.visit, exact=True, since=since)(outputs)


def _key(node: Node) -> object:
    """Equal for nodes that compute the same."""
    spec = node.outputs[0].spec
    if spec.value is not None and spec.value.dtype == object and None not in spec.value.flat:
        return spec, tuple(spec.value.flat)  # the same run-time sizes, however they were found
    inputs = tuple(literal_key(x) if x is not None and x.is_literal else x for x in node.inputs)
    return node.op_type, inputs, frozenset(node.attrs.items()), len(node.outputs)
