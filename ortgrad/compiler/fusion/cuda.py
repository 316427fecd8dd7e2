"""Printing a loop nest as CUDA, in the words of cuda/loops.cuh.

A tensor that varies along the row is an array, with an element `j` for each of a thread's columns.
Whatever is the same in all rows is computed before the thread's first turn.
"""

from collections.abc import Iterable, Iterator, Sequence

from gradient_builders.core import DataType, Node, Tensor
from ortgrad.compiler.fusion.nest import Nest
from ortgrad.compiler.fusion.operators import (
    HALVES,
    ROW_REDUCTIONS,
    SUMS,
    VARIANCE,
    is_rounded,
    operands,
)
from ortgrad.compiler.fusion.tiling import Tiling
from ortgrad.compiler.fusion.values import TYPES, Values, formula, number

_COMBINED = {"ReduceSum": "plus", "ReduceMean": "plus", "ReduceMax": "v_max", "ReduceMin": "v_min"}
_FILE = """enum {{ OPERANDS = {operands}, SUMS = {sums}, LOOPS = {loops}, DEPTH = {depth} }};
#include "loops.cuh"
{functions}
KERNEL(loops, Plan plan) {{ {wide}<{width}, {wide_lanes}, unsigned>(plan); }}
KERNEL(narrow_loops, Plan plan) {{ {narrow}<1, {lanes}, int64_t>(plan); }}
KERNEL(add_copies, Partials<SUMS> partials) {{
{add_copies}
}}
"""
_FUNCTION = """
template <int WIDTH, int LANES, class Index> INLINE void {name}(const Plan &plan) {{
    Thread<WIDTH, LANES, Index> thread(plan);
{lines}
}}
"""


def render(nest: Nest, tiling: Tiling) -> str:
    narrow = _Passes if nest.group.row_rank else _Columns
    wide = _HeldRows if tiling.lanes else narrow
    sums = [y for y in nest.group.outputs if y.node in nest.group.sums]
    lanes = 0 if nest.group.row_rank or any(map(nest.step, sums)) else 1
    places = {_kind(y): [i for i, z in enumerate(sums) if _kind(z) == _kind(y)] for y in sums}
    add_copies = (
        f"if ({' || '.join(f'blockIdx.y == {i}' for i in rows)}) add_copies_of<{kind}>(partials);"
        for kind, rows in places.items()
    )
    functions = (
        _FUNCTION.format(name=body.NAME, lines="\n".join(_indented(body(nest, tiling).lines())))
        for body in dict.fromkeys([wide, narrow])
    )
    return _FILE.format(
        operands=len(nest.operands),
        sums=len(sums),
        loops=1 + len(nest.shape) - nest.row_rank,
        depth=tiling.depth,
        functions="".join(functions),
        wide=wide.NAME,
        width=tiling.width,
        wide_lanes=tiling.lanes or lanes,
        narrow=narrow.NAME,
        lanes=lanes,
        add_copies="\n".join(_indented(add_copies)),
    )


