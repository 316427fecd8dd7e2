"""Giving each layer its own copy of a weight that an exporter merged with equal ones."""

from collections.abc import Iterable

import onnx_ir as ir

from ortgrad.graph.traversal import is_standard
from ortgrad.graph.write import shared
from ortgrad.model.parameters import TORCH_KIND_KEY, is_made_up
from ortgrad.model.surgery import Surgeon, behind_identity

_BATCH_NORM_INPUTS = ("input", "weight", "bias", "running_mean", "running_var")


def merged_statistics(model: ir.Model) -> list[ir.Value]:
    """Running statistics that are also another layer's, or a weight. These cannot train as one."""
    norms = [node for node in model.graph if is_standard(node, "BatchNormalization")]
    merged: dict[ir.Value, None] = {}
    for node in norms:
        for position in (3, 4):
            x = (given := node.inputs[position]) and behind_identity(given)
            if x is None or not x.is_initializer():
                continue
            # A layer that is called twice reads the same four tensors, each in the same place.
            if (
                any(
                    reader.inputs[1:] != node.inputs[1:] or place != position
                    for reader, place in x.uses()
                )
                and len(x.uses()) > 1
            ):
                merged[x] = None
    return list(merged)


def untie(model: ir.Model, weights: Iterable[ir.Value]) -> None:
    surgeon = Surgeon(model)
    for x in weights:
        assert x.const_value is not None
        uses = sorted(x.uses(), key=lambda use: (is_standard(use.node, "Identity"), use.idx))
        for node, position in uses[1:]:
            copy = surgeon.weight(_name(x, node, position), shared(x.const_value, ""))
            if TORCH_KIND_KEY in x.metadata_props:
                is_statistic = is_standard(node, "BatchNormalization") and position > 2
                copy.metadata_props[TORCH_KIND_KEY] = "BUFFER" if is_statistic else "PARAMETER"
            node.replace_input_with(position, copy)
            alias = node.outputs[0]
            if is_standard(node, "Identity") and not alias.is_graph_output() and node.graph:
                alias.replace_all_uses_with(copy)
                node.graph.remove(node, safe=True)
                copy.name = alias.name


def _name(x: ir.Value, node: ir.Node, position: int) -> str:
    if is_standard(node, "BatchNormalization"):
        return f"{node.name or node.op_type}.{_BATCH_NORM_INPUTS[position]}"
    name = x.name or ""
    return name if is_made_up(name) else f"{node.name or node.op_type}.{name.rpartition('.')[2]}"
