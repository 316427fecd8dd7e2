"""What each kind of kernel is tried on: models in miniature, which name no kernel.

Sizes are open where a model's are, and large enough for several blocks with a ragged last one.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradient_builders.core import Array, DataType, Tensor, arange, constant, full, op
from gradient_builders.core.targets import KernelKind
from gradient_builders.formulas import shared_among
from gradient_builders.packed import Packing
from gradient_builders.rules.cross_entropy import cross_entropy
from ortgrad.compiler.forms.flatten import flatten
from ortgrad.model.dropout import with_masks

Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]


def _normal(rng: np.random.Generator, shape: tuple[int, ...], scale: float = 1) -> Array:
    return scale * rng.standard_normal(shape)


@dataclass(frozen=True)
class Input:
    shape: tuple[int | str, ...]  # a string names an open size
    draw: Draw = _normal
    dtype: DataType = DataType.FLOAT
    has_gradient: bool = True


@dataclass(frozen=True)
class Case:
    """A function of `inputs`, by name. Its result and its gradients are compared.

    Attributes:
        reference: For a random function, what it must equal. It gets the kernel's result first.
    """

    function: Callable[..., Tensor]
    inputs: Mapping[str, Input]
    reference: Callable[..., Tensor] | None = None


@dataclass(frozen=True)
class Trial:
    """The cases of one kind of kernel.

    Attributes:
        title: What a user is told that the kernels are for.
        replaces: The operators that are left in a compiled case only if the kernel did not take it.
        sizes: The values of the open sizes, for each run.
        uses_tf32: Whether its float32 products may round their factors.
    """

    title: str
    cases: Mapping[str, Case]
    replaces: Collection[str]
    sizes: Sequence[Mapping[str, int]] = ({},)
    types: Sequence[DataType] = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)
    uses_tf32: bool = False


# Generated loops.


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    return op.Where(x > 0, op.Erf(x), op.Tanh(x)) * op.Sigmoid(gate.swapaxes(0, 1))


def _layer_norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return op.LayerNormalization(x, scale, bias, outputs=1)[0]


def _batch_norm(x: Tensor, scale: Tensor) -> Tensor:
    centered = x - x.mean([0, 2], keepdims=True)
    return centered / op.Sqrt((centered * centered).mean([0, 2], keepdims=True)) * scale


def _both_norms(x: Tensor, scale: Tensor) -> Tensor:
    """Over a fixed width, a thread keeps its columns in registers: rows, sums and statistics."""
    centered = x - x.mean([0, 1])
    return _layer_norm(centered / op.Sqrt((centered * centered).mean([0, 1])), scale, scale)


_BLOCK = Input(("batch", "rows", "width"))
_LOOPS = Trial(
    "fused loops",
    {
        "broadcasts": Case(_gated, {"x": _BLOCK, "gate": Input(("rows", "batch", 1))}),
        "softmax": Case(lambda x: op.Softmax(x), {"x": _BLOCK}),
        "LayerNorm": Case(
            _layer_norm, {"x": _BLOCK, "scale": Input(("width",)), "bias": Input(("width",))}
        ),
        "BatchNorm": Case(_batch_norm, {"x": _BLOCK, "scale": Input(("rows", 1))}),
        "fixed width": Case(
            _both_norms, {"x": Input(("batch", "rows", 320)), "scale": Input((320,))}
        ),
    },
    replaces={"Erf", "Softmax", "LayerNormalization", "Sqrt"},
    sizes=[
        {"batch": 3, "rows": 70, "width": 37},
        {"batch": 4, "rows": 24, "width": 128},  # aligned for the widest loads
        {"batch": 2, "rows": 3, "width": 4104},
    ],
)


# The gradients as one vector.


def _flattened(small: Tensor, large: Tensor) -> Tensor:
    flat, squared_norm = flatten([small, large, small], [24, 20_005, 21])
    return flat * op.Sqrt(20_000 / squared_norm)


_FLATTEN = Trial(
    "gathering gradients",
    {
        "padded": Case(
            _flattened,
            {
                "small": Input((7, 3), has_gradient=False),
                "large": Input((20_001,), has_gradient=False),
            },
        )
    },
    replaces={"Concat"},
)


# Attention. Every query sees at least one key.

_WINDOW, _DROPOUT = 19, 0.25


def _weights(q: Tensor, k: Tensor, mask: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    q, k = q.swapaxes(1, 2), k.swapaxes(1, 2)
    return op.Softmax(mask(q @ shared_among(k, q).mT * 0.15))


def _weighted(weights: Tensor, v: Tensor) -> Tensor:
    return (weights @ shared_among(v.swapaxes(1, 2), weights)).swapaxes(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    return _weighted(_weights(q, k, lambda scores: op.Where(allowed, scores, -math.inf)), v)


def _causal(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    keys = arange(k.size(1))
    queries = arange(q.size(1)).unsqueeze(1)
    allowed = keys <= queries
    return _attend(q, k, v, allowed & (keys > queries - window) if window else allowed)


def _padded(q: Tensor, k: Tensor, v: Tensor, present: Tensor) -> Tensor:
    return _attend(q, k, v, present.unsqueeze([1, 2]))


def _causal_and_padded(q: Tensor, k: Tensor, v: Tensor, present: Tensor) -> Tensor:
    triangle = op.Trilu(full([q.size(1), k.size(1)], True, DataType.BOOL), upper=0)
    return _attend(q, k, v, triangle & present.unsqueeze([1, 2]))


def _biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return _weighted(_weights(q, k, lambda scores: scores + bias), v)


def _dropped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with_dropout = with_masks(constant(3), constant(7), everywhere=True)
    return _weighted(with_dropout([op.Dropout(_weights(q, k), _DROPOUT)])[0], v)


def _dropped_as_in(y: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The values are one-hot, so the kernel's result shows which weights it kept."""
    kept = (~y.slice(3, 0, k.size(1)).swapaxes(1, 2).equal(0.0)).cast(DataType.FLOAT)
    gain = op.Where(op.Abs(1 - kept.mean() - _DROPOUT) < 0.03, 1 / (1 - _DROPOUT), constant(0.0))
    return _weighted(_weights(q, k) * kept * gain, v)


