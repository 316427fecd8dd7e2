"""Making nodes: `op.Add(a, 1)`, and the tensors that no node makes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import onnx_ir as ir

import gradient_builders.core.tensor as tensors  # as a module, because the two need each other
from gradient_builders.core import inference, schemas, values
from gradient_builders.core.node import Body, Node, site
from gradient_builders.core.schemas import OPSET, Attrs
from gradient_builders.core.spec import FLOATS, DataType, Spec
from gradient_builders.errors import OrtgradError

if TYPE_CHECKING:
    from gradient_builders.core.tensor import Operand, Size, Tensor

# Float inputs that set a shape. They have no gradient, so inference may read them from the file.
_SHAPE_SETTING_INPUT = {"Resize": 2, "OneHot": 1}


def constant(value: Any, dtype: DataType | None = None) -> Tensor:
    """A literal. Without `dtype`, Python's floats become float32 and its ints int64."""
    if dtype is not None:
        array = np.asarray(value, dtype.numpy())
    else:
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32 if array.size else np.int64)
        elif array.dtype == np.int32 and not hasattr(value, "dtype"):  # NumPy 1 on Windows
            array = array.astype(np.int64)
    data = ir.Tensor(array)
    return tensors.Tensor(Spec(data.dtype, array.shape, array), data=data)


def weight(name: str, data: ir.TensorProtocol) -> Tensor:
    """A stored tensor. It is not read, unless it is a small one that cannot be trained."""
    is_index = data.dtype in (DataType.INT64, DataType.INT32, DataType.BOOL)
    value = data.numpy() if is_index and data.size <= 16 * values.MAX_ELEMENTS else None
    return tensors.Tensor(Spec(data.dtype, tuple(data.shape.numpy()), value), name, data=data)


def placeholder(spec: Spec, name: str | None = None) -> Tensor:
    """An input of a graph or of a subgraph."""
    return tensors.Tensor(replace(spec, value=None), name)


def vector(entries: Sequence[Size], dtype: DataType = DataType.INT64) -> Tensor:
    """A vector of numbers, scalar tensors and vectors, joined."""
    parts: list[Any] = []
    for entry in entries:
        if isinstance(entry, tensors.Tensor):
            parts.append((entry.unsqueeze(0) if entry.spec.shape == () else entry).cast(dtype))
        elif parts and isinstance(parts[-1], list):
            parts[-1].append(entry)
        else:
            parts.append([entry])
    joined = [constant(p, dtype) if isinstance(p, list) else p for p in parts or [[]]]
    return joined[0] if len(joined) == 1 else op.Concat(*joined, axis=0)


def scalar(size: Size, dtype: DataType = DataType.INT64) -> Tensor:
    """A size as a tensor without axes."""
    if not isinstance(size, tensors.Tensor):
        return constant(size, dtype)
    return (size if size.spec.shape == () else size.reshape([])).cast(dtype)


def arange(size: Size) -> Tensor:
    """0, 1, 2... up to `size`, in int64."""
    return op.Range(0, scalar(size), 1)


def full(sizes: Sequence[Size] | Tensor, value: float, dtype: DataType) -> Tensor:
    return op.Expand(constant(value, dtype), sizes)


def zeros_like(x: Tensor) -> Tensor:
    return full(op.Shape(x), 0, x.dtype)


def ones_like(x: Tensor) -> Tensor:
    return full(op.Shape(x), 1, x.dtype)


def emit(
    op_type: str,
    inputs: Sequence[Tensor | None],
    attrs: Attrs,
    outputs: int | Sequence[Spec] = 1,
    *,
    domain: str = "",
    version: int = OPSET,
    name: str | None = None,
    definition: Body | None = None,
    internal: bool | None = None,
) -> Node:
    """Make a node. `outputs` is their number, or their specs where inference cannot find them."""
    here, operands = site(), list(inputs)
    while operands and operands[-1] is None:
        operands.pop()
    if isinstance(outputs, int):
        known = input_specs(op_type, operands)
        outputs = inference.infer(op_type, domain, version, attrs, known, outputs)
    node = Node(
        op_type,
        tuple(operands),
        attrs,
        name or (f"{here.name}/{op_type}" if here.name else op_type),
        domain,
        version,
        here.internal if internal is None else internal,
        definition,
    )
    node.outputs = tuple([tensors.Tensor(spec, node=node) for spec in outputs])
    return node


def emit_like(node: Node, inputs: Sequence[Tensor | None], **changed_attrs: Any) -> Node:
    """A copy of `node` on inputs that hold the same values, so that nothing is inferred again."""
    attrs, specs = {**node.attrs, **changed_attrs}, [y.spec for y in node.outputs]
    kept: dict[str, Any] = {"domain": node.domain, "version": node.version, "name": node.name}
    return emit(node.op_type, inputs, attrs, specs, definition=node.definition, **kept)


