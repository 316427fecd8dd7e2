"""A new last layer, written in the model's own opset."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import onnx_ir as ir

from gradient_builders import traits
from gradient_builders.core import Node, Tensor
from gradient_builders.core.node import producer
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import require, require_choice
from ortgrad.graph.axes import computed_inputs, layer_axis
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import attention_masks, listing, select
from ortgrad.graph.probabilities import bounds, last_layers
from ortgrad.graph.traversal import all_values
from ortgrad.model.edits.pruning import with_all_logits
from ortgrad.model.surgery import Surgeon, remove_if_unused

Pooling = Literal["mean", "first", "last", "max", "none"]

OUTPUT = "logits"
_AFTER_LAST_LAYER = traits.COPY | traits.VIEW | {"Add"}
_SOFT_CAP = {"Mul", "Div", "Tanh"}  # or the factor of a language model's logits
_AXES_BECOME_INPUT = {"ReduceSum": 13, "Unsqueeze": 13, "ReduceMean": 18, "ReduceMax": 18}


@dataclass(frozen=True)
class Head:
    """A new linear layer, whose `logits` take the place of the model's outputs.

    Attributes:
        classes: The number of results.
        on: The tensor that it reads. By default the input of the model's own last linear layer or,
            if it does not end in one, its first float output. Never probabilities.
        pooling: How tokens or pixels become one vector. "last" is the last real token, under
            either padding. "none" gives a result for each.
        axis: The axis of the features. By default that of the layer that makes or reads them.
        mask: The input that marks real tokens. By default the one named like `attention_mask`.
        features: The size of `axis`, for a model that does not tell it.
    """

    classes: int
    on: str | None = None
    pooling: Pooling | Literal["auto"] = "auto"
    axis: int | None = None
    mask: str | None = None
    features: int | None = None

    def __post_init__(self) -> None:
        is_count = isinstance(self.classes, int | np.integer) and self.classes > 0
        require(is_count, "classes", self.classes, "a positive whole number")
        require_choice("pooling", self.pooling, ("auto", *get_args(Pooling)))


def resolved(head: Head, graph: Graph) -> Head:
    """`head` with every choice made."""
    inner = [name for name, x in graph.tensors.items() if x.is_float and x.data is None]
    on, read_axis = (head.on, None) if head.on else _default_tensor(with_all_logits(graph))
    names = select(on, inner, "float tensor of the model")
    if len(names) > 1:
        raise OrtgradError(f"{quoted(head.on)} matches {listing(names)}. Name one of them.")
    x = graph.tensors[names[0]]
    if x.rank < 2:
        raise OrtgradError(f"{x.label} is {x.spec}. A head needs a batch axis and features.")
    declared = next(v.shape for v in all_values(graph.source_model) if v.name == names[0])
    sizes: list[Any] = list(x.shape)
    if declared is not None and len(declared) == x.rank:  # a layer's width is never a traced size
        sizes = [n if isinstance(n, int) else m for n, m in zip(sizes, declared, strict=True)]

    axis = (read_axis or _feature_axis(x, sizes)) if head.axis is None else head.axis
    require(0 < abs(axis) < x.rank, "axis", axis, f"an axis of {x.spec} other than the batch")
    axis %= x.rank
    if not isinstance(features := head.features or sizes[axis], int):
        raise OrtgradError(
            f"The size of axis {axis} of {x.label}, {x.spec}, is not known. "
            "Give it with features, or name another axis."
        )
    pooling = "none" if x.rank == 2 else "mean" if head.pooling == "auto" else head.pooling
    has_tokens = (x.rank, axis) == (3, 2)
    require(has_tokens or pooling != "last", "pooling", pooling, f"another one for {x.spec}")
    mask = _mask(head, graph) if has_tokens and pooling in ("mean", "max", "last") else None
    return replace(head, on=names[0], pooling=pooling, axis=axis, mask=mask, features=features)


def _default_tensor(graph: Graph) -> tuple[str, int | None]:
    """The tensor that a head reads by default, and the axis that the old last layer reads."""
    floats = {name: y for name, y in graph.outputs.items() if y.is_float}
    if not floats:
        raise OrtgradError("The model has no float output. Name a tensor for the head with on.")
    name, y = next(iter(floats.items()))
    found = bounds(y)
    is_classifier = found.of_probabilities or found.are_logarithms
    is_vocabulary = name == OUTPUT and len(y.spec.shape or ()) == 3
    layer = _classifier(y) if is_classifier else _last_linear_layer(y, is_vocabulary)
    if layer and len(read := computed_inputs(layer)) == 1 and read[0].name in graph.tensors:
        return read[0].name or name, 1 if layer.op_type.startswith("Conv") else None
    if is_classifier:
        raise OrtgradError(
            f"{y.label} is made of the old classes' probabilities, and no one layer outside a "
            "subgraph makes their logits. Name the features for the new head with on (--head-on)."
        )
    return name, None


def _classifier(y: Tensor) -> Node | None:
    """The one layer that makes the logits of `y`."""
    layers = last_layers(y)
    while len(layers) == 1 and layers[0].op_type.endswith("Normalization"):
        layers = last_layers(layers[0].input())
    return layers[0] if len(layers) == 1 and layers[0].operator in traits.MATMUL else None


def _last_linear_layer(y: Tensor, is_vocabulary: bool) -> Node | None:
    """A language model's may have a soft cap after it, and an adapter beside it."""
    after = _AFTER_LAST_LAYER | (_SOFT_CAP if is_vocabulary else set())
    while y.node and y.node.op_type in after and (read := computed_inputs(y.node)):
        if len(read) > 1 and not (is_vocabulary and y.node.op_type == "Add"):
            return None
        y = read[0]
    return producer(y, "Gemm", "MatMul", f"{MICROSOFT}::MatMulNBits")


