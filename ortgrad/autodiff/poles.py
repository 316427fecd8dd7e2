"""Which gradients can hold an infinity that a mask has yet to remove, as in sqrt(relu(x)).

Masks multiply, which is fast but makes NaN of 0 × inf. Under these gradients they select.
"""

from collections.abc import Collection, Iterable, Sequence

from gradient_builders import traits
from gradient_builders.catalogue import RuleBook
from gradient_builders.core import Node, Tensor, nested
from gradient_builders.core.properties import Property, is_single, properties
from gradient_builders.formulas import singular_input
from ortgrad.autodiff.activity import Activity

# If any element of their output gradient is not finite, neither is the gradient of each input.
_UNMASKED = traits.MOVEMENT | traits.MATMUL | traits.ARITHMETIC | traits.SOFTMAX
_UNMASKED |= {"Einsum", "Neg", "Cast", "Exp", "Tanh", "Sigmoid", "Gelu", "ReduceSum", "ReduceMean"}
_UNMASKED |= {"GlobalAveragePool", "BatchNormalization", "LayerNormalization"}


def singular_nodes(
    activity: Activity,
    results: Iterable[Tensor],
    seeded: Sequence[tuple[Tensor, Tensor]],
    rules: RuleBook,
    *,
    is_singular: bool,
) -> set[Node]:
    """The nodes of the path whose rules must expect an infinite gradient.

    An infinity is followed from each pole, and from all of `seeded` if `is_singular`, until it is
    sure to spoil the gradient of one of `results` whatever the masks do. A network that is being
    trained therefore pays for a pole in its loss only after its last layer.
    """
    spoiled = set(results)
    for node in activity.path:
        if node.operator in _UNMASKED and not spoiled.isdisjoint(node.inputs):
            spoiled.update(node.outputs)

    infinite = {y for y, _ in seeded if is_singular}
    # The caller's own code may have a pole right after the model. Following that guess beyond the
    # last operator would slow every gradient by an input.
    given = {y for y, seed in seeded if spoiled and _is_fed(seed)}
    found = set()
    for node in reversed(activity.path):
        outputs = [y for y in node.outputs if y not in spoiled]
        if not infinite.isdisjoint(outputs) or _has_pole(node, activity.varied, rules):
            found.add(node)
            infinite.update(x for x in node.operands if x is not None)
        elif not given.isdisjoint(outputs):
            found.add(node)
            if node.operator in traits.MOVEMENT or node.operator in ("Cast", "Concat"):
                given.update(x for x in node.operands if x is not None)
    return found


def _is_fed(seed: Tensor) -> bool:
    return seed.node is None and seed.data is None and not is_single(seed)


def _has_pole(node: Node, varied: Collection[Tensor], rules: RuleBook) -> bool:
    for inner in nested([node]) if node.bodies else [node]:
        if rules.users_rule(inner):
            return True
        if (x := singular_input(inner)) is not None:
            # A zero among constants, or in a number that scales everything, is no accident.
            is_scale = is_single(x) or Property.FIXED in properties(x)
            if x in varied or not is_scale or (inner is not node and x.data is None):
                return True
    return False
