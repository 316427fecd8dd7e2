"""The stock losses. A target whose name the model does not have yet becomes an input."""

from typing import Any

from onnx import TensorProto

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.compat.onnxblock.blocks import Block, InputLike
from ortgrad.compat.onnxblock.context import tensor_names


class _Loss(Block):
    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in ("mean", "sum", "none"):
            raise OrtgradError(f'reduction is "mean", "sum" or "none", not {quoted(reduction)}.')
        self._reduction = reduction

    def _is_new(self, name: str) -> bool:
        return name not in tensor_names(self.base.graph)

    def _target(self, name: str, like: str) -> str:
        return InputLike(like)(name) if self._is_new(name) else name

    def _reduced(self, x: str) -> str:
        if self._reduction == "none":
            return x
        return self._node(f"Reduce{self._reduction.title()}", x, keepdims=0)

    def _weighted(self, x: str, weight: Any) -> str:
        return x if weight is None else self._node("Mul", x, self._constant(weight))


class MSELoss(_Loss):
    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        error = self._node("Sub", loss_input_name, self._target(target_name, loss_input_name))
        return self._reduced(self._node("Mul", error, error))


class L1Loss(_Loss):
    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        error = self._node("Sub", loss_input_name, self._target(target_name, loss_input_name))
        return self._reduced(self._node("Abs", error))


class BCEWithLogitsLoss(_Loss):
    def __init__(self, weight: Any = None, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(reduction)
        self._weight, self._pos_weight = weight, pos_weight

    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        node, x = self._node, loss_input_name
        target = self._target(target_name, x)
        if_one = node("Mul", node("Softplus", node("Neg", x)), target)
        if_zero = node("Mul", node("Softplus", x), node("Sub", self._constant(1), target))
        losses = node("Add", self._weighted(if_one, self._pos_weight), if_zero)
        return self._reduced(self._weighted(losses, self._weight))


class CrossEntropyLoss(_Loss):
    """The classes are on axis 1."""

    def __init__(
        self, weight: Any = None, reduction: str = "mean", ignore_index: int | None = None
    ) -> None:
        super().__init__(reduction)
        self._weight, self._ignore_index = weight, ignore_index

    def build(self, scores_input_name: str, labels_name: str = "labels") -> str:
        if self._is_new(labels_name):
            InputLike(scores_input_name)(labels_name)
            labels = self.base.graph.input[-1].type.tensor_type
            labels.elem_type = TensorProto.INT64
            del labels.shape.dim[1:2]
        return self._node(
            "SoftmaxCrossEntropyLoss",
            scores_input_name,
            labels_name,
            *([] if self._weight is None else [self._constant(self._weight)]),
            reduction=self._reduction,
            ignore_index=self._ignore_index,
        )
