"""Recognising a BatchNorm of which an export has left no node."""

import re

import onnx_ir as ir

from ortgrad.graph.traversal import is_standard
from ortgrad.model.provenance import aten_call
from ortgrad.model.surgery import behind_identity, producer, stored

_RULE_KEY = "pkg.onnxscript.rewriter.rule_name"
_FOLDED = re.compile(r"(?:onnx::\w+_)?([0-9]{1,9})")  # a constant of the TorchScript exporter


def folded_batch_norms(model: ir.Model) -> list[ir.Node]:
    """The layers of whose weights the BatchNorm after them has become a part."""
    layers = (node for node in model.graph if is_standard(node, "Conv", "ConvTranspose", "Gemm"))
    return list(filter(_holds_batch_norm, layers))


def _holds_batch_norm(layer: ir.Node) -> bool:
    bias = (len(layer.inputs) > 2 and layer.inputs[2] and layer.inputs[2].name) or ""
    return (
        "batch_norm" in aten_call(layer).name
        or "FuseBatchNorm" in str(layer.metadata_props.get(_RULE_KEY))
        or bias.startswith("onnx::Conv_")
        or bias.endswith("weight_bias")
    )


def frozen_batch_norm_constants(model: ir.Model) -> set[ir.Value]:
    """The scales and shifts of layers like DETR's FrozenBatchNorm2d, which holds them in buffers.

    The TorchScript exporter stores buffers as it does parameters.
    """
    graph = model.graph
    in_arithmetic = {
        x.name
        for node in graph
        if is_standard(node, "Reshape", "Unsqueeze", "Add")
        for x in node.inputs
        if x is not None
    }
    found = {x for node in graph for x in _folded_scale_and_shift(node)}
    for name, x in graph.initializers.items():
        layer, _, kind = name.rpartition(".")
        if kind in ("weight", "bias") and f"{layer}.running_var" in in_arithmetic:
            found.add(x)
    return found


def _folded_scale_and_shift(add: ir.Node) -> list[ir.Value]:
    """The constants in `Conv(x) * scale + shift`, if the exporter folded statistics into them."""
    mul = producer(add.inputs[0], "Mul") if is_standard(add, "Add") else None
    if mul is None or producer(mul.inputs[0], "Conv") is None:
        return []
    pair = [x for x in (mul.inputs[1], add.inputs[1]) if x is not None]
    serials = [int(found[1]) for x in pair if (found := _FOLDED.fullmatch(x.name or ""))]
    # Two parameters that were only reshaped are numbered in a row. `mean * scale` lay between.
    if len(serials) < 2 or serials[1] - serials[0] == 1:
        return []
    pair = [behind_identity(x) for x in pair]
    shapes = [data.shape.numpy() for x in pair if (data := stored(x)) is not None]
    is_per_channel = len(shapes) == 2 and all(len(s) == 4 and s == (1, s[1], 1, 1) for s in shapes)
    return pair if is_per_channel else []
