"""An embedding's `padding_idx`: the row that its lookups give no gradient. Gather has none."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Literal

from gradient_builders import traits
from gradient_builders.core import Node, Rewriter, Tensor, nested
from gradient_builders.errors import OrtgradError, quoted
from gradient_builders.rules.indexing import padded_lookup
from ortgrad.graph.dialect import Outputs, stand_in
from ortgrad.graph.graph import Graph
from ortgrad.graph.lookups import origin
from ortgrad.graph.names import select
from ortgrad.model.provenance import aten_call

PaddingIdx = Mapping[str, int | None]
"""A row for each name or glob of embedding tables. None cancels the one that the file records."""

PADDING_KEY = "ortgrad.padding_idx"
"""Metadata of a graph that ortgrad wrote: a JSON object with the row for each Gather's name."""


def with_padding(graph: Graph, given: PaddingIdx | Literal[False] | None = None) -> Graph:
    """`graph`, with no gradient for the padding rows that the file records or that are `given`."""
    if given is False:  # not even the rows that the file records
        return graph
    rows = _rows(graph, given)
    metadata = {key: value for key, value in graph.metadata.items() if key != PADDING_KEY}
    if not rows:
        return replace(graph, metadata=metadata)

    def visit(node: Node, original: Node) -> Outputs | None:
        if original not in rows:
            return None
        return stand_in(node, lambda: padded_lookup(node, rows[original]))

    metadata[PADDING_KEY] = json.dumps({node.name: row for node, row in rows.items()})
    return replace(graph.rewritten(Rewriter(visit=visit, exact=True)), metadata=metadata)


def padded_tables(graph: Graph) -> dict[str, int]:
    """The padding rows that the file records, by the names of their tables."""
    return {_table(node).name or node.name: row for node, row in _rows(graph).items()}


def _rows(graph: Graph, given: PaddingIdx | None = None) -> dict[Node, int]:
    """The padding row of each lookup that has one."""
    lookups = [node for node in nested(graph.nodes) if _looks_up_rows(node)]
    listed = _listed(graph)
    rows = {node: listed.get(node.name, _recorded(graph, node)) for node in lookups}
    names = {x: name for name, x in {**graph.inputs, **graph.weights}.items()}
    tables = {node: names[x] for node in lookups if (x := _table(node)) in names}
    for pattern, row in _checked(given).items():
        chosen = select(pattern, dict.fromkeys(tables.values()), "embedding table of the model")
        for node in (node for node, table in tables.items() if table in chosen):
            size = node.input().shape[0]
            if row is not None and isinstance(size, int) and not -size <= row < size:
                raise OrtgradError(
                    f"padding_idx is {row}, but {quoted(tables[node])} has {size} rows. "
                    "Give one of them."
                )
            rows[node] = row
    return {node: int(row) for node, row in rows.items() if row is not None}


def _looks_up_rows(node: Node) -> bool:
    if node.operator != "Gather" or not (table := node.input()).is_float or not table.spec.shape:
        return False
    return node.attr("axis") in (0, -table.rank)


def _table(lookup: Node) -> Tensor:
    return origin(lookup.input(), (*traits.COPY, "QuantizeLinear", "DequantizeLinear"))


def _recorded(graph: Graph, lookup: Node) -> int | None:
    source = graph.node_origins.get(lookup.name)
    match source and aten_call(source):
        # PyTorch has made a negative index positive by then, and -1 means that there is none.
        case ("embedding", [_, _, str(row), *_]) if re.fullmatch(r"[0-9]{1,18}", row):
            return int(row)
    return None


def _listed(graph: Graph) -> dict[str, int]:
    try:
        return {
            name: int(row)
            for name, row in json.loads(graph.metadata.get(PADDING_KEY, "{}")).items()
        }
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise OrtgradError(
            f"The model's metadata {quoted(PADDING_KEY)} is damaged. Remove that entry."
        ) from error


def _checked(given: PaddingIdx | None) -> PaddingIdx:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(row, Integral | None) and not isinstance(row, bool) for row in given.values()
    ):
        raise OrtgradError('padding_idx gives each table its row: {"embedding.weight": 0}.')
    return given