def input_specs(op_type: str, inputs: Sequence[Tensor | None]) -> list[Spec | None]:
    """What inference is told of a node's inputs."""
    specs = [None if tensor is None else tensor.spec for tensor in inputs]
    position = _SHAPE_SETTING_INPUT.get(op_type, len(inputs))
    setting = inputs[position] if position < len(inputs) else None
    if setting is not None and setting.data is not None:
        specs[position] = replace(setting.spec, value=setting.data.numpy())
    return specs


class Operator:
    """Makes nodes of one type. Attributes are keywords, and None leaves one, or an input, out.

    With `outputs=n` the result is a tuple. `domain=` and `version=` name a custom operator.
    """

    def __init__(self, op_type: str, opset: int = OPSET) -> None:
        self._op_type, self._opset = op_type, opset

    @overload
    def __call__(self, *inputs: Operand | None, outputs: None = None, **attrs: Any) -> Tensor: ...
    @overload
    def __call__(
        self, *inputs: Operand | None, outputs: int, **attrs: Any
    ) -> tuple[Tensor, ...]: ...
    def __call__(self, *inputs: Operand | None, outputs: int | None = None, **attrs: Any) -> Any:
        domain = attrs.pop("domain", "")
        version = attrs.pop("version", 1 if domain else self._opset)
        given = {name: schemas.hashable(v) for name, v in attrs.items() if v is not None}
        key = (self._op_type, domain, version)
        if not domain:
            _check_against_schema(key, len(inputs), given)
        operands = _as_tensors(inputs, schemas.type_variables(*key))
        node = emit(self._op_type, operands, given, outputs or 1, domain=domain, version=version)
        return node.outputs if outputs else node.outputs[0]


def coerced(op_type: str, *inputs: Operand) -> list[Tensor]:
    """`inputs` as the tensors that `op[op_type]` would make of them."""
    converted = _as_tensors(inputs, schemas.type_variables(op_type, "", OPSET))
    return [x for x in converted if x is not None]


def _check_against_schema(key: tuple[str, str, int], inputs: int, attrs: Attrs) -> None:
    op_type, _, version = key
    schema = schemas.find(*key)
    if schema is None:
        raise OrtgradError(
            f"Opset {version} has no operator {op_type}. For a custom one, pass domain=."
        )
    if unknown := attrs.keys() - schemas.defaults(*key).keys():
        raise OrtgradError(
            f"{op_type} has no attribute {min(unknown)} in opset {version}. Its attributes are "
            f"{list(schema.attributes)} and its inputs {[i.name for i in schema.inputs]}."
        )
    if not schema.min_input <= inputs <= schema.max_input:
        raise OrtgradError(
            f"{op_type} cannot take {inputs} inputs. They are {[i.name for i in schema.inputs]}."
        )


def _as_tensors(inputs: Sequence[Any], variables: Sequence[str]) -> list[Tensor | None]:
    """Turn numbers and lists into tensors of the type that the schema ties them to."""
    if all(x is None or isinstance(x, tensors.Tensor) for x in inputs):
        return list(inputs)
    kinds = [variables[min(i, len(variables) - 1)] if variables else "" for i in range(len(inputs))]
    bound = {
        kind: x.dtype
        for kind, x in zip(kinds, inputs, strict=True)
        if isinstance(x, tensors.Tensor)
    }
    floats = next((dtype for dtype in bound.values() if dtype in FLOATS), None)

    def convert(x: Any, kind: str) -> Tensor | None:
        if x is None or isinstance(x, tensors.Tensor):
            return x
        dtype = DataType.FLOAT if kind == "tensor(float)" else bound.get(kind)
        if isinstance(x, list | tuple) and any(isinstance(e, tensors.Tensor) for e in x):
            return vector(x, dtype or DataType.INT64)
        if type(x) is list and x and all(type(n) is int for n in x):
            spec, data = _integers(tuple(x), dtype)
            return tensors.Tensor(spec, data=data)
        if dtype is not None and dtype.is_integer() and _has_fraction(x):
            raise OrtgradError(f"{x} does not fit a tensor of integers. Cast the tensor first.")
        return constant(x, dtype or (floats if isinstance(x, float) else None))

    return list(map(convert, inputs, kinds))


def _has_fraction(x: Any) -> bool:
    numbers = np.asarray(x)
    return numbers.dtype.kind == "f" and bool((numbers != np.trunc(numbers)).any())


@lru_cache(maxsize=1024)
def _integers(
    entries: tuple[int, ...], dtype: DataType | None
) -> tuple[Spec, ir.TensorProtocol | None]:
    """The same few axes and bounds recur all over a graph."""
    literal = constant(entries, dtype)
    return literal.spec, literal.data


class Operators:
    """Every ONNX operator, by name: `op.Relu(x)` or `op["Relu"](x)`."""

    def __init__(self, opset: int = OPSET) -> None:
        self._opset = opset

    def __getitem__(self, op_type: str) -> Operator:
        return Operator(op_type, self._opset)

    def __getattr__(self, op_type: str) -> Operator:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return Operator(op_type, self._opset)


op = Operators()
