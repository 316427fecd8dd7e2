"""A block takes names of tensors, adds nodes to the model, and returns the name of its result."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.names import Namer

_BASE: ContextVar[onnx.ModelProto] = ContextVar("base")

__all__ = [
    "Abs",
    "Add",
    "Block",
    "Cast",
    "Clip",
    "Constant",
    "Div",
    "InputLike",
    "Log",
    "Mul",
    "Neg",
    "PassThrough",
    "Pow",
    "ReduceMean",
    "ReduceSum",
    "Sigmoid",
    "Sub",
]


@contextmanager
def building_on(model: onnx.ModelProto) -> Iterator[None]:
    token = _BASE.set(model)
    try:
        yield
    finally:
        _BASE.reset(token)


def tensor_names(graph: onnx.GraphProto) -> set[str]:
    stored = {value.name for value in (*graph.input, *graph.initializer)}
    return stored | {name for node in graph.node for name in node.output}


def description(model: onnx.ModelProto, name: str) -> onnx.ValueInfoProto:
    """A tensor's type and shape, as declared or else as inferred."""
    declared = {value.name: value for value in (*model.graph.input, *model.graph.output)}
    if name not in declared:
        declared = {v.name: v for v in onnx.shape_inference.infer_shapes(model).graph.value_info}
    if name not in tensor_names(model.graph):
        raise OrtgradError(f"The model has no tensor {quoted(name)}. Check the name.")
    return onnx.ValueInfoProto(name=name, type=declared[name].type if name in declared else None)


class Block(ABC):
    """Override `build`, which calls other blocks or adds nodes to `self.base` itself."""

    base: onnx.ModelProto

    @abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (base := _BASE.get(None)) is None:
            raise OrtgradError("A block has no model to add to. Give it to generate_artifacts.")
        self.base = base
        return self.build(*args, **kwargs)

    def _fresh(self, name: str) -> str:
        return Namer(tensor_names(self.base.graph))(name)

    def _node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh(f"{op_type}_output")
        self.base.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def _constant(self, value: Any) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.asarray(value, np.float32)))


class _Operator(Block):
    """One node, of the operator that the class is named after."""

    def build(self, *inputs: str) -> str:
        stock = next(kind for kind in type(self).__mro__ if _Operator in kind.__bases__)
        return self._node(stock.__name__, *inputs)


class Add(_Operator): ...


class Sub(_Operator): ...


class Mul(_Operator): ...


class Div(_Operator): ...


class Abs(_Operator): ...


class Log(_Operator): ...


class Neg(_Operator): ...


class Sigmoid(_Operator): ...


class Cast(Block):
    def __init__(self, to: int) -> None:
        self._to = to

    def build(self, x: str) -> str:
        return self._node("Cast", x, to=self._to)


class ReduceSum(Block):
    def __init__(self, keepdims: bool = True) -> None:
        self._keepdims = int(keepdims)

    def build(self, x: str) -> str:
        return self._node("ReduceSum", x, keepdims=self._keepdims)


class ReduceMean(ReduceSum):
    def build(self, x: str) -> str:
        return self._node("ReduceMean", x, keepdims=self._keepdims)


class Pow(Block):
    def __init__(self, exponent: float) -> None:
        self._exponent = exponent

    def build(self, x: str) -> str:
        return self._node("Pow", x, self._constant(self._exponent))


class Clip(Block):
    def __init__(self, clip_min: float | None = None, clip_max: float | None = None) -> None:
        self._limits = clip_min, clip_max

    def build(self, x: str) -> str:
        return self._node(
            "Clip", x, *("" if v is None else self._constant(v) for v in self._limits)
        )


class Constant(Block):
    def __init__(self, value_float: float) -> None:
        self._value = value_float

    def build(self) -> str:
        return self._constant([self._value])


class PassThrough(Block):
    def build(self, *names: str) -> tuple[str, ...]:
        return names


class InputLike(Block):
    """A new input of the model, with the type and shape of the tensor `like`."""

    def __init__(self, like: str) -> None:
        self._like = like

    def build(self, input_name: str | None = None) -> str:
        value = description(self.base, self._like)
        value.name = input_name or self._fresh("input")
        self.base.graph.input.append(value)
        return value.name
