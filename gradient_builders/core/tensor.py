"""The symbolic tensor that rules, losses and optimizers are written with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

import gradient_builders.core.indexing as indexing  # as modules, because they need each other
import gradient_builders.core.ops as ops
from gradient_builders.core import operators
from gradient_builders.core.dims import Shape, Symbol
from gradient_builders.core.node import Node, site
from gradient_builders.core.properties import Property
from gradient_builders.core.spec import FLOATS, Array, DataType, Spec
from gradient_builders.errors import OrtgradError, quoted

Axes = int | Sequence[int]
END = 2**63 - 1
"""The bound of a slice that runs to the end of its axis. `-END` runs backwards to the start."""


def _method(function: Callable[..., Tensor], *name: str) -> Callable[[Tensor, Operand], Tensor]:
    """A binary operator of `Tensor`, from a function of `operators` and any name that it takes."""
    return lambda x, other: function(*name, x, other)


def _reflected(function: Callable[..., Tensor], *name: str) -> Callable[[Tensor, Operand], Tensor]:
    """The method for a tensor on the operator's right, such as `__rsub__`."""
    return lambda x, other: function(*name, other, x)


class Tensor:
    """A value in a graph. Arithmetic on it adds nodes, and numbers take its type.

    It is the output of a `node`, a stored weight (`data` and a `name`), a literal (`data` alone) or
    a placeholder for an input.

    In a user's loss or rule, operators follow NumPy. In ortgrad's own code, which keeps tensors in
    lists and records, `==` compares identity. `equal` compares elements in both.
    """

    __slots__ = ("data", "name", "node", "properties", "spec")
    __array_ufunc__ = None  # so that `array * tensor` comes here

    def __init__(
        self,
        spec: Spec,
        name: str | None = None,
        *,
        node: Node | None = None,
        data: ir.TensorProtocol | None = None,
    ) -> None:
        self.spec, self.name, self.node, self.data = spec, name, node, data
        self.properties: Property | None = None  # found when `properties` is first asked

    def __repr__(self) -> str:
        return f"Tensor({self.label}, {self.spec})"

    def __bool__(self) -> bool:
        raise OrtgradError(
            f"{self.label} has no truth value before the graph runs. Choose with op.Where, and "
            "join conditions with &, | and ~. To tell tensors apart, use `is`."
        )

    def __eq__(self, other: Any) -> Any:
        if site().by_user and isinstance(other, _OPERANDS):
            return self.equal(cast("Operand", other))
        return self is other

    def __ne__(self, other: Any) -> Any:
        same = self == other
        return ~same if isinstance(same, Tensor) else not same

    __hash__ = object.__hash__  # no two are equal, so dicts and sets never ask `__eq__`

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.getitem(self, key)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.rank or not isinstance(rows := self.shape[0], int):
            raise OrtgradError(
                f"{self.label} is {self.spec}, whose rows cannot be counted before the graph runs. "
                "Compute on whole axes, or unpack one of fixed size: a, b = x.T."
            )
        return (self[row] for row in range(rows))

    @property
    def label(self) -> str:
        """What to call this tensor in a message."""
        if self.name:
            return quoted(self.name)
        return f"the result of {self.node}" if self.node else "an unnamed tensor"

    @property
    def dtype(self) -> DataType:
        return self.spec.dtype

    @property
    def is_float(self) -> bool:
        return self.spec.dtype in FLOATS

    @property
    def is_literal(self) -> bool:
        return self.data is not None and self.name is None

    @property
    def has_rank(self) -> bool:
        return self.spec.shape is not None

    @property
    def shape(self) -> Shape:
        """An int for each fixed axis and a `Symbol` for each other."""
        if self.spec.shape is None:
            raise OrtgradError(
                f"The number of axes of {self.label} is needed, but the model does not tell it. "
                "Give the shapes of the model's inputs with input_shapes (--input-shape)."
            )
        return self.spec.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    ndim = rank

    @property
    def value(self) -> Array | None:
        """The contents, if they are known now and cannot be a weight's."""
        value = self.spec.value
        return None if value is None or value.dtype == object else value

    def size(self, axis: int) -> Size:
        """The length of an axis: an int if it is fixed, and otherwise a tensor of shape [1]."""
        if self.has_rank and isinstance(size := self.shape[axis], int):
            return size
        return ops.op.Shape(self, start=axis, end=axis + 1 or None)

    @property
    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def assume(self, shape: Shape | None) -> Tensor:
        """This tensor, with a shape that the caller can prove and inference could not."""
        spec = self.spec.refined(Spec(self.dtype, shape))
        if spec.shape == self.spec.shape:
            return self
        return ops.emit("Identity", [self], {}, [spec]).outputs[0]

    def cast(self, dtype: DataType) -> Tensor:
        return self if dtype == self.dtype else ops.op.Cast(self, to=int(dtype))

    def astype(self, dtype: npt.DTypeLike | DataType) -> Tensor:
        is_onnx = isinstance(dtype, DataType)
        return self.cast(dtype if is_onnx else DataType.from_numpy(np.dtype(dtype)))  # type: ignore[arg-type]

    def reshape(self, sizes: Sequence[Size] | Size, *more: Size) -> Tensor:
        """One of `sizes` may be -1. A size of 0 means 0."""
        if more or isinstance(sizes, int | np.integer):
            sizes = [sizes, *more]  # type: ignore[list-item]
        if not isinstance(sizes, Tensor):
            sizes = [self._size_named(n) if isinstance(n, Symbol) else n for n in sizes]
        inferred = not isinstance(sizes, Tensor) and any(
            not isinstance(n, Tensor) and n == -1 for n in sizes
        )
        return ops.op.Reshape(self, sizes, allowzero=None if inferred else 1)

    def checked(self, sizes: Sequence[Size]) -> Tensor:
        """This tensor, in a graph that fails to run unless it has `sizes`, one for each axis."""
        x, wanted = self, self.reshape(sizes).shape
        doubtful = [axis for axis, size in enumerate(wanted) if size != self.shape[axis]]
        # A Reshape copies nothing but counts only the elements, which settles one size.
        for axis in doubtful[1:]:
            (x,) = ops.op.Split(x, [sizes[axis]], axis=axis, outputs=1)
        # A size of 0 keeps that of `x`. Straight after a Concat, the runtime would turn the one
        # open size into -1, which fits anything.
        is_checked = [int(axis in doubtful) for axis in range(self.rank)]
        return ops.op.Reshape(x, ops.vector(sizes) * is_checked) if doubtful else x

    def _size_named(self, symbol: Symbol) -> Size:
        if symbol not in self.shape:
            raise OrtgradError(
                f"{self.label} has no axis of the size {symbol}. Write x.size(axis), not "
                "x.shape[axis], for the size of another tensor."
            )
        return self.size(self.shape.index(symbol))

    def flatten(self) -> Tensor:
        return self.reshape([-1])

    ravel = flatten

    def reshape_like(self, other: Tensor) -> Tensor:
        return self if self.same_shape(other) else self.reshape(ops.op.Shape(other))

    def expand_like(self, other: Tensor) -> Tensor:
        return self if self.same_shape(other) else ops.op.Expand(self, ops.op.Shape(other))

    def same_shape(self, other: Tensor) -> bool:
        """Whether the two shapes are proved to be equal."""
        return self.has_rank and self.spec.shape == other.spec.shape

    def transpose(self, *order: Axes) -> Tensor:
        """Without an order, the axes are reversed."""
        axes = [axis for item in order for axis in _listed(item)] or range(self.rank)[::-1]
        perm = [axis + len(axes) if axis < 0 else axis for axis in axes]
        return ops.op.Transpose(self, perm=perm) if perm else self

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def swapaxes(self, a: int, b: int) -> Tensor:
        order = list(range(self.rank))
        order[a], order[b] = order[b], order[a]
        return self.transpose(*order)

    def moveaxis(self, source: int, destination: int) -> Tensor:
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self if order == sorted(order) else self.transpose(*order)

    @property
    def mT(self) -> Tensor:
        """Each matrix transposed."""
        return self.swapaxes(-1, -2)

    def unsqueeze(self, axes: Axes) -> Tensor:
        return ops.op.Unsqueeze(self, listed) if (listed := _listed(axes)) else self

    def squeeze(self, axis: Axes | None = None) -> Tensor:
        """By default the axes whose size is fixed at 1, so a batch of one row keeps its axis."""
        if axis is None:
            axis = [position for position, size in enumerate(self.shape) if size == 1]
        return ops.op.Squeeze(self, listed) if (listed := _listed(axis)) else self

    def slice(self, axis: int, start: Size = 0, stop: Size = END, step: int = 1) -> Tensor:
        return ops.op.Slice(self, [start], [stop], [axis], [step])

    def sum(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        """None is all axes, and an empty list is none."""
        return operators.summable(self)._reduce("ReduceSum", axis, keepdims)

    def mean(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        x = self.cast(DataType.FLOAT) if self.dtype == DataType.BOOL else self
        return operators.promoted(x, 1.0)._reduce("ReduceMean", axis, keepdims)

    def max(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMax", axis, keepdims)

    def min(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMin", axis, keepdims)

    def prod(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        return operators.summable(self)._reduce("ReduceProd", axis, keepdims)

    def var(self, axis: Axes | None = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        x = self if self.is_float else self.cast(DataType.FLOAT)
        centred = x - x.mean(axis, keepdims=True)
        variance = (centred * centred).mean(axis, keepdims=keepdims)
        if not ddof:
            return variance
        sizes = [x.size(a) for a in (range(x.rank) if axis is None else _listed(axis))]
        count = ops.vector(sizes).prod().cast(x.dtype)
        return variance * (count / (count - ddof))

    def std(self, axis: Axes | None = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        return ops.op.Sqrt(self.var(axis, ddof=ddof, keepdims=keepdims))

    def any(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        return self.cast(DataType.BOOL).sum(axis, keepdims=keepdims) > 0

    def all(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        return ~(~self.cast(DataType.BOOL)).any(axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return self._position("ArgMax", axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return self._position("ArgMin", axis, keepdims)

    def cumsum(self, axis: int | None = None) -> Tensor:
        x = operators.summable(self)
        return ops.op.CumSum(x.flatten() if axis is None else x, axis or 0)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """As in PyTorch, an element that equals a bound keeps its gradient."""
        x = operators.promoted(self, *(bound for bound in (min, max) if bound is not None))
        min, max = (b.cast(x.dtype) if isinstance(b, Tensor) else b for b in (min, max))
        x = x if min is None else ops.op.Where(x < min, min, x)
        return x if max is None else ops.op.Where(x > max, max, x)

    def _position(self, op_type: str, axis: int | None, keepdims: bool) -> Tensor:
        x = self.cast(DataType.INT32) if self.dtype == DataType.BOOL else self
        if axis is not None:
            return ops.op[op_type](x, axis=axis, keepdims=int(keepdims))
        position = ops.op[op_type](x.flatten(), keepdims=0)
        return position.unsqueeze(range(self.rank)) if keepdims else position

    def _reduce(self, op_type: str, axes: Axes | None, keepdims: bool) -> Tensor:
        listed = None if axes is None else _listed(axes)
        if listed and self.has_rank:  # the runtime ignores negative axes of an empty tensor
            listed = [axis + self.rank if axis < 0 else axis for axis in listed]
        return self if listed == [] else ops.op[op_type](self, listed, keepdims=int(keepdims))

    __add__ = _method(operators.binary, "Add")
    __sub__ = _method(operators.binary, "Sub")
    __mul__ = _method(operators.binary, "Mul")
    __truediv__ = _method(operators.binary, "Div")
    __matmul__ = _method(operators.binary, "MatMul")
    __floordiv__ = _method(operators.floor_divide)
    __mod__ = _method(operators.remainder)
    __pow__ = _method(operators.power)

    __radd__ = _reflected(operators.binary, "Add")
    __rsub__ = _reflected(operators.binary, "Sub")
    __rmul__ = _reflected(operators.binary, "Mul")
    __rtruediv__ = _reflected(operators.binary, "Div")
    __rmatmul__ = _reflected(operators.binary, "MatMul")
    __rfloordiv__ = _reflected(operators.floor_divide)
    __rmod__ = _reflected(operators.remainder)
    __rpow__ = _reflected(operators.power)

    __lt__ = _method(operators.binary, "Less")
    __le__ = _method(operators.binary, "LessOrEqual")
    __gt__ = _method(operators.binary, "Greater")
    __ge__ = _method(operators.binary, "GreaterOrEqual")

    __and__ = __rand__ = _method(operators.logical, "And")
    __or__ = __ror__ = _method(operators.logical, "Or")
    __xor__ = __rxor__ = _method(operators.logical, "Xor")

    def equal(self, other: Operand) -> Tensor:
        return operators.binary("Equal", self, other)

    def __neg__(self) -> Tensor:
        return ops.op.Neg(self)

    def __abs__(self) -> Tensor:
        return ops.op.Abs(self)

    def __invert__(self) -> Tensor:
        return ops.op["Not" if self.dtype == DataType.BOOL else "BitwiseNot"](self)


Size = int | Tensor
Operand = Tensor | float | Sequence[Any] | Array
_OPERANDS = Tensor, int, float, list, tuple, np.ndarray, np.generic


def carries_gradient(x: Tensor) -> bool:
    # Optional values and maps may hold floats, so they count, and the reverse pass asks for a rule.
    return x.is_float or x.spec.kind == "other"


def _listed(axes: Axes) -> list[int]:
    return [int(axes)] if isinstance(axes, int | np.integer) else list(axes)
