"""Turning an input of the model into a weight, as a speaker's style vector or a soft prompt."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import reading
from ortgrad.graph.names import select
from ortgrad.guard import protect
from ortgrad.model.surgery import Surgeon


def store_inputs(model: ir.Model, values: Mapping[str, Any]) -> list[str]:
    """Give inputs a stored value. To ONNX that is a default, so the model can still be fed them."""
    if not isinstance(values, Mapping):
        raise OrtgradError('train_inputs gives each input its first value: {"style": array}.')
    graph = model.graph
    inputs = {x.name or "": x for x in graph.inputs if not x.is_initializer()}
    floats = {name: x for name, x in inputs.items() if x.dtype and x.dtype.is_floating_point()}
    names = select(values, floats, "float input of the model", globs_over=())
    others = [x for name, x in inputs.items() if name not in names and x.shape]
    for name in names:
        x = inputs[name]
        rows = next((y for y in others if _is_same_batch(x, y)), None)
        x.const_value = ir.Tensor(_first_value(x, values[name], rows is not None), name=name)
        graph.register_initializer(x)
        if rows is not None:
            _repeat_for_each_row(Surgeon(model), x, rows)
    return names


def _is_same_batch(x: ir.Value, other: ir.Value) -> bool:
    if not x.shape or not other.shape:
        return False
    size = x.shape[0]
    return not isinstance(size, int) and size.value is not None and size == other.shape[0]


def _first_value(x: ir.Value, given: Any, is_one_row: bool) -> Array:
    assert x.dtype is not None
    try:
        if isinstance(given, str | os.PathLike):
            protect(given)
            with reading(given):
                given = np.load(given, allow_pickle=False)
        array = np.array(given, x.dtype.numpy())
    except (TypeError, ValueError, EOFError) as error:
        raise OrtgradError(
            f"The value of {quoted(x.name)} is not numbers. Give an array or an .npy file."
        ) from error
    if x.shape is None:
        return array
    sizes = [1, *x.shape[1:]] if is_one_row else list(x.shape)
    if array.ndim == len(sizes) - 1:
        array = array[None]
    if array.ndim != len(sizes) or any(
        isinstance(size, int) and size != found
        for size, found in zip(sizes, array.shape, strict=True)
    ):
        raise OrtgradError(
            f"The input {quoted(x.name)} is {x.shape}, but its value is {list(np.shape(given))}. "
            + ("Give one row, which all rows then share." if is_one_row else "Reshape it.")
        )
    return array


def _repeat_for_each_row(surgeon: Surgeon, x: ir.Value, rows: ir.Value) -> None:
    graph, uses = surgeon.model.graph, list(x.uses())
    assert x.shape is not None

    def node(op_type: str, *inputs: ir.Value, **attrs: Any) -> ir.Value:
        return surgeon.node(graph, f"{x.name}/{op_type}", op_type, *inputs, **attrs)

    def integers(values: list[int]) -> ir.Value:
        return node("Constant", value=ir.Tensor(np.array(values, np.int64)))

    batch = node("Gather", node("Shape", rows), integers([0]))
    repeated = node("Expand", x, node("Concat", batch, integers([1] * (len(x.shape) - 1)), axis=0))
    for reader, position in uses:
        reader.replace_input_with(position, repeated)
    graph.sort()
