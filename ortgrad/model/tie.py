"""Training a matrix as one, where an exporter stored it twice."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array, Rewriter, op
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Patterns, select
from ortgrad.model.contents import is_uniform
from ortgrad.model.parameters import is_made_up
from ortgrad.model.provenance import sources
from ortgrad.model.untie import Parted
from ortgrad.model.usages import usages
from ortgrad.model.weights import stored

logger = logging.getLogger("ortgrad")

_SAMPLED = 16  # rows and columns


@dataclass(frozen=True)
class Copy:
    """A matrix that is stored a second time.

    Attributes:
        is_tied: Whether the file shows that the source model had one matrix, and not two equal.
    """

    name: str
    original: str
    transposed: bool
    of_embedding: bool
    is_tied: bool


def copies(graph: Graph, parted: Parted) -> list[Copy]:
    """The likely copies. Only a sample of each matrix is read."""
    alike: defaultdict[object, list[str]] = defaultdict(list)
    for name, x in graph.weights.items():
        if x.is_float and x.rank == 2 and x.data is not None and x.data.size > 1:
            alike[x.dtype, frozenset(x.shape)].append(name)
    found: dict[str, Copy] = {}
    for names in (names for names in alike.values() if len(names) > 1):
        by_corners: defaultdict[bytes, list[str]] = defaultdict(list)
        for name in names:  # transposing leaves these two in place
            by_corners[stored(graph, name)[[0, -1], [0, -1]].tobytes()].append(name)
        for group in (group for group in by_corners.values() if len(group) > 1):
            originals = set[str]()
            for copy in sorted(_pairs(graph, group, parted), key=lambda copy: not copy.is_tied):
                if copy.original not in found and copy.name not in {*found, *originals}:
                    found[copy.name] = copy
                    originals.add(copy.original)
    return list(found.values())


def _pairs(graph: Graph, names: Sequence[str], parted: Parted) -> Iterator[Copy]:
    model, samples = graph.source_model, {name: _sample(stored(graph, name)) for name in names}
    names = [name for name in names if not is_uniform(samples[name])]
    values = {n: x for n in names if isinstance(x := graph.origins.get(n), ir.Value)}
    kinds = {name: {usage.kind for usage in usages(x, model)} for name, x in values.items()}
    # The original is an embedding if any is, and else the one that has kept its name.
    names.sort(key=lambda name: ("table" not in kinds.get(name, ()), is_made_up(name)))
    known = {name: sources(x) for name, x in values.items()}
    apart = {*parted, *parted.values()}
    for original, name in permutations(names, 2):
        a, b = samples[original], samples[name]
        if original not in values or not (np.array_equal(a, b.T) or np.array_equal(a, b)):
            continue
        transposed, of_embedding = np.array_equal(a, b.T), "table" in kinds[original]
        if known[original] and known.get(name):
            is_tied = known[original] == known[name]
        elif of_embedding:
            is_tied = "layer" in kinds.get(name, {"layer"}) and name not in apart
        else:  # a Transpose was folded, as in an autoencoder with tied weights
            is_folded = model.producer_name == "pytorch" and is_made_up(name) and name in values
            is_other = not (np.array_equal(a, b) and is_made_up(original))
            is_tied = is_folded and is_other and apart.isdisjoint([original, name])
        if is_tied or of_embedding:
            yield Copy(name, original, transposed, of_embedding, is_tied)


def _sample(matrix: Array) -> Array:
    return matrix[tuple(slice(None, None, max(1, size // _SAMPLED)) for size in matrix.shape)]


def choose_ties(graph: Graph, found: Sequence[Copy], wanted: bool | Patterns | None) -> list[Copy]:
    """The copies that the option `tie` asks for, and that equal their originals exactly."""
    if wanted is None:
        found = [copy for copy in found if copy.is_tied]
    elif not isinstance(wanted, bool):
        names = select(wanted, [copy.name for copy in found], "copy of another matrix")
        found = [copy for copy in found if copy.name in names]
    tied = [copy for copy in found if wanted is not False and _is_exact(graph, copy)]
    if wanted is True and not tied and not _shares_embedding(graph.source_model):
        raise OrtgradError(
            "There is nothing to tie: no float matrix of the model equals another. The copies may "
            "have been trained apart or quantized. Leave out tie (--tie)."
        )
    for copy in tied:
        logger.info("%s is tied to %s.", quoted(copy.name), quoted(copy.original))
    return tied


def _shares_embedding(model: ir.Model) -> bool:
    """Whether an output layer reads the embedding itself, and so is tied already."""
    kinds = ({usage.kind for usage in usages(x, model)} for x in model.graph.initializers.values())
    return any({"table", "layer"} <= found for found in kinds)


def _is_exact(graph: Graph, copy: Copy) -> bool:
    a, b = stored(graph, copy.original), stored(graph, copy.name)
    b = b.T if copy.transposed else b
    # In blocks, which keeps the transposed reads in the cache.
    blocks = (slice(start, start + 64) for start in range(0, len(a), 64))
    return a.shape == b.shape and all(np.array_equal(a[rows], b[rows]) for rows in blocks)


def tie(graph: Graph, tied: Sequence[Copy]) -> Graph:
    """Each copy becomes an inner tensor, which is made of its original."""
    if not tied:
        return graph
    replaced = {}
    for copy in tied:
        x = graph.tensors[copy.original]
        replaced[graph.tensors[copy.name]] = x.mT if copy.transposed else op.Identity(x)
    return graph.rewritten(Rewriter(replaced, exact=True))


def with_copies(tied: Sequence[Copy], weights: Mapping[str, Array]) -> dict[str, Array]:
    """The model's file still stores a tied matrix twice."""
    repeated = {
        copy.name: weights[copy.original].T if copy.transposed else weights[copy.original]
        for copy in tied
        if copy.original in weights
    }
    return {**weights, **repeated}
