"""Printing a loop nest's row function, as C with vectors or as CUDA.

Tensors are known by their positions and operators by a table, so no text from a model gets here.
A row is passed over once for each reduction that waits for another. Nothing is kept between the
passes but the row's own numbers: the rest is in the cache, and is computed again.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradient_builders.core import DataType, Node, Tensor
from ortgrad.compiler.fusion.nest import Nest
from ortgrad.compiler.fusion.operators import HALVES, ROW_REDUCTIONS, operands, spelling


class _Type(NamedTuple):
    element: str
    vector: str
    splat: str
    load: str
    store: str


_TYPES = {
    DataType.FLOAT: _Type("float", "floats", "splat({})", "load_some", "store_some"),
    DataType.INT32: _Type("int32_t", "ints", "splat_int({})", "load_ints", "store_ints"),
    DataType.BOOL: _Type("int8_t", "bools", "splat_int(-({} != 0))", "load_bools", "store_bools"),
    **{
        t: _Type(name, "floats", "splat({})", "load_some", "store_some")
        for t, name in HALVES.items()
    },
}


class Renderer(NamedTuple):
    """How a target spells what is around the operators. `i` counts along a row, `n` at a time."""

    file: str
    pointer: str
    along_row: tuple[str, str]
    only_real: str  # a term of a reduction, where a vector may reach past the row's end
    store_once: str
    sum_element: str
    add_row: str  # to a sum that has one element for the row
    add_column: str  # to a sum that has one element for each column


CPU = Renderer(
    """#include "vector.h"

EXPORT void helper(char *const *at, const int64_t *stride, const int64_t *step, int64_t rows,
                   int64_t length) {{
    for (int64_t row = 0; row < rows; row++) {{
{lines}
    }}
}}
""",
    "at[{place}] + row * stride[{place}]",
    ("for (int64_t i = 0; i < length; i += LANES) {", "    int n = MIN(length - i, LANES);"),
    "v_select(first_lanes(n), {term}, splat({start}))",
    "{store};",
    "double",
    "*p{place} += sum_of({term});",
    "accumulate_at(p{place} + i, {term}, n);",
)
CUDA = Renderer(
    """#include "scalar.cuh"

enum {{ OPERANDS = {operands}, LOOPS = {loops} }};
INLINE bool sums_rows(int i) {{ return {sums_rows}; }}

INLINE void row(char *const *at, const int64_t *step, int64_t start, int64_t length, bool is_first,
                float inv_count, accumulator *sums) {{
{lines}
}}

