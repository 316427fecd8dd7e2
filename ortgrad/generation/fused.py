"""The model with the runtime's own fused operators, which reading has lowered for differentiation.

A step of decoding is thousands of small nodes without them, and copies the whole KV cache.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gradient_builders.core import (
    DataType,
    DeviceTarget,
    Node,
    Spec,
    Tensor,
    emitting,
    op,
)
from gradient_builders.core.ops import emit
from gradient_builders.core.schemas import MICROSOFT
from ortgrad.autodiff.options import GradientOptions
from ortgrad.graph.dialect import Outputs
from ortgrad.graph.graph import Graph
from ortgrad.graph.normalize import normalize
from ortgrad.model.edits import EditedModel

GQA = f"{MICROSOFT}::GroupQueryAttention"

_RMS_NORM = "SimplifiedLayerNormalization"
_FUSED = {_RMS_NORM, GQA} | {
    f"{MICROSOFT}::{name}"
    for name in (
        *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "GatedRMSNorm"),
        *("RotaryEmbedding", "MRotaryEmbedding", "Gelu", "FastGelu", "BiasGelu", "QuickGelu"),
        *("CausalConvWithState", "LinearAttention", "LinearAttentionGate", "GatedDeltaNet"),
    )
}
_HALF = DataType.FLOAT16, DataType.BFLOAT16
_COS, _Q_NORM, _K_NORM = 7, 14, 15  # among GroupQueryAttention's inputs


def cached_view(model: EditedModel, how: GradientOptions, *, fused: bool) -> Graph:
    """`model.inference(cache=True)`, with no windowed cache, and perhaps with fused operators."""
    source = model.with_cache.source_model
    if model.quantization or all(node.domain != MICROSOFT for node in source.graph.all_nodes()):
        return model.inference(cache=True)
    reader = partial(_read, how.book.target if fused else None)
    graph = normalize(source, how.book, how.input_shapes, read_node=reader)
    if model.folder:
        graph = model.folder.trained_part(graph)
    return replace(model, with_cache=graph).inference(cache=True)


def _read(
    target: DeviceTarget | None, node: Node, lower: Callable[[Node], Outputs | None]
) -> Outputs | None:
    if node.operator == GQA:  # with every key kept, all layers' caches have one length
        node.attrs = {k: x for k, x in node.attrs.items() if k != "sliding_window_cache"}
    lowered = lower(node)
    if not (target and lowered and node.operator in _FUSED):
        return lowered
    # Only its lowering knows the shapes of a fused operator's results.
    specs = [(old if new is None else new).spec for old, new in zip(node.outputs, lowered)]  # noqa: B905
    inputs, attrs = list(node.inputs), dict(node.attrs)
    if node.operator == GQA:
        if not _has_attention_kernel(node, specs, target):
            return lowered
        if node.optional(_Q_NORM) is not None and target.kind == "cpu":
            inputs = _with_norms_outside(node, specs[1])
            attrs = {name: x for name, x in attrs.items() if not name.endswith("_norm_epsilon")}
    identity = {"domain": node.domain, "version": node.version, "name": node.name}
    return emit(node.op_type, inputs, attrs, specs, **identity).outputs  # type: ignore[arg-type]


def _has_attention_kernel(node: Node, specs: list[Spec], target: DeviceTarget) -> bool:
    """CUDA's takes only half precision, and all want sizes in whole vectors."""
    if len(specs) < 3 or (target.kind == "cuda" and node.input().dtype not in _HALF):
        return False
    sizes = [(specs[1].shape or [None])[-1]]
    if (cos := node.optional(_COS)) is not None:
        sizes.append((cos.spec.shape or [None])[-1])
    return all(isinstance(size, int) and size % 8 == 0 for size in sizes)


def _with_norms_outside(node: Node, cache: Spec) -> list[Tensor | None]:
    """The inputs for the CPU's kernel, which does not normalise queries and keys itself."""
    assert cache.shape
    q, k, v, size = node.input(), node.optional(1), node.optional(2), cache.shape[-1]

    def normalized(x: Tensor, weight: Tensor, option: str) -> Tensor:
        epsilon = node.attrs.get(option) or node.attrs.get("qk_norm_epsilon", 1e-6)
        heads = op.Reshape(x, [0, -1, size])
        y = emit(_RMS_NORM, [heads, weight], {"axis": -1, "epsilon": epsilon}, [heads.spec])
        return y.outputs[0].reshape_like(x)

    with emitting(name=node.name, internal=True):
        if k is None:
            heads = [node.attr("num_heads"), *[node.attr("kv_num_heads")] * 2]
            q, k, v = op.Split(q, [count * size for count in heads], axis=2, outputs=3)
        q = normalized(q, node.input(_Q_NORM), "q_norm_epsilon")
        k = normalized(k, node.input(_K_NORM), "k_norm_epsilon")
    return [q, k, v, *node.inputs[3:_Q_NORM]]
