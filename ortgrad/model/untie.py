"""Giving each layer its own copy of a weight that an exporter merged with equal ones."""

import logging
from collections import defaultdict
from collections.abc import Container, Mapping

import onnx_ir as ir

from gradient_builders.errors import quoted
from ortgrad.graph.names import Patterns, listing, select
from ortgrad.graph.traversal import is_standard
from ortgrad.graph.write import shared
from ortgrad.model.contents import is_uniform
from ortgrad.model.owners import Owner, Owners, aliases
from ortgrad.model.parameters import Detector, is_made_up
from ortgrad.model.provenance import FOLDED_FROM_KEY, KIND_KEY, Use
from ortgrad.model.surgery import Surgeon, behind_identity, remove_if_unused, stored

logger = logging.getLogger("ortgrad")

_BATCH_NORM_INPUTS = ("input", "weight", "bias", "running_mean", "running_var")

Parted = dict[str, str]
"""The name of each new weight, and that of the initializer which it was merged into."""


def untie(model: ir.Model, wanted: bool | Patterns | None, *, statistics: bool = True) -> Parted:
    """Changes the model itself.

    Args:
        wanted: By default each of the source model's weights is stored once again. Otherwise each
            reader gets a copy: of these initializers or, with True, of all that look merged.
        statistics: Part merged running statistics regardless, so that they can be updated.
    """
    initializers, parted = model.graph.initializers, Parted()
    if wanted is None:
        parted, picked = _by_owner(model), []
    elif isinstance(wanted, bool):
        picked = [x for x in initializers.values() if wanted and _looks_merged(x)]
    else:
        picked = [initializers[name] for name in select(wanted, initializers, "initializer")]
    if statistics:
        picked += [x for x in _merged_statistics(model) if x not in picked]
    if picked:
        surgeon = Surgeon(model)
        for x in picked:
            parted |= _part(surgeon, x, _each_reader_its_own(x))
    if parted:
        merged = listing(dict.fromkeys(parted.values()), most=3)
        logger.info("The exporter merged equal weights (%s). Each layer gets its own.", merged)
    return parted


def merging_objection(model: ir.Model, trained: Container[str]) -> str | None:
    """Why these weights would not train as in the source model, even after `untie`."""
    for name, other in Owners(model).inseparable().items():
        if name in trained:
            return (
                f"The exporter merged {quoted(other)} with the equal {quoted(name)}, and the nodes "
                "that read them too, so they cannot be trained apart. Export with optimize=False, "
                "or pass untie=False (--no-untie) to train all merged weights as one."
            )
    return None


def _by_owner(model: ir.Model) -> Parted:
    if model.producer_name == "ortgrad":  # a backward pass reads each weight again
        return {}
    weights = {
        x: data
        for x in model.graph.initializers.values()
        if len(x.uses()) > 1 or aliases(x)
        if (data := stored(x)) is not None and data.dtype.is_floating_point()
    }
    if not weights:
        return {}
    owners, surgeon, detector, parted = Owners(model), Surgeon(model), Detector(model), Parted()
    # Matrices come first, since a bias is known by its layer's matrix.
    for x in sorted(weights, key=lambda x: len(weights[x].shape) < 2):
        readers = owners.of_readers(x)
        if len({owner.identity for owner in readers.values()}) < 2:
            continue
        # Equal masks and tables stay as one. Ones and zeros may stand for any kind of tensor.
        is_named = any(owner.name not in (None, x.name) for owner in readers.values())
        if detector.is_parameter(x) or (is_named and is_uniform(weights[x].numpy())):
            own_first = sorted(readers.items(), key=lambda item: item[1].name != x.name)
            parted |= _part(surgeon, x, dict(own_first))
    return parted


def _part(surgeon: Surgeon, x: ir.Value, readers: Mapping[Use, Owner]) -> Parted:
    """Give each owner a copy of `x`, except the first."""
    assert x.const_value is not None
    groups: defaultdict[object, list[Use]] = defaultdict(list)
    for use, owner in readers.items():
        groups[owner.identity].append(use)
    parted = Parted()
    for uses in list(groups.values())[1:]:
        owner, (node, position) = readers[uses[0]], uses[0]
        read = [reader.inputs[at] for reader, at in uses]
        alias = next((y.name for y in read if y is not None and y is not x), None)
        wanted = owner.name or _name(x, node, position)
        copy = surgeon.weight(wanted, shared(x.const_value, ""))
        if owner.kind and owner.name:
            copy.metadata_props[KIND_KEY] = owner.kind
        elif owner.kind:
            copy.metadata_props[FOLDED_FROM_KEY] = repr([owner.identity])
        for reader, at in uses:
            reader.replace_input_with(at, copy)
        remove_if_unused(y for y in read if y is not x)
        if alias and not any(y and y.uses() for y in read if y is not x):
            copy.name = alias
        parted[copy.name or ""] = x.name or ""
    return parted


def _looks_merged(x: ir.Value) -> bool:
    readers, data = x.consumers(), x.const_value
    if len(x.uses()) < 2 or data is None or data.size < 2 or not data.dtype.is_floating_point():
        return False
    if any(is_standard(n, "Identity") and not is_made_up(n.outputs[0].name or "") for n in readers):
        return True
    is_vector = data.size in data.shape.numpy()
    return is_vector and not is_made_up(x.name or "") and is_uniform(data.numpy())


def _merged_statistics(model: ir.Model) -> list[ir.Value]:
    """Running statistics that are also another layer's, or a weight. These cannot train as one."""
    norms = [node for node in model.graph if is_standard(node, "BatchNormalization")]
    merged: dict[ir.Value, None] = {}
    for node in norms:
        for position in (3, 4):
            x = (given := node.inputs[position]) and behind_identity(given)
            if x is None or not x.is_initializer() or len(x.uses()) < 2:
                continue
            # A layer that is called twice reads the same four tensors, each in the same place.
            if any(n.inputs[1:] != node.inputs[1:] or place != position for n, place in x.uses()):
                merged[x] = None
    return list(merged)


def _each_reader_its_own(x: ir.Value) -> dict[Use, Owner]:
    """The readers of one Identity count as one."""
    owners: dict[Use, Owner] = {}
    for use in sorted(x.uses(), key=lambda use: (is_standard(use.node, "Identity"), use.idx)):
        is_statistic = is_standard(use.node, "BatchNormalization") and use.idx > 2
        kind = "BUFFER" if is_statistic else "PARAMETER"
        owner = Owner(use, _name(x, *use), kind if KIND_KEY in x.metadata_props else None)
        y = use.node.outputs[0]
        is_alias = is_standard(use.node, "Identity") and not y.is_graph_output()
        owners |= dict.fromkeys(y.uses() if is_alias else [use], owner)
    return owners


def _name(x: ir.Value, node: ir.Node, position: int) -> str:
    if is_standard(node, "BatchNormalization"):
        return f"{node.name or node.op_type}.{_BATCH_NORM_INPUTS[position]}"
    name = x.name or ""
    return name if is_made_up(name) else f"{node.name or node.op_type}.{name.rpartition('.')[2]}"
