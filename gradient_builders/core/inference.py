"""Infers the outputs of one node as it is made.

ONNX's own inference does most of it. `shapes` and `values` add what that loses: which run-time
sizes are equal. A wrong answer here would be a wrong gradient, so in doubt a size is unknown.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import onnx
import onnx_ir as ir

from gradient_builders import traits
from gradient_builders.core import dims, schemas, shapes, values
from gradient_builders.core.dims import Dim
from gradient_builders.core.schemas import Attrs
from gradient_builders.core.spec import FLOATS, DataType, Kind, Spec

_Known = tuple[Spec, bytes | None] | None
_Inferred = tuple[DataType, tuple[Dim | None, ...] | None, Kind]


def infer(
    op_type: str, domain: str, version: int, attrs: Attrs, inputs: Sequence[Spec | None], count: int
) -> list[Spec]:
    if not domain and (container := _container(op_type, attrs, inputs)):
        return [container]
    specs = _by_shape_rule(f"{domain}::{op_type}" if domain else op_type, attrs, inputs, count)
    if specs is None:
        known = tuple(spec and (replace(spec, value=None), _small_value(spec)) for spec in inputs)
        if op_type == "STFT":  # before 1.24, ONNX's inference takes the default to be 0
            attrs = {"onesided": 1, **attrs}
        inferred = _by_onnx(op_type, domain, version, tuple(attrs.items()), known, count)
        specs = [
            Spec(dtype, shape and tuple(dims.fresh() if n is None else n for n in shape), kind=kind)  # type: ignore[arg-type]
            for dtype, shape, kind in inferred
        ]
    if count == 1 and not domain and all(s is None or s.kind == "tensor" for s in inputs):
        value = values.evaluate(op_type, attrs, inputs, specs[0])
        if value is not None:
            return [replace(specs[0], value=value)]
    return specs


def _container(op_type: str, attrs: Attrs, inputs: Sequence[Spec | None]) -> Spec | None:
    """A sequence or an optional value. ONNX loses the elements' rank if it was once empty."""
    first = inputs[0] if inputs else None
    if op_type == "SequenceEmpty":
        return Spec(DataType(attrs.get("dtype", DataType.FLOAT)), kind="sequence", empty=True)
    if op_type == "SequenceInsert" and first and (element := inputs[1]):
        return first.either(Spec(element.dtype, element.shape, kind="sequence"))
    if op_type == "Optional" and first is None and "type" in attrs:
        return Spec(attrs["type"].value.type.dtype, kind="other", empty=True)
    if op_type == "Optional" and first and first.kind == "tensor":
        return Spec(first.dtype, first.shape, kind="other")
    return first if op_type == "Identity" and first and first.kind != "tensor" else None


def _by_shape_rule(
    op_type: str, attrs: Attrs, inputs: Sequence[Spec | None], count: int
) -> list[Spec] | None:
    rule, first = shapes.RULES.get(op_type), inputs[0] if inputs else None
    if rule is None or first is None or first.shape is None or first.kind != "tensor":
        return None
    try:
        shape = rule(attrs, *inputs)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None  # a malformed node, which is no fault while it lies in a branch not taken
    if shape is None or any(isinstance(n, int) and n < 0 for n in shape):
        return None
    indices = [Spec(DataType.INT64, shape)] * (count - 1)  # MaxPool's
    return [Spec(_result_type(op_type, attrs, inputs), shape), *indices]


def _result_type(op_type: str, attrs: Attrs, inputs: Sequence[Spec | None]) -> DataType:
    """The type of the first output where a shape rule applies, and a fair guess elsewhere."""
    if op_type in traits.COMPARISON:
        return DataType.BOOL
    if op_type in ("Shape", "Size"):
        return DataType.INT64
    if op_type == "Cast" and "to" in attrs:
        return DataType(attrs["to"])
    if op_type == "ConstantOfShape":
        return DataType(attrs["value"].dtype) if "value" in attrs else DataType.FLOAT
    first = {"Where": 1, "com.microsoft::GatherBlockQuantized": 2}.get(op_type, 0)
    types = [spec.dtype for spec in inputs[first:] if spec]
    return types[0] if types else DataType.FLOAT


def _small_value(spec: Spec) -> bytes | None:
    value = spec.value
    if spec.shape == (0,) and spec.dtype == DataType.INT64:
        return b""  # an empty list of axes needs no run to be known
    if value is None or value.dtype == object or value.size > values.MAX_ELEMENTS:
        return None
    return value.tobytes()


@lru_cache(maxsize=8192)
def _by_onnx(
    op_type: str,
    domain: str,
    version: int,
    attrs: tuple[tuple[str, object], ...],
    inputs: tuple[_Known, ...],
    count: int,
) -> list[_Inferred]:
    schema = schemas.find(op_type, domain, version)
    specs = [known and known[0] for known in inputs]
    if schema is None:
        # Called a float, an unknown result makes the reverse pass ask for a rule, not assume zero.
        guess = next((s.dtype for s in specs if s and s.dtype in FLOATS), DataType.FLOAT)
        return [(guess, None, "tensor")] * count
    names = [f"in{i}" if known else "" for i, known in enumerate(inputs)]
    node = onnx.helper.make_node(op_type, names, [f"out{i}" for i in range(count)], domain=domain)
    symbols: dict[Dim, str] = {}
    types, data = {}, {}
    for name, known in zip(names, inputs, strict=True):
        if known:
            spec, raw = known
            types[name] = _to_proto(spec, symbols)
            if raw is not None:
                array = np.frombuffer(raw, spec.dtype.numpy()).reshape(dims.static(spec.shape))
                data[name] = onnx.numpy_helper.from_array(array)
    try:
        node.attribute.extend(
            ir.serde.serialize_attribute(schemas.to_attribute(name, value, schema))
            for name, value in attrs
        )
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except Exception:  # ONNX raises many kinds; the runtime reports a node that cannot run
        found = {}
    by_name = {name: symbol for symbol, name in symbols.items()}
    guess = _result_type(op_type, dict(attrs), specs)
    return [_from_proto(found.get(name), by_name, guess) for name in node.output]


def _to_proto(spec: Spec, symbols: dict[Dim, str]) -> onnx.TypeProto:
    def size(dim: Dim) -> int | str | None:
        if isinstance(dim, int):
            return dim
        if spec.kind == "sequence" and dims.is_vague(dim):
            return None  # it may differ from one element to the next
        return symbols.setdefault(dim, f"d{len(symbols)}")

    shape = None if spec.shape is None else [size(dim) for dim in spec.shape]
    proto = onnx.helper.make_tensor_type_proto(spec.dtype, shape)
    return onnx.helper.make_sequence_type_proto(proto) if spec.kind == "sequence" else proto


def _from_proto(
    proto: onnx.TypeProto | None, symbols: dict[str, Dim], guess: DataType
) -> _Inferred:
    if proto is None:
        return guess, None, "tensor"
    kind: Kind = "tensor"
    if proto.HasField("sequence_type"):
        kind, proto = "sequence", proto.sequence_type.elem_type
    if not proto.HasField("tensor_type"):
        return guess, None, "other"
    tensor = proto.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else symbols.get(dim.dim_param)
        for dim in tensor.shape.dim
    )
    return DataType(tensor.elem_type or guess), shape if tensor.HasField("shape") else None, kind
