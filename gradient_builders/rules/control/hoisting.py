"""Moving work out of the body of a backward Scan, to where it is done once or in bulk."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from gradient_builders import traits
from gradient_builders.core import Node, Tensor, op
from gradient_builders.core.node import producer, source
from gradient_builders.core.pullback import Pullback

Slice = tuple[Tensor, int]
"""A tensor of the body, and the direction in which a stack holds the forward iterations."""

Iteration = Callable[[dict[Tensor, Tensor]], list[Tensor]]


def without_invariants(
    step: Pullback, wanted: Sequence[Tensor], sums: Iterable[Tensor] = ()
) -> Iteration:
    """Computes `wanted`, and leaves outside of the Scan whatever no iteration changes."""
    nodes, changing = step.nodes(wanted), step.changing(wanted, sums)
    made = (y for node in nodes for y in node.outputs)
    outside = {y: y for y in made if y not in changing and y.value is None}
    # On the CPU, Gemm copies a transposed first factor on every call.
    gemms = (node for node in nodes if node.operator == "Gemm" and node.attr("transA"))
    turned = {n: a.mT for n in gemms if (a := n.inputs[0]) is not None and a not in changing}

    def visit(node: Node, original: Node) -> list[Tensor] | None:
        if original not in turned:
            return None
        return [op.Gemm(turned[original], *node.inputs[1:], **{**node.attrs, "transA": None})]

    return lambda given: step.compute(wanted, outside | given, visit)


def gather_coefficients(step: Pullback, stackable: Collection[Tensor]) -> set[Tensor]:
    """Find what is elementwise in `stackable` alone, and so can be computed on whole stacks.

    The gradients are regrouped to make the most of it: `(dy * a) * b` becomes `dy * (a * b)`.
    """
    known = set(stackable)

    def is_known(x: Tensor | None, like: Tensor) -> bool:
        return x is not None and source(x) in known and x.same_shape(like)

    def visit(node: Node, _: Node) -> list[Tensor] | None:
        y = node.outputs[0]
        varying = [x for x in node.inputs if x is None or not (x.is_literal and x.shape == ())]
        if (
            node.operator in (*traits.ARITHMETIC, "Neg")
            and varying
            and all(is_known(x, y) for x in varying)
        ):
            known.add(y)
        for product, b in _operands_of_product(y):
            for dy, a in _operands_of_product(source(product)):
                if source(dy) not in known and is_known(a, y) and is_known(b, y):
                    known.add(coefficient := a * b)
                    return [dy * coefficient]
        return None

    step.regroup(visit)
    return known.difference(stackable)


def _operands_of_product(y: Tensor) -> list[tuple[Tensor, Tensor]]:
    """In both orders, or none if `y` is no product."""
    if not (node := producer(y, "Mul")):
        return []
    a, b = node.input(0), node.input(1)
    return [(a, b), (b, a)]


class Product:
    """The sum over all iterations of one Gemm, made by one large Gemm of the stacked factors.

    `stacked` are stacks that will be there anyway. Any others are in the direction `way`.
    """

    def __init__(self, gemm: Node, way: int, stacked: Iterable[Slice]) -> None:
        self._alpha = gemm.attrs.get("alpha")
        free = {(source(x), False): x for x, direction in stacked if direction == way}
        for (origin, _), y in list(free.items()):
            if (node := producer(origin, "Transpose")) and node.attr("perm") == (1, 0):
                free[source(node.input()), True] = y
        self.slices: list[Slice] = []
        self._turns: list[bool] = []  # whether to transpose, to have the summed axis first
        factors = (gemm.input(0), not gemm.attr("transA")), (gemm.input(1), gemm.attr("transB"))
        for x, turn in factors:
            ready = free.get((source(x), bool(turn)))
            self.slices.append((source(x) if ready is None else ready, way))
            self._turns.append(bool(turn) and ready is None)

    def total(self, stacks: Mapping[Slice, Tensor]) -> Tensor:
        pairs = zip(self.slices, self._turns, strict=True)
        a, b = (op.Flatten(stacks[x].mT if turn else stacks[x], axis=2) for x, turn in pairs)
        return op.Gemm(a, b, alpha=self._alpha, transA=1)


def plain_gemm(dx: Tensor, can_stack: Callable[[Tensor], bool]) -> Node | None:
    """The Gemm that makes `dx`, if it adds nothing and both its factors can be stacked."""
    node = producer(source(dx), "Gemm")
    if node is None or len(node.inputs) > 2:
        return None
    return node if all(x is not None and can_stack(source(x)) for x in node.inputs) else None