class _Body(Values):
    """What a thread does. The subclasses differ in how it takes a turn."""

    NAME: str
    HOLDS_COLUMNS = True  # whether a thread has the same columns throughout

    def __init__(self, nest: Nest, tiling: Tiling) -> None:
        super().__init__(nest)
        keeps_columns = tiling.keeps_columns and self.HOLDS_COLUMNS
        self.fixed = {  # from turn to turn
            x
            for x in self.group.inputs
            if x not in nest.inputs
            or (nest.is_same_in_all_rows(x) and (keeps_columns or x in self.constant))
        }
        for node in self.group.nodes:
            if node not in self.reductions and self.fixed.issuperset(operands(node)):
                self.fixed.add(node.outputs[0])
        self.sums = [y for y in self.group.outputs if y.node in self.group.sums]
        self.read = [x for x in nest.inputs if x not in self.fixed]
        self.written = [y for y in self.group.outputs if y not in self.sums]

    def lines(self) -> Iterator[str]:
        for x in (*self.nest.inputs, *self.written):
            yield f"auto {self._at(x)} = thread.template start<{_element(x)}>({self.places[x]});"
        fixed = [x for x in self.names if x in self.fixed]
        for x in (x for x in fixed if x in self.nest.inputs):
            yield self._loaded(x, "thread.has_columns" if x not in self.constant else None)
        yield from (self._scalar(x) for x in fixed if x in self.constant)
        yield from self._vectors([x for x in fixed if x not in self.constant])
        held = [y for y in self.sums if self.HOLDS_COLUMNS or not self.nest.step(y)]
        yield from (f"{_kind(y)} {self.names[y]}[WIDTH] = {{}};" for y in held)
        yield from self._walk()
        for y in held:
            along = "columns" if self.nest.step(y) else "rows"
            yield f"thread.finish_{along}({self.names[y]}, {self.places[y]});"

    def _walk(self) -> Iterator[str]:
        raise NotImplementedError

    def _at(self, x: Tensor) -> str:
        return f"p{self.places[x]}"

    def _name(self, x: Tensor) -> str:
        return self.names[x] if x in self.constant else f"{self.names[x]}[j]"

    def _pack(self, x: Tensor) -> tuple[str, str]:
        """The type in which an input is loaded, and the function that loads it."""
        width = 1 if x in self.constant else "WIDTH"
        return f"Pack<{_element(x)}, {width}>", f"load<{width}>"

    def _loaded(self, x: Tensor, condition: str | None, address: str = "") -> str:
        pack, load = self._pack(x)
        value = f"{load}({address or self._at(x)})"
        guarded = f"{condition} ? {value} : {pack}{{}}" if condition else value
        return f"auto {self.names[x]}_pack = {guarded};"

    def _value(self, x: Tensor) -> str:
        if x in self.nest.inputs:
            return f"{self.names[x]}_pack[{0 if x in self.constant else 'j'}]"
        if x.data is not None:
            return number(x)
        value = formula(x, self._name)
        return f"{HALVES[x.dtype]}::rounded({value})" if x.node and is_rounded(x.node) else value

    def _scalar(self, x: Tensor) -> str:
        return f"{TYPES[x.dtype].value} {self.names[x]} = {self._value(x)};"

    def _vectors(self, tensors: Sequence[Tensor]) -> Iterator[str]:
        yield from (f"{TYPES[x.dtype].value} {self.names[x]}[WIDTH];" for x in tensors)
        yield from _block("EACH", [f"{self._name(x)} = {self._value(x)};" for x in tensors])

    def _stores(self, outputs: Iterable[Tensor], offset: str = "") -> Iterator[str]:
        """Packing rounds two numbers at once, so it is given them as they were computed."""
        for y in outputs:
            value = formula(y, self._name) if y.dtype in HALVES else self._name(y)
            yield f"{TYPES[y.dtype].value} {self.names[y]}_out[WIDTH];"
            yield f"EACH {self.names[y]}_out[j] = {value};"
            yield f"store({self._at(y)}{offset}, {self.names[y]}_out);"

    def _term(self, node: Node) -> str:
        """Adds to one of the thread's sums. A product is not rounded first."""
        x, terms = node.input(), [node.input()]
        is_product = x.node in self.group.nodes and x.node and x.node.operator == "Mul"
        if is_product and x.node and x.dtype == DataType.FLOAT and node.operator != VARIANCE:
            terms = operands(x.node)
        listed = ", ".join(map(self._name, terms))
        return f"EACH {self.names[node.outputs[0]]}[j].add({listed}, turn);"

    def _row_values(self, stage: int, has_row: str) -> Iterator[str]:
        """Those that are known before this pass, with their stores."""
        for x in self.constants_of(stage):
            if x in self.sums:
                continue
            if x.node and x.node in self.reductions:
                name, kind = self.names[x], x.node.op_type
                value = f"thread.template across_row<{_COMBINED[kind]}>({name}_lane)"
                yield f"floats {name} = {'thread.mean' * (kind == 'ReduceMean')}({value});"
            elif x not in self.fixed:
                yield self._scalar(x)
            if x in self.written and self.nest.step(x) == 0:
                stored = f"*{self._at(x)} = {_element(x)}({self.names[x]});"
                yield f"if ({has_row} && thread.has_first_column()) {stored}"

    def _folded(self, node: Node, name: str) -> Iterator[str]:
        """A thread's part of a row's reduction."""
        yield f"floats {name} = {ROW_REDUCTIONS[node.op_type].neutral};"
        yield f"EACH {name} = {_COMBINED[node.op_type]}({name}, {self._name(node.input())});"

    def _advanced(self, tensors: Iterable[Tensor]) -> Iterator[str]:
        return (f"thread.advance({self._at(x)}, {self.places[x]});" for x in tensors)


class _Columns(_Body):
    """No row is reduced, so a thread waits for no other. It loads DEPTH turns at once."""

    NAME = "by_columns"

    def _walk(self) -> Iterator[str]:
        each_turn = "UNROLLED for (int d = 0, turn = first; d < DEPTH; d++, turn++)"
        last = "if (d && turn >= turns) break;"
        loads = (
            f"{self.names[x]}_packs[d] = {self._pack(x)[1]}({self._at(x)});" for x in self.read
        )
        lines = [
            *(f"{self._pack(x)[0]} {self.names[x]}_packs[DEPTH];" for x in self.read),
            *_block(each_turn, [last, *loads, *self._advanced(self.read)]),
            *_block(each_turn, [last, *self._turn()]),
        ]
        yield "int turns = thread.has_columns ? thread.turns : 0;"
        yield from _block("ROLLED for (int first = 0; first < turns; first += DEPTH)", lines)

    def _turn(self) -> Iterator[str]:
        yield from (f"auto {self.names[x]}_pack = {self.names[x]}_packs[d];" for x in self.read)
        yield from self._row_values(0, "true")
        stored = self.stored_in(0)
        terms = (node.input() for node in self.reductions)
        yield from self._vectors(self.needed_for([*terms, *stored], self.fixed))
        yield from map(self._term, self.reductions)
        yield from self._stores(stored)
        yield from self._advanced(self.written)


