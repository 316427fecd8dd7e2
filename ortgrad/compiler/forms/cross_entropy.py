"""The last linear layer with its loss, in chunks: linear_cross_entropy.c, in c/ and in cuda/."""

from collections.abc import Callable, Sequence
from itertools import compress

from gradient_builders.core import COMPOSITE, DataType, Node, NodeContext, Spec, Tensor, dims, op
from gradient_builders.core.node import producer
from gradient_builders.core.registry import rewrite
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.rules.cross_entropy import LastLayer, Term
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.packed import still_packed
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.fusion.operators import FLOATS
from ortgrad.compiler.kernels.cublas import with_cublas
from ortgrad.compiler.matmuls import as_stored
from ortgrad.compiler.options import CompileOptions

_OPERATORS = (f"{COMPOSITE}::LastLayer", f"{COMPOSITE}::LastLayerGradient")
_LOSS = f"{COMPOSITE}::LastLayerLoss"  # which is defined by the first of those
_BFLOAT = DataType.BFLOAT16

# On CUDA:
_CHUNK_ROWS = 1024  # enough to hide the reading of the weights, and to give each core some rows
_CHUNK_LOGITS = 1 << 27  # unless those rows have more logits than this
_MOST_CLASSES = 1 << 24  # the kernel finds the arg-max among floats
_ALIGNMENT = 8  # elements; cuBLAS's fast kernels need rows of whole 16-byte pieces
_LARGEST_IN_FLOAT16 = 2.0**15


@rewrite("half_precision", *_OPERATORS, _LOSS, kernels=["cpu", "cuda"])
def with_rounded_factors(
    node: Node, options: CompileOptions, rounded: Callable[[Tensor], Tensor]
) -> Sequence[Tensor] | None:
    """The forms read through these casts. The CPU's kernel rounds a weight as it packs it."""
    if options.half not in options.target.half_types:
        return None

    def factor(x: Tensor) -> Tensor:
        return rounded(x).cast(DataType.FLOAT)

    first, layer = _operands(node)
    terms = [t._replace(x=factor(t.x), w=factor(t.w) if options.gpu else t.w) for t in layer.terms]
    return with_inputs(node, [*first, *layer._replace(terms=terms).inputs])


@form(*_OPERATORS, kernels="cpu")
def in_chunks(node: Node, options: CompileOptions) -> tuple[Tensor, ...]:
    d_log_p, layer = _operands(node)
    terms = [term._replace(w=as_stored(term.w, options)) for term in layer.terms]
    types = {_uncast(terms[0].x).dtype, terms[0].w.dtype}
    dtype = _BFLOAT if options.half == _BFLOAT or types == {_BFLOAT} else DataType.FLOAT
    layer = layer._replace(terms=[term._replace(x=_as(term.x, dtype)) for term in terms])
    kernel = kernels.cpu_kernel("linear_cross_entropy.c", "linear_cross_entropy", dtype)
    return _launch(kernel, node, d_log_p, layer, chunk_rows=None, allows_tf32=None)


