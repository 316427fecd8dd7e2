"""Convolutional networks with the channels last, where native kernels run them fastest.

Each convolution and pool becomes a kernel between two transposes. The operators in between are
then made again on the transposed tensors, so nearly all transposes end up unread.
"""

from gradient_builders.core import Node, Rewriter, Tensor, emitting, nested
from ortgrad.compiler.channels_last import layers, others
from ortgrad.compiler.channels_last.layout import NhwcCopies
from ortgrad.compiler.options import CompileOptions
from ortgrad.graph.graph import Graph


def with_channels_last(graph: Graph, options: CompileOptions) -> Graph:
    target, device = options.target, layers.kernels_of(options.target)
    if not any(layers.window_of(node, device) for node in nested(graph.nodes)):
        return graph
    layout = NhwcCopies(graph, device)

    def visit(node: Node, original: Node) -> list[Tensor] | None:
        with emitting(name=node.name, internal=True):
            return layers.launched(node, original, layout) or others.moved(node, layout, target)

    return graph.rewritten(Rewriter(visit=visit, exact=True))
