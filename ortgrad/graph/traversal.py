"""Visiting every part of an onnx-ir model, subgraphs and functions included."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import onnx_ir as ir

T = TypeVar("T")


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the functions and the subgraphs of both."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield graph
        yield from graph.subgraphs()


def all_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for graph in all_graphs(model) for node in graph]


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in all_graphs(model):
        yield from (*graph.inputs, *graph.initializers.values())
        yield from (y for node in graph for y in node.outputs)


def is_standard(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain in ("", "ai.onnx")


def reachable(starts: Iterable[T], successors: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """`starts` and all that `successors` leads to from them, each once, depth first."""
    pending, seen = list(starts), set[T]()
    while pending:
        if (item := pending.pop()) not in seen:
            seen.add(item)
            yield item
            pending += successors(item)