#include "loops.cuh"
""",
    "at[{place}]",
    (
        "for (int64_t i = start + threadIdx.x; i < length; i += blockDim.x) {",
        "    const int n = 1;",
    ),
    "{term}",
    "if (threadIdx.x == 0) {store};",
    "float",
    "sums[{place}] = accumulate(sums[{place}], {term}.rounded(){inv_count});",
    "p{place}[i] = (is_first ? 0 : p{place}[i]) + {term}{inv_count};",
)


def render(nest: Nest, renderer: Renderer) -> str:
    row = _Row(nest, renderer)
    return renderer.file.format(
        lines="\n".join(f"        {line}" for line in row.lines()),
        operands=len(nest.inputs) + len(nest.group.outputs),
        loops=len(nest.shape) - nest.row_rank,
        sums_rows=" || ".join(f"i == {place}" for place in row.row_sums()) or "false",
    )


class _Row:
    def __init__(self, nest: Nest, renderer: Renderer) -> None:
        self._nest, self._group, self._renderer = nest, nest.group, renderer
        self._places = {x: i for i, x in enumerate([*nest.inputs, *nest.group.outputs])}
        self._names = {x: f"x{i}" for i, x in enumerate(nest.group.inputs)}
        # The first pass in which each tensor is known, and the tensors that are constant in a row.
        self._stage = dict.fromkeys(self._names, 0)
        self._constant = {x for x in self._names if x not in nest.inputs or nest.step(x) == 0}
        self._reductions: list[Node] = []
        for i, node in enumerate(nest.group.nodes):
            y, reduces = node.outputs[0], node.op_type in ROW_REDUCTIONS
            self._names[y] = f"t{i}"
            self._stage[y] = max(self._stage[x] for x in operands(node)) + reduces
            if reduces or self._constant.issuperset(operands(node)):
                self._constant.add(y)
            if reduces:
                self._reductions.append(node)

    def row_sums(self) -> list[int]:
        sums = (y for y in self._group.outputs if y.node in self._group.sums)
        return [self._places[y] for y in sums if self._nest.step(y) == 0]

    def _added(self, spelled: str, y: Tensor, term: str) -> str:
        inv_count = " * inv_count" if y.node and y.node.op_type == "ReduceMean" else ""
        return spelled.format(place=self._places[y], term=term, inv_count=inv_count)

    def lines(self) -> Iterator[str]:
        for x, i in self._places.items():
            is_sum = x.node in self._group.sums
            element = self._renderer.sum_element if is_sum else _TYPES[x.dtype].element
            yield f"{element} *p{i} = ({element} *)({self._renderer.pointer.format(place=i)});"
        for stage in range(max(self._stage.values()) + 1):
            for x in self._names:
                if x in self._constant and self._stage[x] == stage:
                    yield from self._once(x)
            yield from self._pass(stage)

    def _once(self, x: Tensor) -> Iterator[str]:
        """The lines that compute a value which is the same all along the row."""
        node, name, kind = x.node, self._names[x], _TYPES[x.dtype]
        if node in self._group.sums:
            if self._nest.step(x) == 0:
                yield self._added(self._renderer.add_row, x, f"{name}_lanes")
            return
        if node is not None and node in self._reductions:
            value = kind.splat.format(ROW_REDUCTIONS[node.op_type].finish.format(f"{name}_lanes"))
        else:
            value = self._value(x)
        yield f"{kind.vector} {name} = {value};"
        if x in self._group.outputs and self._nest.step(x) == 0:
            store = f"{kind.store}(p{self._places[x]}, {name}, 1)"
            yield self._renderer.store_once.format(store=store)

    def _pass(self, stage: int) -> Iterator[str]:
        needed: list[Tensor] = []
        writes = []  # stores come last, since an output may lie where an input does
        for node in self._reductions:
            x, y = node.input(), node.outputs[0]
            if self._stage[x] != stage:
                continue
            needed.append(x)
            if node in self._group.sums and self._nest.step(y):
                writes.append(self._added(self._renderer.add_column, y, self._names[x]))
            else:
                how, lanes = ROW_REDUCTIONS[node.op_type], f"{self._names[y]}_lanes"
                yield f"{how.declare.format(lanes)};"
                counted = self._renderer.only_real.format(term=self._names[x], start=how.neutral)
                writes.append(f"{lanes} = {how.take.format(lanes, counted)};")
        for y in self._group.outputs:
            is_stored_along = y.node not in self._reductions and (
                self._nest.step(y) or y not in self._constant
            )
            if is_stored_along and self._stage[y] == stage:
                needed.append(y)
                writes.append(
                    f"{_TYPES[y.dtype].store}(p{self._places[y]} + i, {self._names[y]}, n);"
                )
        if writes:
            yield from self._renderer.along_row
            for x in self._computed_along(needed):
                yield f"    {_TYPES[x.dtype].vector} {self._names[x]} = {self._value(x)};"
            yield from (f"    {line}" for line in writes)
            yield "}"

    def _computed_along(self, wanted: list[Tensor]) -> list[Tensor]:
        needed = set(wanted) - self._constant
        for node in reversed(self._group.nodes):
            if node.outputs[0] in needed:
                needed |= set(operands(node)) - self._constant
        return [x for x in self._names if x in needed]

    def _value(self, x: Tensor) -> str:
        kind = _TYPES[x.dtype]
        if x in self._nest.inputs:
            i = self._places[x]
            along, same = f"{kind.load}(p{i} + i, n)", kind.splat.format(f"*p{i}")
            return {0: same, 1: along}.get(self._nest.step(x) or 0, f"step[{i}] ? {along} : {same}")
        if x.data is not None:
            return kind.splat.format(_number(x.data.numpy().item()))
        assert x.node is not None
        return str(spelling(x.node)).format(*(self._names[a] for a in operands(x.node)))


def _number(value: float) -> str:
    if not isinstance(value, float):
        return str(int(value))
    if math.isfinite(value):
        return f"{value!r}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
