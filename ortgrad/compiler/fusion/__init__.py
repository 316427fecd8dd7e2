"""Fusion: elementwise operators, broadcasts and reductions become loop nests in generated code.

`decompose` opens up the operators that are made of those, `groups` decides what runs together,
`nest` works out how each operand is indexed, and `render` prints the code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradient_builders.core import Body, Node, Tensor, emitting
from gradient_builders.core.ops import emit_like
from ortgrad.compiler import kernels
from ortgrad.compiler.fusion import decompose  # noqa: F401 (it registers rewrites)
from ortgrad.compiler.fusion.groups import Group, plan
from ortgrad.compiler.fusion.nest import Nest
from ortgrad.compiler.fusion.render import CPU, CUDA, render
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.schedule import schedule
from ortgrad.compiler.stages import stage_rewriter
from ortgrad.graph.graph import Graph


def fuse(graph: Graph, options: CompileOptions) -> Graph:
    outputs = stage_rewriter("fusion", options)(graph.outputs.values())
    outputs = _fused(schedule(outputs), outputs, {}, options)
    return replace(graph, outputs=dict(zip(graph.outputs, outputs, strict=True)), tensors={})


def _fused(
    nodes: Sequence[Node],
    outputs: Sequence[Tensor],
    outer: Mapping[Tensor, Tensor],
    options: CompileOptions,
) -> list[Tensor]:
    """`outputs`, made again. `outer` is what has become of the tensors around a subgraph."""
    made = dict(outer)
    for step in plan(nodes, outputs, options.target):
        if isinstance(step, Node):
            made.update(zip(step.outputs, _copied(step, made, options), strict=True))
        else:
            made.update(zip(step.outputs, _launched(step, made, options), strict=True))
    return [made.get(y, y) for y in outputs]


def _launched(
    group: Group, made: Mapping[Tensor, Tensor], options: CompileOptions
) -> Sequence[Tensor]:
    nest = Nest.of(group)
    if options.gpu:
        kernel = kernels.cuda_kernel("loops.c", "loops", render(nest, CUDA), options.gpu)
    else:
        row = kernels.CFunction(render(nest, CPU), "helper")
        kernel = kernels.Kernel(kernels.source("loops.c"), "loops", row)
    inputs = [made.get(view.base, view.base) for view in nest.inputs.values()]
    with emitting(name=group.nodes[-1].name, internal=True):
        return kernels.launch(kernel, inputs, [y.spec for y in group.outputs], nest.arguments())


def _copied(node: Node, made: Mapping[Tensor, Tensor], options: CompileOptions) -> Sequence[Tensor]:
    def fused_body(body: Body) -> Body:
        return Body.trace(lambda *_: _fused(body.nodes, body.outputs, made, options), body.inputs)

    bodies = {name: fused_body(a) for name, a in node.attrs.items() if isinstance(a, Body)}
    copy = emit_like(node, [None if x is None else made.get(x, x) for x in node.inputs], **bodies)
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        new.name = old.name
    return copy.outputs
