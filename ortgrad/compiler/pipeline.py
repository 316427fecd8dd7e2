"""The passes, in order. Every graph that is run or written comes through `compile`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir

from gradient_builders.core import Rewriter
from ortgrad.compiler.channels_last import with_channels_last
from ortgrad.compiler.checkpointing import checkpointed
from ortgrad.compiler.forms import cpu, cuda, lowered
from ortgrad.compiler.fusion import fuse
from ortgrad.compiler.host_values import without_host_copies
from ortgrad.compiler.matmuls import with_native_matmuls
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.precision import mixed_precision
from ortgrad.compiler.schedule import schedule
from ortgrad.compiler.simplify import simplifier
from ortgrad.graph.graph import Graph
from ortgrad.graph.write import to_ir


@dataclass(frozen=True)
class Compiled:
    graph: Graph
    options: CompileOptions

    def to_ir(self) -> ir.Model:
        """The model, with its nodes in the order in which they should run."""
        return to_ir(self.graph, schedule(self.graph.outputs.values()))

    @property
    def session_options(self) -> dict[str, Any]:
        """What keeps the runtime from undoing the passes."""
        return {
            "file_order": True,
            "disabled_optimizers": cpu.UNDOING_OPTIMIZERS if _is_tuned(self.options) else (),
            # It would merge recomputed nodes with their originals. It also runs a node that it has
            # fused only when no other is ready, which is after all recomputation.
            "optimize": self.options.checkpointing is None,
        }


def compile(graph: Graph, options: CompileOptions) -> Compiled:
    graph = lower(graph, options)
    # No pass from here on merges equal nodes.
    if options.checkpointing:  # what is worth keeping depends on the forms
        graph = checkpointed(graph, options.checkpointing)
    if options.kernels:
        graph = with_native_matmuls(graph, options.threads)
    if _is_tuned(options):
        graph = graph.rewritten(Rewriter(visit=cpu.tuned, exact=True))
    if options.kernels:
        graph = fuse(with_channels_last(graph))
    return Compiled(_without_unread_inputs(graph, options), options)


def lower(graph: Graph, options: CompileOptions) -> Graph:
    """The first half of `compile`: every node simplified, and in the form in which it will run."""
    for rewriter in _lowering_passes(options):
        graph = graph.rewritten(rewriter)
    return graph


def _lowering_passes(options: CompileOptions) -> Iterator[Rewriter]:
    keep_named = options.keep_named
    if options.half:
        yield simplifier(keep_named=keep_named)
        yield mixed_precision(options.half, options.target)
    yield simplifier(partial(lowered, options=options), keep_named=keep_named)
    if options.target == "cuda":
        yield cuda.cuda_forms(keep_named=keep_named)
        yield without_host_copies(keep_named=keep_named)


def _is_tuned(options: CompileOptions) -> bool:
    return options.own_session and options.target == "cpu"


def _without_unread_inputs(graph: Graph, options: CompileOptions) -> Graph:
    if (kept := options.keep_inputs) is None:
        return graph
    read = {*graph.outputs.values(), *(x for node in graph.nodes for x in node.operands)}
    return replace(graph, inputs={n: x for n, x in graph.inputs.items() if x in read or n in kept})
