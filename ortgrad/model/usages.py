"""What the nodes that read a stored tensor use it for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from gradient_builders import traits
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.core.spec import FLOATS
from ortgrad.graph.traversal import is_standard, reachable
from ortgrad.model.surgery import stored

Kind = Literal[
    "layer",  # the weight or bias of a layer
    "norm",  # the scale or shift of a normalisation, for which exporters make up ones and zeros
    "table",  # rows that are looked up
    "state",  # where a recurrence starts
    "operand",  # of any other arithmetic
    "setting",  # never learned
]


@dataclass(frozen=True)
class Usage:
    kind: Kind
    text: str


STATISTIC = Usage("setting", "a running statistic")
QUANTIZATION = Usage("setting", "a quantization scale")
ROTARY = Usage("setting", "a rotary table")
INPUT_SCALING = Usage("operand", "normalises the model's input")
FREQUENCY = Usage("operand", "leads into a sine or cosine")
OUTPUT = Usage("operand", "an output")

_MOVES = traits.MOVEMENT - traits.GATHER | {"Cast", "CastLike", "Concat"}
_MATMULS = traits.MATMUL | {"Einsum", "FusedMatMul", "FusedGemm"}
_MAKES_TABLES = _MOVES | traits.GATHER | traits.ARITHMETIC | {"Where", "Cos", "Sin"}
_NEARBY = 8  # how many nodes a search passes


def _slots(usage: Usage, **positions: tuple[int, ...]) -> dict[tuple[str, int], Usage]:
    return {(op_type, i): usage for op_type, listed in positions.items() for i in listed}


_SLOTS = {
    **_slots(
        Usage("layer", "a layer's weight"),
        **dict.fromkeys(["MatMul", "FusedMatMul", "Einsum"], (0, 1)),
        **dict.fromkeys(["Gemm", "FusedGemm"], (0, 1, 2)),
        **dict.fromkeys(["Conv", "ConvTranspose", "FusedConv", "CausalConvWithState"], (1, 2)),
        LinearAttentionGate=(1,),
        GatedDeltaNet=(7, 8),
        **dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3, 7)),
        **dict.fromkeys(["PRelu", "BiasGelu", "FastGelu"], (1,)),
        DeformConv=(1, 3),
        MatMulNBits=(5,),
        MoE=(2, 3, 4, 5, 6, 7),
        QMoE=(4, 7, 10),
        MultiHeadAttention=(3,),
    ),
    **_slots(
        Usage("norm", "a normalisation's scale or shift"),
        **{f"{kind}Normalization": (1, 2) for kind in ("Batch", "Instance", "Group", "Layer")},
        **dict.fromkeys(["RMSNormalization", "SimplifiedLayerNormalization", "GatedRMSNorm"], (1,)),
        SkipLayerNormalization=(2, 3, 4),
        SkipSimplifiedLayerNormalization=(2, 3),
        EmbedLayerNormalization=(5, 6),
    ),
    **_slots(
        Usage("table", "an embedding"),
        **dict.fromkeys(traits.GATHER, (0,)),
        EmbedLayerNormalization=(2, 3, 4),
    ),
    **_slots(Usage("state", "an initial state"), RNN=(5,), GRU=(5,), LSTM=(5, 6)),
    **_slots(STATISTIC, BatchNormalization=(3, 4)),
    **_slots(
        QUANTIZATION,
        **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], (1,)),
        **dict.fromkeys(["QLinearMatMul", "QLinearConv", "QLinearAdd", "QLinearMul"], (1, 4, 6)),
        **dict.fromkeys(["MatMulNBits", "MatMulIntegerToFloat", "GatherBlockQuantized"], (2, 3)),
        **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulBnb4"], (2,)),
        QAttention=(3, 4),
        QGemm=(1, 4, 7),
        QMoE=(3, 6, 9, 15, 16, 17, 18),
    ),
    **_slots(Usage("setting", "the scales or region of a resize"), Resize=(1, 2), Upsample=(1,)),
    **_slots(Usage("setting", "a bound"), Clip=(1, 2), Range=(0, 1, 2)),
    **_slots(Usage("setting", "a decay rate, which must stay negative"), LinearAttentionGate=(2,)),
    **_slots(Usage("setting", "a dropout ratio"), Dropout=(1,)),
    **_slots(Usage("setting", "a fill value"), Pad=(2,), OneHot=(1, 2)),
    **_slots(Usage("setting", "the window of a transform"), STFT=(2,)),
    **_slots(Usage("setting", "regions"), RoiAlign=(1,), NonMaxSuppression=(0, 1, 3, 4)),
    **_slots(
        Usage("setting", "a loss's class weights"),
        SoftmaxCrossEntropyLoss=(2,),
        NegativeLogLikelihoodLoss=(2,),
    ),
    **_slots(ROTARY, RotaryEmbedding=(1, 2, 3), GroupQueryAttention=(7, 8)),
    **_slots(ROTARY, MRotaryEmbedding=(2, 3)),
    **_slots(
        Usage("setting", "only compared or measured"),
        **dict.fromkeys(traits.COMPARISON, (0, 1)),
        **dict.fromkeys(traits.SHAPE_ONLY, (0,)),
        CastLike=(1,),
    ),
}


def usages(value: ir.Value, model: ir.Model) -> set[Usage]:
    """What `value` is used for, behind nodes that only move elements and inside functions."""
    if _only_rotates(value, model):
        return {ROTARY}
    values = reachable([value], lambda x: (y for use in x.uses() for y in _passed_on(*use, model)))
    found = set()
    for x in values:
        found |= {_usage(*use) for use in x.uses() if not _passed_on(*use, model)}
        if x.is_graph_output():
            found.add(OUTPUT)
    return found


def _only_rotates(value: ir.Value, model: ir.Model) -> bool:
    """Whether `value` only feeds the cosine and sine inputs of rotary embeddings."""
    pending, seen, rotates = [value], {value}, False
    while pending:
        current = pending.pop()
        onward = _as_results(current, model) if current.is_graph_output() else []
        if current.is_graph_output() and not onward:
            return False
        for node, position in current.uses():
            if passed := _passed_on(node, position, model):
                onward += passed
            elif _SLOTS.get((node.op_type, position)) == ROTARY:
                rotates = True
            elif node.op_type in _MAKES_TABLES:
                onward += node.outputs
            elif node.op_type not in traits.SHAPE_ONLY:
                return False
        pending += [y for y in onward if y not in seen]
        seen.update(onward)
    return rotates


def _as_results(output: ir.Value, model: ir.Model) -> list[ir.Value]:
    """What the output of a branch is outside of its If."""
    if output.graph is model.graph:
        return []
    return [
        result
        for node in model.graph.all_nodes()
        if is_standard(node, "If")
        for branch in node.attributes.values()
        for y, result in zip(branch.as_graph().outputs, node.outputs, strict=False)
        if y is output
    ]


def _passed_on(node: ir.Node, position: int, model: ir.Model) -> list[ir.Value]:
    if function := model.functions.get(node.op_identifier()):
        return list(function.inputs)[position : position + 1]
    moves = node.op_type in _MOVES and (position == 0 or node.op_type == "Concat")
    return list(node.outputs) if moves and not _casts_to_integers(node) else []


def _casts_to_integers(node: ir.Node) -> bool:
    return is_standard(node, "Cast") and node.attributes["to"].value not in (None, *FLOATS)


def _usage(node: ir.Node, position: int) -> Usage:
    op_type = node.op_type
    if is_standard(node, "Cast"):
        return Usage("setting", "only read as integers or a mask")
    if op_type in ("Mul", "MatMul") and _leads_to_sine(node):
        return FREQUENCY
    if usage := _SLOTS.get((op_type, position)):
        return usage
    if op_type in ("Loop", "Scan"):
        return Usage("state", "an initial state")
    if op_type == "Attention":
        is_projection = node.domain == MICROSOFT and position in (1, 2)
        return _SLOTS["MatMul", 1] if is_projection else Usage("operand", "an attention bias")
    if op_type in traits.ARITHMETIC and len(node.inputs) == 2:
        other = node.inputs[1 - position]
        sources = list(_upstream(other, ("Cast", "Reshape", "Identity", "Mul")))
        if op_type == "Mul" and _is_quantized(sources):
            return QUANTIZATION
        if op_type == "Add" and sources and _has_weights(sources[0]):
            return Usage("layer", "a layer's bias")
        is_group_norm = any(is_standard(n, "InstanceNormalization") for n in sources)
        if op_type in ("Add", "Mul") and is_group_norm:
            return Usage("layer", "a normalisation's scale or shift")
        if _scales_input(node, position):
            return INPUT_SCALING
    return Usage("operand", f"an operand of {op_type}")


def _upstream(value: ir.Value | None, through: tuple[str, ...]) -> Iterator[ir.Node]:
    """The producer of `value` and, while it is one of `through`, that of its computed input."""
    for _ in range(_NEARBY):
        if value is None or (node := value.producer()) is None:
            return
        yield node
        if node.op_type not in through:
            return
        value = next((x for x in node.inputs if x is not None and stored(x) is None), None)


def _is_quantized(sources: list[ir.Node]) -> bool:
    integer = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")
    return any(node.op_type in integer for node in sources[:2])


def _has_weights(node: ir.Node) -> bool:
    return node.op_type in _MATMULS and any(stored(x) is not None for x in node.inputs)


def _leads_to_sine(node: ir.Node) -> bool:
    level = [node]
    for _ in range(_NEARBY):
        level = [reader for n in level for y in n.outputs for reader in y.consumers()][:_NEARBY]
        if any(n.op_type in ("Sin", "Cos") for n in level):
            return True
        level = [n for n in level if n.op_type in _MOVES or n.op_type in ("Mul", "MatMul")]
    return False


def _scales_input(node: ir.Node, position: int) -> bool:
    """`x - mean`, `x / deviation`, or a product of one of these, where `x` is the data itself."""
    other = node.inputs[1 - position]
    chain = [node, *_upstream(other, (*_MOVES, *traits.ARITHMETIC))]
    if any(n.op_type not in (*_MOVES, *traits.ARITHMETIC) for n in chain):
        return False
    if any(sum(stored(x) is None for x in n.inputs) > 1 for n in chain):
        return False
    reads_input = any(x and x.is_graph_input() and stored(x) is None for x in chain[-1].inputs)
    is_shift = node.op_type in ("Sub", "Div") and position == 1
    is_scale = node.op_type == "Mul" and any(n.op_type == "Sub" for n in chain)
    return reads_input and (is_shift or is_scale)
