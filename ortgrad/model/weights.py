"""The numbers of a model's weights, wherever they live."""

from collections.abc import Callable

import onnx_ir as ir

from gradient_builders.core import Array
from ortgrad.graph.graph import Graph


def stored(model: Graph, name: str) -> Array:
    data = model.tensors[name].data
    assert data is not None
    return data.numpy()


def hand_over(model: Graph, name: str, get: Callable[[], Array]) -> None:
    """Drop the model's copy of a weight that has a new home, from which `get` reads it."""
    x, origin = model.tensors[name], model.origins.get(name)
    assert x.data is not None
    dtype, shape = x.data.dtype.numpy(), ir.Shape(x.data.shape.numpy())
    x.data = ir.LazyTensor(lambda: ir.Tensor(get().astype(dtype)), x.dtype, shape, name=name)
    if isinstance(origin, ir.Value) and origin.const_value and origin.const_value.shape == shape:
        x.data.name, origin.const_value = origin.name, x.data
