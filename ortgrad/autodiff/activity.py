"""Which tensors and nodes lie between `wrt` and `of`."""

from collections.abc import Collection, Iterable, Sequence

from gradient_builders.catalogue import Rule, RuleBook
from gradient_builders.core import Node, Tensor


def carries_gradient(tensor: Tensor | None) -> bool:
    # Optional values and maps may hold floats, so they count, and the walk asks for a rule.
    return tensor is not None and (tensor.is_float or tensor.spec.kind == "other")


def differentiable_inputs(node: Node, rule: Rule | None) -> list[Tensor]:
    operands = node.operands
    positions = range(len(operands)) if rule is None or rule.wrt is None else rule.wrt
    chosen = (operands[i] for i in positions if i < len(operands))
    return [x for x in chosen if x is not None and carries_gradient(x)]


def differentiable_outputs(node: Node, rule: Rule | None) -> list[Tensor]:
    excluded = rule.nondifferentiable_outputs if rule else ()
    return [y for i, y in enumerate(node.outputs) if carries_gradient(y) and i not in excluded]


class Activity:
    """A tensor is `varied` if it depends on `wrt`. A node is on the `path` if `of` feels that."""

    def __init__(
        self,
        nodes: Sequence[Node],
        of: Iterable[Tensor],
        wrt: Iterable[Tensor],
        stop: Collection[Tensor],
        rules: RuleBook,
    ) -> None:
        self.varied = set(wrt)
        candidates = []
        for node in nodes:
            rule = rules.rule(node)
            inputs = [x for x in differentiable_inputs(node, rule) if x in self.varied]
            if inputs:
                outputs = [y for y in differentiable_outputs(node, rule) if y not in stop]
                self.varied.update(outputs)
                candidates.append((node, inputs, outputs))

        useful = set(of)
        self.path: list[Node] = []
        for node, inputs, outputs in reversed(candidates):
            if not useful.isdisjoint(outputs):
                useful.update(inputs)
                self.path.append(node)
        self.path.reverse()