@form(*_OPERATORS, kernels="cuda")
def by_cublas(node: Node, options: CompileOptions) -> list[Tensor] | None:
    d_log_p, layer = _operands(node)
    gpu, dtype = options.gpu, options.half or _uncast(layer.terms[0].x).dtype
    if not gpu or not all(dims.static(term.w.shape) for term in layer.terms):
        return None
    if (classes := _classes(layer.terms[0])) > _MOST_CLASSES or not gpu.allows("last_layer"):
        return None
    code = f'#include "scalar.cuh"\ntypedef {FLOATS[dtype]} Factor;\n'
    code += kernels.cuda_source("linear_cross_entropy.cu")
    kernel = kernels.cuda_kernel("linear_cross_entropy.c", "linear_cross_entropy", code, gpu)

    # The logits' gradient is a factor too, and a mean over many labels would underflow in float16.
    # The loss scale is no help, since it multiplies only the results.
    unit = None
    if d_log_p and dtype == DataType.FLOAT16:
        unit = _unit_for_float16(*d_log_p) * abs(layer.scale * (layer.cap or 1))
    log_p, argmax, *gradients = _launch(
        with_cublas(kernel),
        node,
        d_log_p if unit is None else [d_log_p[0] / unit],
        layer._replace(terms=[_aligned(term, dtype) for term in layer.terms]),
        chunk_rows=min(_CHUNK_ROWS, _CHUNK_LOGITS // classes),
        allows_tf32=gpu.tf32,
    )
    gradients = list(map(_unpadded, gradients, node.outputs[2:]))
    return [log_p, argmax, *(y if unit is None else y * unit for y in gradients)]


def _operands(node: Node) -> tuple[Sequence[Tensor], LastLayer]:
    """The cotangent of the log-probabilities or their factors, if there are any, and the layer."""
    operands, count = NodeContext(node).inputs, int(node.op_type != "LastLayer")
    return operands[:count], LastLayer.of(operands[count:], node.attrs)


def _launch(
    kernel: kernels.Kernel,
    node: Node,
    d_log_p: Sequence[Tensor],
    layer: LastLayer,
    **on_cuda: int | None,
) -> tuple[Tensor, ...]:
    """`node`, on these operands. A gradient has the shape of its own, which may be padded."""
    labels, ignored, terms, bias, scale, cap = layer
    wanted = node.attrs.get("wanted", [False] * len(layer.inputs))
    inputs, per_term = [labels, ignored, *d_log_p], []
    for term, wants_dx, wants_dw in zip(terms, wanted[::2], wanted[1::2], strict=False):
        packed = still_packed(term.w) if term.is_transposed and not wants_dw else None
        weights, quantization = packed or ([term.w], None)
        inputs += [term.x, *weights]
        flags = {"is_transposed": term.is_transposed, "wants_dx": wants_dx, "wants_dw": wants_dw}
        sizes = {"classes": _classes(term), "weight_inputs": len(weights)}
        per_term.append({**flags, **sizes, "quantization": quantization})
    arguments = {
        **on_cuda,
        "classes": _classes(_operands(node)[1].terms[0]),
        "scale": scale,
        "cap": cap,
        "has_gradients": len(d_log_p),
        "has_bias": bool(bias),
        "wants_d_bias": bool(bias) and wanted[-1],
        "term_count": len(terms),
        "terms": per_term,
    }
    gradients = [Spec(DataType.FLOAT, x.shape) for x in compress(layer.inputs[2:], wanted)]
    outputs = [*(y.spec for y in node.outputs[:2]), *gradients]
    return kernels.launch(kernel, [*inputs, *bias], outputs, arguments)


def _classes(term: Term) -> int:
    classes = term.w.shape[0 if term.is_transposed else 1]
    assert isinstance(classes, int)
    return classes


def _uncast(x: Tensor) -> Tensor:
    """Factors in half precision reach the composite widened."""
    cast = producer(x, "Cast")
    return cast.input() if cast and cast.input().dtype in FLOATS else x


def _as(x: Tensor, dtype: DataType) -> Tensor:
    return x if x.dtype == dtype else _uncast(x).cast(dtype)


def _unit_for_float16(d_log_p: Tensor) -> Tensor:
    """In this unit, no gradient of a logit overflows and the small ones keep their digits."""
    return op.Concat(abs(d_log_p), [1e-30], axis=0).max() / _LARGEST_IN_FLOAT16


def _aligned(term: Term, dtype: DataType) -> Term:
    """The factors in `dtype`, padded with zeros where their rows would slow cuBLAS down."""
    rows, columns = (-n % _ALIGNMENT for n in dims.static(term.w.shape) or ())
    size = columns if term.is_transposed else rows
    w = _padded(_as(term.w, dtype), 0 if term.is_transposed else rows, columns)
    return term._replace(x=_padded(_as(term.x, dtype), 0, size), w=w)


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    return op.Pad(x, [0, 0, rows, columns]) if rows or columns else x


def _unpadded(x: Tensor, like: Tensor) -> Tensor:
    for axis, (found, wanted) in enumerate(zip(x.shape, like.shape, strict=True)):
        if isinstance(found, int) and isinstance(wanted, int) and found != wanted:
            x = x.slice(axis, 0, wanted)
    return x
