"""Which tensors and nodes lie between `wrt` and `of`."""

from collections.abc import Collection, Iterable, Sequence

from gradient_builders import traits
from gradient_builders.catalogue import Rule, RuleBook
from gradient_builders.core import DataType, Node, Tensor
from gradient_builders.core.spec import QUANTIZED
from gradient_builders.core.tensor import carries_gradient
from gradient_builders.errors import OrtgradError

_SIZES_AND_PLACES = traits.SHAPE_ONLY | {"ArgMax", "ArgMin", "NonZero"}


def _inputs_in_wrt(node: Node, rule: Rule | None) -> list[Tensor]:
    operands = node.operands
    positions = range(len(operands)) if rule is None or rule.wrt is None else rule.wrt
    chosen = (operands[i] for i in positions if i < len(operands))
    return [x for x in chosen if x is not None]


def differentiable_inputs(node: Node, rule: Rule | None) -> list[Tensor]:
    return list(filter(carries_gradient, _inputs_in_wrt(node, rule)))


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
        self._nodes, self._of, self._stop, self._rules = nodes, list(of), stop, rules
        self.varied = set(wrt)
        candidates = []
        for node in nodes:
            rule = rules.rule(node)
            inputs = [x for x in differentiable_inputs(node, rule) if x in self.varied]
            if inputs:
                outputs = [y for y in differentiable_outputs(node, rule) if y not in stop]
                self.varied.update(outputs)
                candidates.append((node, inputs, outputs))

        useful = set(self._of)
        self.path: list[Node] = []
        for node, inputs, outputs in reversed(candidates):
            if not useful.isdisjoint(outputs):
                useful.update(inputs)
                self.path.append(node)
        self.path.reverse()

    def refuse_lost_gradients(self) -> None:
        """Raise if `of` depends on quantized `varied` tensors in a way that no pattern bridges.

        The reverse pass would see only integers there, and call the gradient zero.
        """
        quantizer: dict[Tensor, Node] = {}
        varied, stop = self.varied, self._stop
        for node in self._nodes:
            rule = self._rules.rule(node)
            inputs = _inputs_in_wrt(node, rule)
            cause = next((quantizer[x] for x in inputs if x in quantizer), None)
            for i, y in enumerate(node.outputs):
                if y in stop or (rule and i in rule.nondifferentiable_outputs):
                    continue
                if cause and y.dtype != DataType.BOOL and node.op_type not in _SIZES_AND_PLACES:
                    quantizer[y] = cause
                elif _quantizes(node, y) and any(x in varied and x not in stop for x in inputs):
                    quantizer[y] = node
        for y in self._of:
            if y in quantizer:
                raise OrtgradError(
                    f"{y.label} depends on what {quantizer[y]} quantizes, through operators on "
                    "integers that ortgrad cannot pass a gradient through. Quantize the model in "
                    "the QDQ format, or name that node's input in stop to treat it as a constant."
                )


def _quantizes(node: Node, y: Tensor) -> bool:
    """A plain cast to integers does not: it is a step function, whose gradient is truly zero."""
    return y.dtype in QUANTIZED and not (node.op_type.startswith("Cast") and y.dtype.is_integer())
