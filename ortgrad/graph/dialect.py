"""Bringing single nodes to opset 21, and lowering them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import (
    DataType,
    Node,
    NodeContext,
    Rewriter,
    Tensor,
    emitting,
    op,
    schemas,
    topological,
)
from gradient_builders.core.node import now
from gradient_builders.core.registry import Rewrite, apply_rewrite, registered, rewrites_of
from gradient_builders.errors import OrtgradError
from ortgrad.graph.validate import node_errors

Outputs = Sequence[Tensor | None]

NEWEST_OPSET = 29
"""Up to here, a test holds each change of an operator against its upgrade."""


def apply_lowerings(node: Node, lowerings: Sequence[Rewrite]) -> Outputs | None:
    """The outputs of `node` by the first of `lowerings` that applies."""
    for lowering in lowerings:
        outputs = stand_in(node, partial(apply_rewrite, lowering.function, NodeContext(node)))
        if outputs is not None:
            return outputs
    return None


def stand_in(node: Node, make: Callable[[], Any]) -> Outputs | None:
    """Call `make` for tensors that take the place of the outputs of `node`."""
    start = now()
    with node_errors(node.op_type, node.name), emitting(name=node.name, internal=True):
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


def canonicalize(
    node: Node, rules: RuleBook, expand: Callable[[Node], Outputs | None]
) -> Outputs | None:
    """Bring a new node into the dialect. None means that it stays, perhaps relabelled.

    `expand` says a node by the definition in its schema.
    """
    outputs = _upgraded(node, rules)
    if outputs is None:
        _relabel(node, rules)
        if rules.users_rule(node):
            return None
        is_foreign = bool(node.domain) or node.version != schemas.OPSET
        due = [entry for entry in rewrites_of(node) if is_foreign or entry.stage == "read"]
        outputs = apply_lowerings(node, due)
        if outputs is None:
            return expand(node) if is_foreign else None
    rewrite = Rewriter(
        visit=lambda new, _: canonicalize(new, rules, expand), exact=True, since=node.serial
    )
    rewrite(y for y in outputs if y is not None)
    return [None if y is None else rewrite[y] for y in outputs]


def _upgraded(node: Node, rules: RuleBook) -> Outputs | None:
    if node.domain or (node.version > schemas.OPSET and rules.users_rule(node)):
        return None
    upgrades = [entry for entry in rewrites_of(node) if schemas.OPSET not in entry.opsets]
    outputs = apply_lowerings(node, upgrades)
    if outputs is not None and node.version < schemas.OPSET:
        # The node that now does the work takes the name, and so a user's rule.
        made = topological(outputs, since=node.serial)
        kin = (node.op_type, "ScatterElements", "Resize")  # the last two have been renamed
        heir = ([new for new in made if new.op_type in kin] or made)[-1]
        heir.name, heir.internal = node.name, node.internal
    return outputs


def _relabel(node: Node, rules: RuleBook) -> None:
    """Move a standard node that has no upgrade to opset 21, if it means the same there."""
    if node.domain or node.version == schemas.OPSET:
        return
    theirs = node.schema
    if theirs is None:
        is_known = registered(("", node.op_type)) or rules.users_rule(node)
        if schemas.find(node.op_type) or not is_known:
            raise OrtgradError(
                f"{node} is not an operator of opset {node.version}. "
                "Export the model again with standard operators."
            )
        node.version = schemas.OPSET  # one that the runtime keeps in the default domain
    elif _has_changed_unseen(theirs):
        raise OrtgradError(
            f"{node} changed in opset {theirs.since_version}, and this ortgrad knows opsets up to "
            f"{NEWEST_OPSET}. Upgrade ortgrad, or export the model with an older opset."
        )
    elif _fits_dialect(node):
        known = schemas.defaults(node.op_type, "", schemas.OPSET)
        node.attrs = {name: value for name, value in node.attrs.items() if name in known}
        node.version = schemas.OPSET
    elif node.version < schemas.OPSET:
        raise OrtgradError(
            f"ortgrad cannot bring {node} from opset {node.version} to opset {schemas.OPSET}. "
            "Export the model with a newer opset."
        )


def _has_changed_unseen(schema: schemas.Schema) -> bool:
    """Whether an installed onnx that is newer than ortgrad describes an operator anew."""
    seen = schemas.find(schema.name, "", NEWEST_OPSET)
    if schema.since_version <= NEWEST_OPSET or seen is None:
        return False
    return schema.doc != seen.doc or schema.attributes.keys() != seen.attributes.keys()


def _fits_dialect(node: Node) -> bool:
    """Whether opset 21 has the node's operator, with its attributes and types."""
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
    return node.version < schemas.OPSET or _types_fit(node, ours)


def _types_fit(node: Node, schema: schemas.Schema) -> bool:
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    bound: dict[str, DataType] = {}
    for tensors, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for position, x in enumerate(tensors):
            formal = formals[min(position, len(formals) - 1)]
            if x is None or x.spec.kind != "tensor":
                continue
            kinds = allowed.get(formal.type_str, [formal.type_str])
            if not any(f"tensor({x.dtype.name.lower()})" in kind for kind in kinds):
                return False
            if formal.is_homogeneous and bound.setdefault(formal.type_str, x.dtype) != x.dtype:
                return False
    return len(node.inputs) <= schema.max_input
