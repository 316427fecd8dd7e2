"""The passes, in order. Every graph that is run or written comes through `compile`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from gradient_builders.core import Node, Rewriter, Tensor
from ortgrad.compiler import frozen_weights
from ortgrad.compiler.channels_last import with_channels_last
from ortgrad.compiler.checkpointing import checkpointed
from ortgrad.compiler.forms import cpu, cuda, lowered
from ortgrad.compiler.fusion import fuse
from ortgrad.compiler.host_values import without_host_copies
from ortgrad.compiler.long_sums import with_exact_sums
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
        is_large = frozen_weights.are_large(self.graph)
        return {
            "file_order": True,
            "waits_once": bool(self.options.gpu),
            "disabled_optimizers": cpu.UNDOING_OPTIMIZERS if _is_tuned(self.options) else (),
            "share_on_cpu": frozen_weights.is_matrix if is_large else None,
        }


def compile(graph: Graph, options: CompileOptions) -> Compiled:
    is_large = _has_large_base(graph, options)
    graph = lower(graph, options)
    # No pass from here on merges equal nodes. What is worth keeping depends on the forms.
    if (wanted := options.checkpointing) and (wanted.nodes != "free" or is_large):
        graph = checkpointed(graph, wanted)
    if is_large:
        graph = frozen_weights.widened_for_each_reader(graph)
    if options.kernels and options.target == "cpu":
        graph = with_channels_last(with_native_matmuls(graph, options.threads))
    if _is_tuned(options):
        graph = graph.rewritten(Rewriter(visit=cpu.tuned, exact=True))
    if options.kernels:
        graph = fuse(graph, options)
    if options.gpu:  # for what has not been fused after all
        graph = graph.rewritten(cuda.cuda_forms())
    if options.target == "cpu":
        graph = graph.rewritten(with_exact_sums())
    return Compiled(_without_unread_inputs(graph, options), options)


def lower(graph: Graph, options: CompileOptions) -> Graph:
    """The first half of `compile`: every node simplified, and in the form in which it will run."""
    for rewriter in _lowering_passes(options, _has_large_base(graph, options)):
        graph = graph.rewritten(rewriter)
    return graph


def _lowering_passes(options: CompileOptions, is_large: bool) -> Iterator[Rewriter]:
    def form(node: Node) -> Sequence[Tensor] | None:
        return (is_large and frozen_weights.streamed(node, options)) or lowered(node, options)

    keep_named = options.keep_named
    if options.half:
        yield simplifier(keep_named=keep_named)
        yield mixed_precision(options.half, options.target, fuses=bool(options.gpu))
    yield simplifier(form, keep_named=keep_named)
    if options.target == "cuda":
        yield cuda.cuda_forms(keep_named=keep_named, before_fusion=options.kernels)
        yield without_host_copies(keep_named=keep_named)


def _has_large_base(graph: Graph, options: CompileOptions) -> bool:
    return not options.keep_named and frozen_weights.are_large(graph)


def _is_tuned(options: CompileOptions) -> bool:
    return options.own_session and options.target == "cpu"


def _without_unread_inputs(graph: Graph, options: CompileOptions) -> Graph:
    if (kept := options.keep_inputs) is None:
        return graph
    read = {*graph.outputs.values(), *(x for node in graph.nodes for x in node.operands)}
    return replace(graph, inputs={n: x for n, x in graph.inputs.items() if x in read or n in kept})