class _HeldRows(_Body):
    """A row lies in the registers of its lanes, so it is read once for all passes."""

    NAME = "by_held_rows"

    def _walk(self) -> Iterator[str]:
        return _block(_EACH_ROW, self._turn())

    def _turn(self) -> Iterator[str]:
        yield "bool has_row = turn < thread.turns, is_active = has_row && thread.has_columns;"
        for x in self.read:
            yield self._loaded(x, "has_row" if x in self.constant else "is_active")
        known = set(self.fixed)
        for stage in self.passes:
            yield from self._row_values(stage, "has_row")
            reduced, stored = self.reduced_in(stage), self.stored_in(stage)
            needed = self.needed_for([*(node.input() for node in reduced), *stored], known)
            known.update(needed)
            yield from self._vectors(needed)
            for node in (node for node in reduced if node not in self.group.sums):
                yield from self._folded(node, lane := f"{self.names[node.outputs[0]]}_lane")
                yield f"if (!is_active) {lane} = {ROW_REDUCTIONS[node.op_type].neutral};"
            terms = (self._term(node) for node in reduced if node in self.group.sums)
            yield from _block("if (is_active)", [*terms, *self._stores(stored)])
        yield from self._advanced([*self.read, *self.written])


class _Passes(_Body):
    """A row of any length. Each pass reads it from the cache, and computes again what it needs."""

    NAME = "by_passes"
    HOLDS_COLUMNS = False

    def _walk(self) -> Iterator[str]:
        for y in filter(self.nest.step, self.sums):
            copy = f"thread.template copy_of<{_kind(y)}>({self.places[y]})"
            yield f"auto {self._at(y)} = (float *){copy};"
            yield _along_row("thread.writes_sums") + f" EACH {self._at(y)}[i + j] = 0;"
        yield from _block(_EACH_ROW, self._turn())

    def _turn(self) -> Iterator[str]:
        yield "bool has_row = turn < thread.turns;"
        yield from (self._loaded(x, "has_row") for x in self.read if x in self.constant)
        for stage in self.passes:
            yield from self._row_values(stage, "has_row")
            yield from self._pass(stage)
        yield from self._advanced([*self.read, *self.written])

    def _pass(self, stage: int) -> Iterator[str]:
        reduced, stored = self.reduced_in(stage), self.stored_in(stage)
        needed = self.needed_for([*(node.input() for node in reduced), *stored])
        inputs = (x for x in needed if x in self.nest.inputs)
        lines = [
            self._loaded(x, None, f"{self._at(x)} + i * thread.step({self.places[x]})")
            for x in inputs
        ]
        lines += self._vectors(needed)
        after = []
        for node in reduced:
            y, how = node.outputs[0], ROW_REDUCTIONS[node.op_type]
            name, term = self.names[y], self._name(node.input())
            if y in self.sums and self.nest.step(y):
                lines.append(f"auto {name} = load<WIDTH>({self._at(y)} + i);")
                lines.append(f"EACH {name}.items[j] += {term};")
                lines.append(f"store({self._at(y)} + i, {name}.items);")
                continue
            yield f"{how.declare.format(f'{name}_all')};"
            lines += self._folded(node, f"{name}_some")
            lines.append(f"{name}_all = {how.take.format(f'{name}_all', f'{name}_some')};")
            lane = f"{name}_all.rounded()" if node.operator in SUMS else f"{name}_all"
            is_sum = y in self.sums
            after.append(f"{name}->add({lane}, 0);" if is_sum else f"floats {name}_lane = {lane};")
        yield from _block(_along_row("has_row"), [*lines, *self._stores(stored, " + i")])
        yield from after


_EACH_ROW = "ROLLED for (int turn = 0; turn < thread.most_turns(); turn++)"


def _along_row(condition: str) -> str:
    return f"ROLLED for (Index i = 0; {condition} && thread.reaches(i); i += thread.lanes * WIDTH)"


def _element(x: Tensor) -> str:
    return TYPES[x.dtype].element


def _kind(y: Tensor) -> str:
    """The type in cuda/sums.cuh that gathers a sum."""
    assert y.node is not None
    return SUMS[y.node.operator].title()


def _block(head: str, lines: Iterable[str]) -> Iterator[str]:
    if inner := list(_indented(lines)):
        yield from (f"{head} {{", *inner, "}")


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)
