"""The passes. Every graph that is run or written comes through `compile`.

All targets begin alike: recognise composites, mix precisions, then simplify and choose forms.
A `DeviceTarget` lists which of `_PASSES` follow, in order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import COMPOSITE, Node, Tensor
from gradient_builders.core.registry import Stage
from gradient_builders.core.rewrite import inlined
from ortgrad.compiler import frozen_weights, long_sums  # noqa: F401 (it registers rewrites)
from ortgrad.compiler.channels_last import layers, with_channels_last
from ortgrad.compiler.checkpointing import checkpointed
from ortgrad.compiler.forms.cpu import UNDOING_OPTIMIZERS
from ortgrad.compiler.forms.matmul_sums import with_matmul_sums
from ortgrad.compiler.fusion import fuse
from ortgrad.compiler.host_values import without_host_copies
from ortgrad.compiler.int8 import with_int8_matmuls
from ortgrad.compiler.large_tensors import SizeCheck
from ortgrad.compiler.matmuls import with_native_matmuls
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.precision import mixed_precision
from ortgrad.compiler.recognition import pattern_matcher
from ortgrad.compiler.schedule import schedule
from ortgrad.compiler.simplify import simplifier
from ortgrad.compiler.stages import first_rewrite, stage_rewriter
from ortgrad.compiler.widening import without_bfloat16_arithmetic
from ortgrad.graph.graph import Graph
from ortgrad.graph.write import to_ir


@dataclass(frozen=True)
class Compiled:
    graph: Graph
    options: CompileOptions
    check_sizes: SizeCheck | None = None

    def to_ir(self) -> ir.Model:
        """The model, with its nodes in the order in which they should run."""
        return to_ir(self.graph, schedule(self.graph.outputs.values()))

    @property
    def session_options(self) -> dict[str, Any]:
        """What keeps the runtime from undoing the passes."""
        is_large, target = frozen_weights.are_large(self.graph), self.options.target
        prepacks = self.options.prepacks
        return {
            "file_order": True,
            "check_sizes": self.check_sizes,
            "waits_once": bool(target.gpu),
            "disabled_optimizers": UNDOING_OPTIMIZERS if "tuning" in target.passes else (),
            "share_on_cpu": frozen_weights.is_matrix if is_large and not prepacks else None,
        }


def compile(graph: Graph, options: CompileOptions) -> Compiled:
    source = graph
    if options.target.has_kernels:
        rules = RuleBook(target=options.target)
        graph = graph.rewritten(pattern_matcher("recognition", graph.outputs.values(), rules))
    graph, passes = lower(graph, options), options.target.passes
    for name in passes[passes.index("memory") :]:
        graph = _PASSES[name](graph, options)
    graph = _without_unread_inputs(graph, options)
    check = SizeCheck(graph, source, options.target) if "cuda_forms" in passes else None
    return Compiled(graph, options, check)


def lower(graph: Graph, options: CompileOptions) -> Graph:
    """The passes before "memory": every node simplified, and in the form in which it will run."""
    form, passes = partial(_form, options, _has_large_base(graph, options)), options.target.passes
    if options.half:
        unpacked = partial(frozen_weights.for_half_precision, options)
        graph = with_matmul_sums(graph.rewritten(simplifier(options, unpacked)), options)
        graph = with_int8_matmuls(graph, options.int8_loss) if options.int8_loss else graph
        graph = mixed_precision(graph, options.half, options)
    graph = graph.rewritten(simplifier(options, form))
    for name in passes[: passes.index("memory")]:
        graph = _PASSES[name](graph, options)
    return graph


def _form(options: CompileOptions, is_large: bool, node: Node) -> Sequence[Tensor] | None:
    """The best form of `node`, or None to keep it. A composite falls back on its definition."""
    target = options.target
    if "channels_last" in target.passes and layers.window_of(node, layers.kernels_of(target)):
        return None  # that pass gives it a kernel
    return (
        (is_large and first_rewrite("large_weights", node, target, options))
        or first_rewrite("forms", node, target, options)
        or (inlined(node) if node.domain == COMPOSITE else None)
    )


def _with_less_memory(graph: Graph, options: CompileOptions) -> Graph:
    """No later pass may merge equal nodes. What is worth keeping depends on the forms."""
    is_large = _has_large_base(graph, options)
    if (wanted := options.checkpointing) and (wanted.nodes != "free" or is_large):
        graph = checkpointed(graph, wanted)
    return frozen_weights.widened_for_each_reader(graph, options) if is_large else graph


def _with_native_matmuls(graph: Graph, options: CompileOptions) -> Graph:
    return with_native_matmuls(graph, options, is_prepacked=not frozen_weights.are_large(graph))


def _rewritten(stage: Stage, graph: Graph, options: CompileOptions) -> Graph:
    return graph.rewritten(stage_rewriter(stage, options))


def _tuned(graph: Graph, options: CompileOptions) -> Graph:
    """Only ortgrad's own sessions have the options that keep the runtime from undoing this."""
    return _rewritten("tuning", graph, options) if options.target.runtime else graph


_PASSES: dict[str, Callable[[Graph, CompileOptions], Graph]] = {
    "host_values": without_host_copies,
    "memory": _with_less_memory,
    "matmuls": _with_native_matmuls,
    "channels_last": with_channels_last,
    "widening": without_bfloat16_arithmetic,
    "tuning": _tuned,
    "fusion": fuse,
    "cuda_forms": partial(_rewritten, "cuda_forms"),
    "long_sums": partial(_rewritten, "long_sums"),
}


def _has_large_base(graph: Graph, options: CompileOptions) -> bool:
    return not (options.keep_named or options.prepacks) and frozen_weights.are_large(graph)


def _without_unread_inputs(graph: Graph, options: CompileOptions) -> Graph:
    if (kept := options.keep_inputs) is None:
        return graph
    read = {*graph.outputs.values(), *(x for node in graph.nodes for x in node.operands)}
    return replace(graph, inputs={n: x for n, x in graph.inputs.items() if x in read or n in kept})
