"""The labels that a classifier's columns stand for."""

import json
from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.graph.graph import Graph
from ortgrad.graph.lookups import origin

_KEY = "ortgrad.classes"  # in a model's metadata, as a JSON list


def set_classes(model: ir.Model, classes: Sequence[str] | None) -> None:
    if classes:
        model.metadata_props[_KEY] = json.dumps(list(classes))
    else:
        model.metadata_props.pop(_KEY, None)


def classes_of(model: Graph) -> list[str] | None:
    try:
        classes = json.loads(model.metadata.get(_KEY, "null"))
    except ValueError:
        return None
    return classes if isinstance(classes, list) else _own_labels(model)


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
