"""Compiling for steps of few rows, where training's kernels would pack each weight every time."""

from collections.abc import Sequence
from dataclasses import replace

from gradient_builders import traits
from gradient_builders.core import (
    COMPOSITE,
    DataType,
    Node,
    Rewriter,
    Spec,
    Tensor,
    emitting,
    placeholder,
)
from gradient_builders.core.node import producer
from gradient_builders.core.ops import emit
from gradient_builders.core.schemas import MICROSOFT
from ortgrad.compiler.frozen_weights import are_large
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import Compiled, compile
from ortgrad.compiler.prepacked import with_prepacked_matmuls
from ortgrad.compiler.simplify import simplifier
from ortgrad.compiler.stages import first_rewrite
from ortgrad.graph.graph import Graph

_HALF = DataType.FLOAT16, DataType.BFLOAT16


def compile_for_decoding(graph: Graph, native: CompileOptions) -> Compiled:
    """The runtime's kernels come first. Ours take what it has none for, such as some experts."""
    portable = replace(native, target=native.target.without_kernels(), prepacks=True)

    def form(node: Node) -> Sequence[Tensor] | None:
        options = {COMPOSITE: native, MICROSOFT: portable}.get(node.domain)
        return first_rewrite("forms", node, options.target, options) if options else None

    if native.target.kind == "cpu":
        graph = _in_float32(graph)
        if native.target.has_kernels:
            graph = graph.rewritten(simplifier(portable, form))
            graph = with_prepacked_matmuls(graph, native.threads) if are_large(graph) else graph
    return compile(graph, portable)


def _in_float32(graph: Graph) -> Graph:
    """For the CPU, which would cast each half-precision weight, and the cache, at every token."""

    def wide(x: Tensor) -> Tensor:
        if x.spec.dtype not in _HALF:
            return x
        cast = producer(x, "Cast")
        return (cast.input() if cast else x).cast(DataType.FLOAT)

    def visit(node: Node, _original: Node) -> list[Tensor] | None:
        if all(x is None or x.spec.dtype not in _HALF for x in node.inputs):
            return None
        is_lookup = node.operator in traits.GATHER and node.input().data is not None
        if is_lookup or node.bodies or node.definition or node.domain not in ("", MICROSOFT):
            return None
        with emitting(name=node.name, internal=True):
            inputs = [x if x is None else wide(x) for x in node.inputs]
            if node.operator != "Cast":
                specs = [_wide_spec(y.spec) for y in node.outputs]
                identity = {"domain": node.domain, "version": node.version}
                inputs = emit(node.op_type, inputs, node.attrs, specs, **identity).outputs  # type: ignore[arg-type, assignment]
            return [y.cast(old.dtype) for y, old in zip(inputs, node.outputs, strict=True)]  # type: ignore[union-attr]

    narrow = {name: x for name, x in graph.inputs.items() if x.spec.dtype in _HALF}
    fed = {name: placeholder(_wide_spec(x.spec), name) for name, x in narrow.items()}
    casts = {x: fed[name].cast(x.dtype) for name, x in narrow.items()}
    outputs = Rewriter(casts, visit, exact=True)(graph.outputs.values())
    widened = dict(zip(graph.outputs, map(wide, outputs), strict=True))
    return Graph({**graph.inputs, **fed}, widened, source=graph.source)


def _wide_spec(spec: Spec) -> Spec:
    return Spec(DataType.FLOAT, spec.shape) if spec.dtype in _HALF else spec
