"""What ONNX Runtime's optimizers fuse, decomposed again. Attention is in `fused_attention`.

These operators have no schema in ONNX, so the defaults of their attributes are given here.
"""

from typing import Literal

from gradient_builders.core import (
    DataType,
    NodeContext,
    Tensor,
    arange,
    full,
    lowering,
    op,
    schemas,
    upgrade,
)
from gradient_builders.core.options import UnknownOption, setting
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.formulas import biased
from gradient_builders.lowerings.new_opsets import rms_normalization


@lowering("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(ctx: NodeContext, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return op.Gelu(biased(x, bias))


@lowering("FastGelu", domain=MICROSOFT)
def fast_gelu(ctx: NodeContext, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return op.Gelu(biased(x, bias), approximate="tanh")


@lowering("QuickGelu", domain=MICROSOFT)
def quick_gelu(ctx: NodeContext, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * op.Sigmoid(x if alpha == 1 else x * alpha)


@upgrade("LayerNormalization", before=17)
def early_layer_normalization(ctx: NodeContext, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The runtime had it, in the default domain, before ONNX did."""
    return op.LayerNormalization(*inputs, **ctx.node.attrs, outputs=len(ctx.outputs))


@lowering("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    ctx: NodeContext,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = biased(x, bias) + skip
    return op.LayerNormalization(total, scale, shift, epsilon=epsilon), None, None, total


@lowering("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    ctx: NodeContext,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = biased(x, bias) + skip
    return rms_normalization(ctx, total, scale, epsilon=epsilon), None, None, total


@lowering("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ctx: NodeContext,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, ...]:
    if position_ids is None:
        position_ids = arange(ids.size(1))
    embedded = op.Gather(words, ids)
    total = embedded + op.Gather(positions, position_ids)
    if segment_ids is not None:
        total = total + op.Gather(segments, segment_ids)
    total = total.assume(embedded.spec.shape)
    if mask is None:
        lengths = full([ids.size(0)], 0, DataType.INT32)
    else:
        lengths = mask.equal(1).cast(DataType.INT32).sum(1)
    return op.LayerNormalization(total, scale, shift, epsilon=epsilon), lengths, total


@lowering("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    ctx: NodeContext,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = x.moveaxis(0, -2) if batch else x
        return x.mT if matrix and x.rank > 1 else x

    product = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return product if alpha == 1 else product * alpha


@lowering("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    ctx: NodeContext,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "Identity",
    activation_alpha: float | None,
    activation_beta: float | None,
    activation_gamma: float | None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    _check_activation(activation)
    y = op.Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return op[activation](y, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@lowering("FusedConv", domain=MICROSOFT)
def fused_conv(
    ctx: NodeContext,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "Identity",
    activation_params: tuple[float, ...] = (),
    auto_pad: str | None,
    dilations: tuple[int, ...] | None,
    group: int | None,
    kernel_shape: tuple[int, ...] | None,
    pads: tuple[int, ...] | None,
    strides: tuple[int, ...] | None,
) -> Tensor:
    _check_activation(activation)
    attrs = {name: v for name, v in ctx.node.attrs.items() if not name.startswith("activation")}
    y = biased(op.Conv(x, w, bias, **attrs), addend)
    if activation == "Clip":
        return op.Clip(y, *activation_params)
    names = sorted(schemas.defaults(activation, "", schemas.OPSET))
    return op[activation](y, outputs=None, **dict(zip(names, activation_params, strict=False)))


def _check_activation(activation: str) -> None:
    if schemas.find(activation) is None:
        raise UnknownOption(setting("activation", activation))


@lowering("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def linear_quantization(
    ctx: NodeContext, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int | None
) -> Tensor:
    return op[ctx.node.op_type](x, scale, zero, axis=axis)


@lowering("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    ctx: NodeContext,
    x: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a, a_scale, a_zero = op.DynamicQuantizeLinear(x, outputs=3)
    return matmul_integer_to_float(ctx, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@lowering("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    ctx: NodeContext,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = op.MatMulInteger(a, b, a_zero, b_zero).cast(DataType.FLOAT)
    scale = a_scale.cast(DataType.FLOAT) * b_scale.cast(DataType.FLOAT)
    return biased((product * scale).cast(a_scale.dtype), bias)
