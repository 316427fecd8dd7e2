"""The names that a model's metadata gives to its classes and to its inputs' columns."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ortgrad.graph.graph import Graph
from ortgrad.graph.lookups import origin

_KEY = "ortgrad.classes"  # in a model's metadata, as a JSON list
_COLUMNS_KEY = "ortgrad.columns"  # a JSON object, with such a list for each key of a batch


def set_classes(model: ir.Model, classes: Sequence[str] | None) -> None:
    if classes:
        model.metadata_props[_KEY] = json.dumps(list(classes))
    else:
        model.metadata_props.pop(_KEY, None)


def set_columns(model: ir.Model, columns: Mapping[str, Sequence[str]] | None) -> None:
    if columns:
        model.metadata_props[_COLUMNS_KEY] = json.dumps(columns)


def classes_of(model: Graph) -> list[str] | None:
    classes = _stored(model, _KEY)
    return classes if isinstance(classes, list) else _own_labels(model)


def columns_of(model: Graph) -> dict[str, list[str]]:
    stored = _stored(model, _COLUMNS_KEY)
    entries = stored.items() if isinstance(stored, dict) else ()
    return {key: list(map(str, names)) for key, names in entries if isinstance(names, list)}


def _stored(model: Graph, key: str) -> Any:
    try:
        return json.loads(model.metadata.get(key, "null"))
    except ValueError:
        return None


def _own_labels(model: Graph) -> list[str] | None:
    """What a classifier that outputs a label, as scikit-learn's do, calls its columns."""
    for output in model.outputs.values():
        node = origin(output).node
        if node is None or node.op_type != "Gather":
            continue
        table, index = node.inputs
        assert table is not None and index is not None
        labels = table.spec.value if table.data is None else table.data.numpy()
        picker = origin(index).node
        if labels is not None and labels.ndim == 1 and picker and picker.op_type == "ArgMax":
            names = [x.decode() if isinstance(x, bytes) else str(x) for x in labels.tolist()]
            return None if labels.tolist() == list(range(len(labels))) else names
    return None
