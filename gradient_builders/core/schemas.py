"""The dialect that all graphs are brought to, and ONNX's description of its operators."""

from collections.abc import Mapping
from functools import cache
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir

OPSET = 21
IR_VERSION = 10

MICROSOFT = "com.microsoft"  # the domain of the runtime's own operators
ML = "ai.onnx.ml"

Schema = onnx.defs.OpSchema
Attrs = Mapping[str, Any]


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def canonical_opsets(imports: Mapping[str, int]) -> dict[str, int]:
    return {canonical_domain(domain): version for domain, version in imports.items()}


@cache
def find(op_type: str, domain: str = "", version: int = OPSET) -> Schema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def defaults(op_type: str, domain: str, version: int) -> Attrs:
    """Every attribute that the operator can have, with None where it has no default."""
    schema = find(op_type, domain, version)
    return {
        name: attribute_value(ir.serde.deserialize_attribute(attribute.default_value))
        if attribute.default_value.type
        else None
        for name, attribute in (schema.attributes if schema else {}).items()
    }


@cache
def type_variables(op_type: str, domain: str, version: int) -> tuple[str, ...]:
    """The type of each input. Inputs with equal entries must have equal types."""
    schema = find(op_type, domain, version)
    return tuple(formal.type_str for formal in schema.inputs) if schema else ()


def attribute_value(attribute: ir.Attr) -> Any:
    """An attribute as a plain, hashable Python value."""
    if attribute.type in (ir.AttributeType.TYPE_PROTO, ir.AttributeType.TYPE_PROTOS):
        return attribute
    return hashable(attribute.value)


def hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return ir.Tensor(value)
    if isinstance(value, list | tuple | range):
        return tuple(map(hashable, value))
    return value.item() if isinstance(value, np.generic) else value


def to_attribute(name: str, value: Any, schema: Schema | None) -> ir.Attr:
    if isinstance(value, ir.Attr):
        return value
    formal = schema.attributes.get(name) if schema else None
    if formal:
        return ir.convenience.convert_attribute(
            name, value, ir.AttributeType(int(cast("int", formal.type)))
        )
    is_ints = isinstance(value, tuple) and all(type(n) is int for n in value)
    return ir.convenience.convert_attribute(name, value, ir.AttributeType.INTS if is_ints else None)