def _feature_axis(x: Tensor, sizes: list[Any]) -> int:
    first, last = isinstance(sizes[1], int), isinstance(sizes[-1], int)
    if first != last:
        return 1 if first else -1
    return layer_axis(x) or (-1 if len(sizes) < 4 or sizes[1] == sizes[2] != sizes[-1] else 1)


def _mask(head: Head, graph: Graph) -> str | None:
    masks = [name for name, x in graph.inputs.items() if len(x.spec.shape or (0, 0)) == 2]
    if head.mask is not None:
        return select(head.mask, masks, "input of the shape [batch, tokens]", globs_over=())[0]
    masks = attention_masks(masks)
    if len(masks) > 1:
        raise OrtgradError(f"The model has the masks {listing(masks)}. Choose one with mask.")
    return masks[0] if masks else None


def add_head(model: ir.Model, head: Head, like: Tensor, rng: np.random.Generator) -> list[str]:
    """Put a resolved `head` on the tensor that `like` describes, and name its weights."""
    assert head.axis is not None and head.features is not None
    graph, dtype = model.graph, like.dtype.numpy()
    values = {
        value.name: value for value in (*graph.inputs, *(y for n in graph for y in n.outputs))
    }
    old_outputs, were_read = list(graph.outputs), [x for x in graph.inputs if x.uses()]
    surgeon = Surgeon(model)
    node = partial(_node, surgeon)

    x = values[head.on]
    others = [axis for axis in range(1, like.rank) if axis != head.axis]
    if head.pooling != "none":
        x = _pooled(surgeon, x, values[head.mask] if head.mask else None, head, others, like)
    order = [0, *others, head.axis] if head.pooling == "none" else []
    is_moved = order != sorted(order)
    bound = head.features**-0.5  # as PyTorch starts a linear layer
    weight, bias = (
        surgeon.weight(f"head.{name}", rng.uniform(-bound, bound, shape).astype(dtype))
        for name, shape in (("weight", (head.features, head.classes)), ("bias", head.classes))
    )
    y = node("MatMul", node("Transpose", x, perm=order) if is_moved else x, weight)
    y = node("Add", y, bias)
    y = node("Transpose", y, perm=np.argsort(order).tolist()) if is_moved else y

    sizes = [n if isinstance(n, int) else None for n in like.shape]
    sizes[head.axis] = head.classes
    shape: list[Any] = sizes if head.pooling == "none" else [sizes[0], head.classes]
    batch = next((x.shape[0] for x in were_read if x.shape and not x.is_initializer()), None)
    y.type, y.shape = ir.TensorType(like.dtype), ir.Shape([shape[0] or batch, *shape[1:]])
    graph.outputs[:] = [y]
    remove_if_unused(old_outputs)
    graph.inputs[:] = [x for x in graph.inputs if x.uses() or x not in were_read]
    for value in all_values(model):
        if value.name == OUTPUT:
            value.name = surgeon.name(f"{OUTPUT}_before_head")
    y.name = OUTPUT
    logging.getLogger("ortgrad").info(
        "The new head reads %s, with the pooling %s.", quoted(head.on), quoted(head.pooling)
    )
    return [weight.name or "", bias.name or ""]


def _pooled(
    surgeon: Surgeon, x: ir.Value, mask: ir.Value | None, head: Head, axes: list[int], like: Tensor
) -> ir.Value:
    node = partial(_node, surgeon)
    if head.pooling == "first":
        zero = surgeon.weight("head.first", np.array(0, np.int64))
        for axis in reversed(axes):
            x = node("Gather", x, zero, axis=axis)
        return x
    if head.pooling == "last":
        return _last_token(surgeon, x, mask)
    if mask is None:
        return node(
            "ReduceMean" if head.pooling == "mean" else "ReduceMax", x, axes=axes, keepdims=0
        )

    def number(value: float) -> ir.Value:
        return node("Constant", value=ir.Tensor(np.array(value, like.dtype.numpy())))

    mask = node("Unsqueeze", mask, axes=[2])
    if head.pooling == "max":
        hidden = node("Where", node("Cast", mask, to=int(ir.DataType.BOOL)), x, number(-6e4))
        return node("ReduceMax", hidden, axes=axes, keepdims=0)
    mask = node("Cast", mask, to=int(like.dtype))
    tokens = node("Max", node("ReduceSum", mask, axes=axes, keepdims=1), number(1))
    return node("ReduceSum", node("Mul", x, node("Div", mask, tokens)), axes=axes, keepdims=0)


def _last_token(surgeon: Surgeon, x: ir.Value, mask: ir.Value | None) -> ir.Value:
    node = partial(_node, surgeon)
    if mask is None:
        return node("Gather", x, surgeon.weight("head.last", np.array(-1, np.int64)), axis=1)
    if surgeon.opset < 12:
        raise OrtgradError('The pooling "last" needs opset 12. Export the model with a newer one.')
    # The count of real tokens first peaks at the last one. CUDA lacks ArgMax's select_last_index.
    axis = surgeon.weight("head.axis", np.array(1, np.int64))
    count = node("CumSum", node("Cast", mask, to=int(ir.DataType.FLOAT)), axis)
    return node("GatherND", x, node("ArgMax", count, axis=1), batch_dims=1)


def _node(surgeon: Surgeon, op_type: str, *inputs: ir.Value, **attrs: Any) -> ir.Value:
    if surgeon.opset >= _AXES_BECOME_INPUT.get(op_type, np.inf):
        inputs += (surgeon.weight("head.axes", np.array(attrs.pop("axes"), np.int64)),)
    return surgeon.node(surgeon.model.graph, f"head/{op_type}", op_type, *inputs, **attrs)
