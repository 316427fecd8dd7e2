"""What a task asks of its data."""

from dataclasses import replace
from typing import Any

import numpy as np

from gradient_builders.core import Tensor, dims
from ortgrad.data import BatchChecker, Field, fixed_batch_size, pad_batch
from ortgrad.graph.graph import Graph
from ortgrad.training.task import Task

_KEEP_VALUES = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


class Feeder:
    """Checks batches, and fills up those that are too short for a model with a fixed batch size.

    Attributes:
        fields: For a set of rows, whose keys all have the same length.
        batch_fields: For ready-made batches, where an axis with a name of its own has any length.
    """

    def __init__(self, task: Task) -> None:
        self._rows_name = task.rows_name
        inputs, ranges = task.model.inputs, _index_ranges(task.model)
        tensors = [*inputs.values(), *(target.tensor for target in task.targets.values())]
        batch = next((x.shape[0] for x in inputs.values() if x.spec.shape), None)
        self.fields = [_field(name, x, batch, valid=ranges.get(x)) for name, x in inputs.items()]
        self.fields += [
            _field(name, t.tensor, batch, valid=t.valid, ignore_index=t.ignore_index, target=True)
            for name, t in task.targets.items()
        ]
        self.batch_fields = [
            replace(field, per_row=False) if x.spec.shape and x.shape[0] != batch else field
            for field, x in zip(self.fields, tensors, strict=True)
        ]
        self.fixed_size = fixed_batch_size(self.fields)
        self.check = BatchChecker(self.batch_fields, any_rows=True)

    def filled(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """A short batch comes back padded, and with the number of its real rows."""
        if self.fixed_size is None:
            return arrays
        padded, rows = pad_batch(arrays, self.fields)
        return arrays if rows == self.fixed_size else {**padded, self._rows_name: np.array(rows)}


def _field(name: str, x: Tensor, batch: dims.Dim | None, **details: Any) -> Field:
    shape = x.spec.shape
    per_row = True
    if shape and shape[0] != batch:  # a recurrent state, say, or a table that every batch shares
        per_row = not isinstance(shape[0], int) and (isinstance(batch, int) or batch not in shape)
    sizes = None if shape is None else tuple(n if isinstance(n, int) else None for n in shape)
    return Field(name, x.dtype.numpy(), sizes, per_row=per_row, **details)


def _index_ranges(model: Graph) -> dict[Tensor, range]:
    """The ids that each input may hold, where it picks rows of an embedding."""
    sizes: dict[Tensor, int] = {}
    for node in model.nodes:
        if node.op_type != "Gather":
            continue
        table, ids = node.inputs
        while ids is not None and ids.node and ids.node.op_type in _KEEP_VALUES:
            ids = ids.node.inputs[0]
        if table is not None and table.data is not None and ids is not None and not ids.is_float:
            size = table.data.shape.numpy()[node.attr("axis")]
            sizes[ids] = min(size, sizes.get(ids, size))
    return {ids: range(size) for ids, size in sizes.items()}