def _one_hot_values(_: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(np.eye(shape[1], shape[3])[:, None], shape)


def _prefixes(_: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """The first sequence is whole, and each further one is shorter."""
    rows, length = shape
    return np.array([np.arange(length) < length // (row + 1) for row in range(rows)])


def _scattered(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    allowed = rng.random(shape) < 0.6
    allowed[..., 5] = True
    return allowed


def _heads(size: int, keys: int | str = "length", key_heads: int = 2) -> dict[str, Input]:
    shared = Input(("batch", keys, key_heads, size))
    return {"q": Input(("batch", "length", 4, size)), "k": shared, "v": shared}


def _mask(*shape: int | str, draw: Draw) -> Input:
    return Input(shape, draw, DataType.BOOL, has_gradient=False)


_PRESENT = {"present": _mask("batch", "length", draw=_prefixes)}
_MASKED = {
    "any mask": Case(
        _attend,
        _heads(32, "keys") | {"allowed": _mask("batch", 1, "length", "keys", draw=_scattered)},
    ),
    "bias": Case(
        _biased,
        _heads(32, key_heads=4) | {"bias": Input((1, 4, "length", "length"), has_gradient=False)},
    ),
    "trained bias": Case(_biased, _heads(24) | {"bias": Input(("batch", 4, "length", "length"))}),
    "dropout": Case(
        _dropped,
        _heads(48, "keys") | {"v": Input(("batch", "keys", 2, 48), _one_hot_values)},
        _dropped_as_in,
    ),
}
_LENGTHS = [{"batch": 2, "length": 70, "keys": 45}]
_ATTENTION = Trial(
    "attention",
    {"odd heads": Case(_causal, _heads(20)), **_MASKED},
    replaces={"MatMul"},
    sizes=_LENGTHS,
)
_CUDNN_ATTENTION = Trial(
    "cuDNN's attention",
    {
        "causal": Case(_causal, _heads(128)),
        "window": Case(partial(_causal, window=_WINDOW), _heads(64)),
        "padding": Case(_padded, _heads(32, key_heads=4) | _PRESENT),
        "causal with padding": Case(_causal_and_padded, _heads(32) | _PRESENT),
        **_MASKED,
    },
    replaces={"MatMul"},
    sizes=[*_LENGTHS, {"batch": 1, "length": 128, "keys": 48}],  # 128 needs no padding
    types=(DataType.FLOAT16, DataType.BFLOAT16),
)


# Convolutions and pools. No two axes are alike, so that a mix-up of strides shows.


def _convolution(channels: int, filters: tuple[int, ...], **attrs: Any) -> Case:
    def convolve(x: Tensor, w: Tensor) -> Tensor:
        return op.Conv(x, w, outputs=1, **attrs)[0]

    w = Input(filters, partial(_normal, scale=math.prod(filters[1:]) ** -0.5))
    x = Input(("batch", channels, 13, 10))
    return Case(convolve, {"x": x, "w": w})


def _distinct(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """No image has a tie, even in bfloat16."""
    pixels = math.prod(shape[2:])
    images = np.broadcast_to(np.arange(pixels) - pixels // 2, (*shape[:2], pixels))
    return rng.permuted(images, axis=-1).reshape(shape)


def _max_pool(channels: int, **attrs: Any) -> Case:
    x = Input(("batch", channels, 13, 10), _distinct)
    return Case(lambda x: op.MaxPool(x, outputs=1, **attrs)[0], {"x": x})


_CONVOLUTION = Trial(
    "convolutions",
    {
        "padded": _convolution(16, (24, 16, 3, 3), pads=[1, 1, 1, 1]),
        "strided": _convolution(3, (8, 3, 5, 3), strides=[2, 1], pads=[2, 1, 2, 1]),
        "grouped": _convolution(16, (32, 8, 3, 2), group=2, dilations=[1, 2]),
        "depthwise": _convolution(16, (16, 1, 3, 3), group=16, strides=[2, 2], pads=[0, 0, 1, 1]),
    },
    replaces={"Conv", "ConvTranspose", "MatMul"},
    sizes=[{"batch": 3}],
    uses_tf32=True,
)
_MAX_POOL = Trial(
    "MaxPool",
    {
        "overlapping": _max_pool(16, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
        "uneven": _max_pool(5, kernel_shape=[2, 3], strides=[2, 1]),
    },
    replaces={"MaxPool"},
    sizes=[{"batch": 3}],
)


# The last layer with its loss.

_CLASSES = 1031


def _loss(x: Tensor, w: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    ignored = labels < 0
    factors = (~ignored).cast(DataType.FLOAT) / -64
    return cross_entropy(x @ w.mT + bias, op.Where(ignored, 0, labels), ignored, factors, 1)[0]


def _adapted(x: Tensor, w: Tensor, low_rank: Tensor, up: Tensor, labels: Tensor) -> Tensor:
    return op.GatherElements(op.LogSoftmax(x @ w + low_rank @ up), op.Abs(labels), axis=1)


def _labels(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.where(rng.random(shape) < 0.2, -100, rng.integers(_CLASSES, size=shape))


_SMALL = partial(_normal, scale=0.2)
_ROWS = {
    "x": Input(("rows", 24)),
    "labels": Input(("rows", 1), _labels, DataType.INT64, has_gradient=False),
}
_LAST_LAYER = Trial(
    "the last layer",
    {
        "cross-entropy": Case(
            _loss, _ROWS | {"w": Input((_CLASSES, 24), _SMALL), "bias": Input((_CLASSES,))}
        ),
        "adapter": Case(
            _adapted,
            _ROWS
            | {
                "w": Input((24, _CLASSES), _SMALL, has_gradient=False),
                "low_rank": Input(("rows", 4)),
                "up": Input((4, _CLASSES), _SMALL),
            },
        ),
    },
    replaces={"MatMul", "Gemm"},
    sizes=[{"rows": 1030}],  # more than one chunk
    uses_tf32=True,
)


# Quantized weights.


def _unpacking(bits: int, *, has_zeros: bool) -> Case:
    packing, blocks = Packing(K=72, N=37, block_size=32, bits=bits), 3

    def unpack(packed: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        return packing.rows(4, packing.N, packed, scales, zeros, None)

    def levels(count: int) -> Input:
        shape = (packing.N, math.ceil(count * bits / 8))
        return Input(shape, _bytes, DataType.UINT8, has_gradient=False)

    scales = Input((packing.N, blocks), has_gradient=False)
    inputs = {"packed": levels(blocks * packing.block_size), "scales": scales}
    return Case(unpack, inputs | {"zeros": levels(blocks)} if has_zeros else inputs)


def _bytes(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.integers(256, size=shape)


_UNPACK = Trial(
    "quantized weights",
    {"4 bits": _unpacking(4, has_zeros=True), "8 bits": _unpacking(8, has_zeros=False)},
    replaces={"Slice"},
)


# Matmuls that add to one result.


def _summed(x: Tensor, w: Tensor, low_rank: Tensor, up: Tensor, transposed: Tensor) -> Tensor:
    return x @ w + low_rank @ up + x @ transposed.mT


_FACTORS = {
    "x": ("batch", "rows", 24),
    "w": (24, 136),
    "low_rank": ("batch", "rows", 5),
    "up": (5, 136),
    "transposed": (136, 24),
}
_MATMUL_SUM = Trial(
    "sums of matmuls",
    {"three terms": Case(_summed, {n: Input(s, has_gradient=False) for n, s in _FACTORS.items()})},
    replaces={"MatMul", "Gemm"},
    sizes=[{"batch": 3, "rows": 70}],
    types=(DataType.FLOAT16, DataType.BFLOAT16),
)

TRIALS: dict[KernelKind, Trial] = {
    "loops": _LOOPS,
    "flatten": _FLATTEN,
    "attention": _ATTENTION,
    "cudnn_attention": _CUDNN_ATTENTION,
    "convolution": _CONVOLUTION,
    "max_pool": _MAX_POOL,
    "last_layer": _LAST_LAYER,
    "unpack": _UNPACK,
    "matmul_sum": _MATMUL_SUM,
}
