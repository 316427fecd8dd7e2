"""The shapes that a graph's tensors will have in a run, from those of its inputs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradient_builders.core import Node, Spec, Tensor, dims, inference, values
from gradient_builders.core.dims import Dim, Symbol
from gradient_builders.core.ops import input_specs

Sizes = tuple[int, ...]


class RunSizes:
    """Most shapes are products of the inputs' sizes. For the others, `nodes` are inferred again.

    A size that depends on the data, or on an operator of another domain, stays unknown.
    """

    def __init__(self, inputs: Mapping[Tensor, Sizes], nodes: Iterable[Node]) -> None:
        self._atoms: dict[str, int] = {}
        self._specs: dict[Tensor, Spec] = {}
        for x, shape in inputs.items():
            self._learn(x, replace(x.spec, shape=shape))
        for node in nodes:
            if all(self.of(y) is not None and not _hides_sizes(y) for y in node.outputs):
                continue
            given = zip(node.inputs, input_specs(node.op_type, node.inputs), strict=True)
            known = [
                None if x is None or spec is None else self._spec(x, spec) for x, spec in given
            ]
            count = len(node.outputs)
            found = inference.infer(node.op_type, "", node.version, node.attrs, known, count)
            for y, spec in zip(node.outputs, found, strict=False):
                self._learn(y, spec)

    def of(self, x: Tensor) -> Sizes | None:
        return dims.static(self._shape(x))

    def _shape(self, x: Tensor) -> dims.Shape | None:
        shape = self._specs.get(x, x.spec).shape if x.spec.shape is None else x.spec.shape
        return shape and tuple(map(self._size, shape))

    def _size(self, size: Dim) -> Dim:
        if isinstance(size, Symbol) and all(atom in self._atoms for atom in size.atoms):
            return size.factor * math.prod(self._atoms[atom] for atom in size.atoms)
        return size

    def _spec(self, x: Tensor, spec: Spec) -> Spec:
        value = self._specs[x].value if x in self._specs and _hides_sizes(x) else spec.value
        if value is not None and value.dtype == object:
            sizes = [self._size(n) for n in value.flat]
            is_known = all(isinstance(n, int | np.integer) for n in sizes)
            value = np.array(sizes, x.dtype.numpy() if is_known else object).reshape(value.shape)
        return replace(spec, shape=self._shape(x), value=value)

    def _learn(self, x: Tensor, found: Spec) -> None:
        self._specs[x] = found
        if x.spec.shape and found.shape and len(x.spec.shape) == len(found.shape):
            for size, number in zip(x.spec.shape, found.shape, strict=True):
                if isinstance(size, Symbol) and len(size.atoms) == 1 and isinstance(number, int):
                    self._atoms.setdefault(size.atoms[0], number // size.factor)


def sizing_nodes(nodes: Iterable[Node]) -> list[Node]:
    """Those that `RunSizes` needs: they give a size a new name, or compute sizes that have none."""

    def is_needed(node: Node) -> bool:
        if any(not y.has_rank or _hides_sizes(y) for y in node.outputs):
            return True
        return any(map(_has_vague_size, node.outputs)) and not (
            _atoms(node.outputs) <= _atoms(node.inputs)
        )

    return [node for node in nodes if not node.domain and not node.bodies and is_needed(node)]


def _hides_sizes(x: Tensor) -> bool:
    """Whether it may hold sizes, of which only a run's shapes will tell the values."""
    shape, value = dims.static(x.spec.shape), x.spec.value
    if shape is None or len(shape) > 1 or math.prod(shape) > values.MAX_ELEMENTS:
        return False
    if value is None:
        return not x.is_float
    return value.dtype == object and any(n is None or dims.is_vague(n) for n in value.flat)


def _has_vague_size(x: Tensor) -> bool:
    return any(map(dims.is_vague, x.spec.shape or ()))


def _atoms(tensors: Sequence[Tensor | None]) -> set[str]:
    sizes = (n for x in tensors if x is not None for n in x.spec.shape or ())
    return {atom for n in sizes if isinstance(n, Symbol) for atom in n.atoms}
