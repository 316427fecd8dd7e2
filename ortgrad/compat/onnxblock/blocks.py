"""A block takes names of tensors, adds nodes to the model, and returns the name of its result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradient_builders.core.schemas import ML
from ortgrad.compat.onnxblock.context import current_base, description, tensor_names
from ortgrad.graph.names import Namer


class Block(ABC):
    """Override `build`, which calls other blocks or adds nodes to `self.base` itself."""

    base: onnx.ModelProto

    @abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.base = current_base()
        return self.build(*args, **kwargs)

    def infer_shapes_on_base(self) -> onnx.ModelProto:
        return onnx.shape_inference.infer_shapes(self.base)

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


class SequenceConstruct(_Operator): ...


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


class ReduceAllL2(Block):
    """The norm of several tensors together."""

    def build(self, *inputs: str) -> str:
        squares = (self._node("ReduceSumSquare", x, keepdims=0) for x in inputs)
        return self._node("Sqrt", self._node("Sum", *squares))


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


class Linear(Block):
    """A Gemm with new initializers, which NumPy's global generator draws from N(0, 1)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        alpha: float = 1.0,
        beta: float = 1.0,
    ) -> None:
        self._shapes = {"weight": [in_features, out_features]}
        self._shapes |= {"bias": [out_features]} if bias else {}
        self._alpha, self._beta = float(alpha), float(beta)

    def build(self, x: str) -> str:
        weights = {self._fresh(f"linear.{kind}"): shape for kind, shape in self._shapes.items()}
        for name, shape in weights.items():
            drawn = np.random.standard_normal(shape).astype(np.float32)
            self.base.graph.initializer.append(numpy_helper.from_array(drawn, name))
        return self._node("Gemm", x, *weights, alpha=self._alpha, beta=self._beta)


class LabelEncoder(Block):
    def __init__(
        self,
        default_float: float = 0.0,
        default_int64: int = -1,
        default_string: str = "_Unused",
        **keys_and_values: Sequence[Any] | None,
    ) -> None:
        """The keywords are the operator's attributes, such as `keys_strings`, `values_int64s`."""
        self._attributes: dict[str, Any] = {
            "default_float": float(default_float),
            "default_int64": default_int64,
            "default_string": default_string,
            **keys_and_values,
        }

    def build(self, x: str) -> str:
        if all(opset.domain != ML for opset in self.base.opset_import):
            self.base.opset_import.append(helper.make_opsetid(ML, 2))
        return self._node("LabelEncoder", x, domain=ML, **self._attributes)
