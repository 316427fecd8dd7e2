"""Which sizes follow from the number of rows.

The names that inference gives cannot tell: a size that it cannot follow gets a new name, which
hides what it was computed from.
"""

import math
from dataclasses import replace

import numpy as np

from gradient_builders import traits
from gradient_builders.core import Array, DataType, Node, Spec, Tensor, dims, values
from gradient_builders.core.dims import Dim
from gradient_builders.core.values import Element
from ortgrad.autodiff.interaction.flow import RowAxis

ROWS = dims.fresh()
"""Their number."""

# These never hide `ROWS` in a new name.
_TRANSPARENT = traits.MOVEMENT | traits.COPY | {"Concat", "Mul", "ReduceProd", "Equal", "Where"}


def counts_rows(size: Element) -> bool:
    """Whether it may depend on their number. None is a size that does so in an unknown way."""
    return size is None or (isinstance(size, dims.Symbol) and ROWS.atoms[0] in size.atoms)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    quotient = dims.quotient(a, b)
    return quotient if dims.product([quotient, b]) == a else None


def shape_of(x: Tensor, rows: RowAxis) -> list[Dim]:
    """Empty, if the rank is unknown."""
    size = dims.product([rows.outer, ROWS, rows.inner])
    return [size if axis == rows.axis else n for axis, n in enumerate(x.spec.shape or ())]


class Sizes:
    """The contents of the small integer tensors that are computed from shapes."""

    def __init__(self) -> None:
        self._contents: dict[Tensor, Array | None] = {}

    def __contains__(self, x: Tensor | None) -> bool:
        return x in self._contents

    def __getitem__(self, x: Tensor | None) -> list[Element] | None:
        contents = None if x is None else self._of(x)
        return None if contents is None else list(contents.ravel().tolist())

    def measure(self, node: Node, rows: RowAxis | None) -> bool:
        """Note what a Shape or a Size gives. Returns whether that depends on the batch."""
        if rows is None or not node.input().has_rank:
            return self._note(node, None)
        x, y = Spec(node.input().dtype, tuple(shape_of(node.input(), rows))), node.outputs[0].spec
        return self._note(node, values.evaluate(node.op_type, node.attrs, [x], y))

    def compute(self, node: Node) -> bool:
        """The same, for a node that reads what depends on the batch."""
        return self._note(node, self._evaluated(node))

    def follow(self, node: Node) -> None:
        """Note what a node gives that reads nothing of the batch."""
        contents = self._evaluated(node)
        if contents is not None and not any(map(counts_rows, contents.flat)):
            self._note(node, contents)

    def hide(self, x: Tensor) -> None:
        """`x` depends on the batch, in an unknown way unless that has been noted."""
        self._contents.setdefault(x, None)

    def discard(self, x: Tensor) -> None:
        self._contents.pop(x, None)

    def _note(self, node: Node, contents: Array | None) -> bool:
        found = [contents if y.value is None else y.value for y in node.outputs]
        self._contents |= zip(node.outputs, found, strict=True)
        return any(array is None or any(map(counts_rows, array.flat)) for array in found)

    def _evaluated(self, node: Node) -> Array | None:
        if node.operator == "Div" and node.outputs[0].spec.shape in ((), (1,)):
            (a,), (b,) = (self[x] or [None] for x in node.inputs)
            quotient = None if a is None or b is None else exact_quotient(a, b)
            return np.full(dims.static(node.outputs[0].shape) or (), quotient, object)
        if node.operator not in _TRANSPARENT or len(node.outputs) > 1:
            return None
        specs: list[Spec | None] = [
            None if x is None else replace(x.spec, value=self._of(x)) for x in node.inputs
        ]
        return values.evaluate(node.op_type, node.attrs, specs, node.outputs[0].spec)

    def _of(self, x: Tensor) -> Array | None:
        """An unknown entry of a tensor that is the same for every batch gets a name."""
        if x in self._contents:
            return self._contents[x]
        if x.value is not None or x.dtype not in (DataType.INT32, DataType.INT64):
            return x.value
        shape = dims.static(x.spec.shape)
        if shape is None or math.prod(shape) > values.MAX_ELEMENTS:
            return None
        known = np.full(shape, None) if x.spec.value is None else x.spec.value
        named = [dims.fresh() if n is None else n for n in known.flat]
        self._contents[x] = contents = np.array(named, object).reshape(shape)
        return contents
