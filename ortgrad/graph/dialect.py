"""Bringing single nodes to opset 21, and lowering them."""

from collections.abc import Callable, Sequence
from typing import Any

from gradient_builders.core import (
    DataType,
    Node,
    NodeContext,
    Tensor,
    emitting,
    op,
    schemas,
    topological,
)
from gradient_builders.core.node import now
from gradient_builders.core.registry import Lowering, invoke
from gradient_builders.errors import OrtgradError

Outputs = Sequence[Tensor | None]


def apply_lowerings(node: Node, lowerings: Sequence[Lowering]) -> Outputs | None:
    """The outputs of `node` by the first of `lowerings` that applies."""
    for lowering in lowerings:
        outputs = stand_in(node, lambda: invoke(lowering.function, NodeContext(node), node.inputs))  # noqa: B023
        if outputs is not None:
            return outputs
    return None


def stand_in(node: Node, make: Callable[[], Any]) -> Outputs | None:
    """Call `make` for tensors that take the place of the outputs of `node`."""
    start = now()
    with emitting(name=node.name, internal=True):
        result = make()
        if result is None:
            return None
        outputs = [result] if isinstance(result, Tensor) else list(result)[: len(node.outputs)]
        outputs += [None] * (len(node.outputs) - len(outputs))
        if any(new is None and old.name for old, new in zip(node.outputs, outputs, strict=True)):
            raise OrtgradError(
                f"ortgrad cannot compute every output of {node} from standard operators. "
                "Remove the outputs that the model does not need."
            )
        # Each output must be a tensor of its own, or `wrt` and `stop` would reach too far.
        only = outputs[0] if len(outputs) == 1 else None
        if only is not None and only.node is not None and only.node.serial > start:
            return outputs
        return [None if y is None else op.Identity(y) for y in outputs]


def hand_over_identity(node: Node, outputs: Outputs) -> None:
    """Let the node that does the work of an upgraded `node` take its name, and so its rule."""
    made = topological(outputs, since=node.serial)
    heirs = [new for new in made if new.op_type == node.op_type] or made
    heirs[-1].name, heirs[-1].internal = node.name, node.internal


def fits_dialect(node: Node) -> bool:
    """Whether a standard node of another opset, with no upgrade, means the same in opset 21."""
    ours, theirs = schemas.find(node.op_type), node.schema
    if ours is None or theirs is None or ours.deprecated:
        return False
    if ours.since_version == theirs.since_version:
        return True
    defaults = schemas.defaults(node.op_type, "", node.version)
    if any(
        name not in ours.attributes and v != defaults.get(name) for name, v in node.attrs.items()
    ):
        return False
    if node.version < schemas.OPSET:
        return True
    allowed = {
        kind for constraint in ours.type_constraints for kind in constraint.allowed_type_strs
    }
    allowed |= {formal.type_str for formal in (*ours.inputs, *ours.outputs)}
    tensors = [t for t in (*node.inputs, *node.outputs) if t is not None]
    return len(node.inputs) <= ours.max_input and all(_type(t.dtype) in allowed for t in tensors)


def _type(dtype: DataType) -> str:
    return f"tensor({dtype.name.lower()})"


def relabel(node: Node) -> None:
    """Move a node that nothing reads yet, and that `fits_dialect`, to opset 21."""
    known = schemas.defaults(node.op_type, "", schemas.OPSET)
    node.attrs = {name: value for name, value in node.attrs.items() if name in known}
    node.version = schemas.OPSET
