"""Putting BatchNormalization and Dropout in training or inference mode."""

from functools import partial

from gradient_builders import traits
from gradient_builders.core import Node, Rewriter, Tensor, constant, nested, op, topological
from gradient_builders.core.node import site
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.dialect import Outputs, stand_in
from ortgrad.graph.graph import Graph
from ortgrad.model.batch_norms import folded_batch_norms
from ortgrad.model.dropout import is_dropout, with_masks
from ortgrad.model.provenance import is_training_batch_norm
from ortgrad.model.repairs import BatchNormMode


def training_mode(
    graph: Graph,
    *,
    batch_norm: BatchNormMode = "auto",
    dropout: bool | None = None,
    seed: Tensor,
    step: Tensor,
) -> tuple[Graph, dict[str, Tensor]]:
    """The graph to train, and the next value of each running statistic by its weight's name.

    Args:
        batch_norm: As in `Repairs`.
        dropout: Whether every Dropout node drops, or none. By default, as each was exported.
        seed: An integer scalar. With `step`, another, it decides every mask.
    """
    if not isinstance(dropout, bool | None):
        raise OrtgradError(f"dropout is True or False, not {dropout!r}. The model holds the rates.")
    if dropout and not any(map(is_dropout, nested(graph.nodes))):
        raise OrtgradError(
            "dropout is on, but the model has no Dropout node. Exporters remove them in inference "
            "mode: export the model in training mode, or leave out dropout (--dropout)."
        )
    if dropout is False:
        graph = graph.rewritten(Rewriter(visit=_without_dropout, exact=True))
    else:
        graph = graph.rewritten(with_masks(seed, step, everywhere=bool(dropout)))
    norms = _BatchNorms(graph, batch_norm)
    return graph.rewritten(Rewriter(visit=norms.visit, exact=True)), norms.updates


def with_batch_norms(graph: Graph, mode: BatchNormMode) -> Graph:
    """Each BatchNorm normalises as in `training_mode`, but no running statistic is updated."""
    norms = _BatchNorms(graph, mode, tracks=False)
    if mode == "as_written" or (mode == "auto" and not norms.recorded):
        return graph
    return graph.rewritten(Rewriter(visit=norms.visit, exact=True))


def recorded_in_training(graph: Graph) -> set[str]:
    """The BatchNormalization nodes that are in training mode by the exporter's record alone."""
    return {
        name
        for name, node in graph.node_origins.items()
        if node.op_type == "BatchNormalization" and is_training_batch_norm(node)
        if not node.attributes.get_int("training_mode")
    }


def folding_objection(graph: Graph, mode: BatchNormMode) -> str | None:
    """Why the graph cannot train in the mode that is recorded for it."""
    layers = folded_batch_norms(graph.source_model) if mode == "auto" else []
    for layer in filter(is_training_batch_norm, layers):
        return (
            "BatchNorm was in training mode, but the exporter folded it into "
            f"{quoted(layer.name)}, which cannot normalise by the batch. Export with "
            'optimize=False, or pass batch_norm="frozen" (--batch-norm frozen) to train without it.'
        )
    return None


def inference_mode(graph: Graph) -> Graph:
    norms = _BatchNorms(graph, "frozen")

    def visit(node: Node, original: Node) -> Outputs | None:
        return _without_dropout(node, original) or norms.visit(node, original)

    return graph.rewritten(Rewriter(visit=visit, exact=True))


def _without_dropout(node: Node, _original: Node) -> Outputs | None:
    if not is_dropout(node):
        return None
    x = node.inputs[0]
    return stand_in(node, lambda: [x, op.Expand(constant(True), op.Shape(x))])


class _BatchNorms:
    def __init__(self, graph: Graph, mode: BatchNormMode, *, tracks: bool = True) -> None:
        if mode == "update" and all(n.op_type != "BatchNormalization" for n in nested(graph.nodes)):
            raise OrtgradError(
                'batch_norm is "update", but the model has no BatchNormalization node. If the '
                "exporter folded them into other layers, export with optimize=False (with "
                "dynamo=False, do_constant_folding=False). Otherwise leave out batch_norm."
            )
        self.mode, self.tracks = mode, tracks
        self.recorded = recorded_in_training(graph) if mode == "auto" else set()
        self.updates: dict[str, Tensor] = {}

    def visit(self, node: Node, _original: Node) -> Outputs | None:
        if node.operator != "BatchNormalization" or _tracks_nothing(node):
            return None
        is_training = bool(node.attr("training_mode")) or node.name in self.recorded
        if self.mode == "update" or (self.mode != "frozen" and is_training):
            return stand_in(node, partial(self._updating if self.tracks else _by_batch, node))
        frozen = partial(by_running_statistics, node, node.input())
        return stand_in(node, frozen) if is_training else None

    def _updating(self, node: Node) -> tuple[Tensor, ...]:
        running = [(_stored_name(x, node), x) for x in node.inputs[3:] if x is not None]
        before = [self.updates.get(name, x) for name, x in running]  # a layer may be called twice
        outputs = _by_batch(node, *before)
        self.updates |= {name: y for (name, _), y in zip(running, outputs[1:], strict=True)}
        return outputs


def _tracks_nothing(node: Node) -> bool:
    """Exporters give a layer without running statistics those of its own input, in every mode."""
    x = node.input()
    makers = topological(node.inputs[3:], since=x.node.serial if x.node else -1)
    return any(x in n.operands and n.operator not in traits.SHAPE_ONLY for n in makers)


def _by_batch(node: Node, *statistics: Tensor) -> tuple[Tensor, ...]:
    inputs = (*node.inputs[:3], *(statistics or node.inputs[3:]))
    return tuple(op.BatchNormalization(*inputs, outputs=3, **{**node.attrs, "training_mode": 1}))


def by_running_statistics(node: Node, x: Tensor) -> list[Tensor]:
    """The results of a BatchNorm in inference mode on `x`, with its statistics unchanged."""
    y = op.BatchNormalization(x, *node.inputs[1:], epsilon=node.attr("epsilon"))
    return [y, node.input(3), node.input(4)]


def _stored_name(statistic: Tensor, node: Node) -> str:
    x: Tensor | None = statistic
    while x is not None and x.node and x.node.op_type in ("Identity", "Cast"):
        x = x.node.inputs[0]
    if site().body is not None:
        problem = "lies in a subgraph"
    elif x is None or x.node or not x.name or x.dtype != statistic.dtype:
        problem = f"computes {quoted(statistic.name)} rather than storing it"
    else:
        return x.name
    raise OrtgradError(
        f'{node} {problem}, so its running statistics cannot be updated. Use batch_norm="frozen".'
    )
