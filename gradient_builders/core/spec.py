"""What is known about a tensor before the graph runs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from gradient_builders.core import dims
from gradient_builders.core.dims import Shape

Array = np.ndarray[Any, np.dtype[Any]]
DataType = ir.DataType
Kind = Literal["tensor", "sequence", "other"]

FLOATS = frozenset({DataType.FLOAT16, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE})
QUANTIZED = frozenset(
    {t for t in DataType if (t.is_integer() or t.is_floating_point()) and t.bitwidth <= 16} - FLOATS
)
"""The narrow types in which quantized numbers are held."""


@dataclass(frozen=True, slots=True)
class Spec:
    dtype: DataType
    shape: Shape | None = None  # None when even the rank is unknown
    # The contents, where they follow from literals and shapes. An array of objects also holds
    # `Symbol`s, and None for elements that are unknown. A float from the user's file is never
    # here, so no rule can freeze a weight by accident.
    value: Array | None = field(default=None, compare=False)
    kind: Kind = "tensor"  # a sequence's dtype and shape are those of its elements
    empty: bool = False  # a sequence or an optional value that is known to hold nothing

    def refined(self, other: Spec) -> Spec:
        """This spec with what `other` proves about the shape of the same tensor."""
        if other.shape is None or other.shape == self.shape or self.empty:
            return self
        if self.shape is None:
            return replace(self, shape=other.shape)
        if len(self.shape) != len(other.shape):
            return self
        shape = tuple(
            theirs if isinstance(theirs, int) or dims.is_vague(ours) else ours
            for ours, theirs in zip(self.shape, other.shape, strict=True)
        )
        return replace(self, shape=shape)

    def either(self, other: Spec) -> Spec:
        """What holds for a tensor that is described by this spec or by `other`."""
        if self.empty or other.empty:
            return replace(other if self.empty else self, value=None)
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return Spec(self.dtype, None, kind=self.kind)
        pairs = zip(self.shape, other.shape, strict=True)
        shape = tuple(a if a == b else dims.fresh() for a, b in pairs)
        return Spec(self.dtype, shape, kind=self.kind)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else map(_size_text, self.shape)
        text = f"{type_name(self.dtype)}[{', '.join(sizes)}]"
        return text if self.kind == "tensor" else f"{self.kind} of {text}"


def type_name(dtype: DataType) -> str:
    return {DataType.FLOAT: "float32", DataType.DOUBLE: "float64"}.get(dtype, dtype.name.lower())


def _size_text(dim: dims.Dim) -> str:
    return "?" if dims.is_vague(dim) else repr(dim)
