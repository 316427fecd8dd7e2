"""Keeping a large model's frozen matrices in memory once, and in the type that they are stored in.

Left alone, each session would hold its own copies: packed for its matmuls, transposed, cast to
float32 or dequantized. Instead, sessions read the stored ones where they lie. The native matmul
takes any type of float, and for other readers a wider form is made just before and dropped after.
Convolutions' kernels are small beside their activations and gain much from another layout, so they
are left to the runtime.
"""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from gradient_builders import packed, traits
from gradient_builders.core import COMPOSITE, DataType, Node, Rewriter, Tensor, dims, op
from gradient_builders.core.node import producer
from gradient_builders.core.registry import rewrite
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.core.schemas import MICROSOFT
from ortgrad.compiler import matmuls
from ortgrad.compiler.barriers import Delay, in_turn
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.stages import first_rewrite
from ortgrad.compiler.widening import in_float32
from ortgrad.graph.graph import Graph

WORTH_SHARING = 1 << 24
"""Bytes of frozen matrices. Copies of fewer cost little, and make matmuls of few rows faster."""

_NBITS = f"{MICROSOFT}::MatMulNBits"
_LEAST_MATRIX = 1 << 14  # bytes
_LEAST_SIDE = 16
_ANY = 1 << 10  # bits, more than any type has


def is_matrix(data: ir.TensorProtocol) -> bool:
    """Whether it is a layer's weight, an embedding, or the scales or the bytes of a packed one."""
    if data.dtype in (DataType.INT64, DataType.BOOL, DataType.STRING):
        return False
    shape = data.shape.numpy()
    # Experts' matrices are stacked. A convolution's kernel with as many axes has a short one.
    is_stack = data.dtype == DataType.UINT8 or min(shape[1:], default=0) >= _LEAST_SIDE
    return len(shape) <= (3 if is_stack else 2) and data.nbytes >= _LEAST_MATRIX


def are_large(graph: Graph) -> bool:
    stored = {x.data for node in graph.nodes for x in node.operands if x is not None}
    return sum(data.nbytes for data in stored if data and is_matrix(data)) >= WORTH_SHARING


@rewrite("large_weights", "MatMul", "Gemm")
def _product_in_float32(node: Node, options: CompileOptions) -> Tensor | None:
    """The CPU multiplies in float32. Its own cast of a weight would last from pass to pass."""
    dtype, target = node.input().dtype, options.target
    if dtype != DataType.FLOAT16 or dtype in target.half_types or not target.runtime:
        return None
    (y,) = with_inputs(node, [None if x is None else in_float32(x) for x in node.inputs])
    return y.cast(dtype)


@rewrite("large_weights", _NBITS, kernels=["cpu"])
def _unpacked_in_parts(node: Node, options: CompileOptions) -> Tensor | None:
    if not (packing := packed.Packing.of(node)):
        return None
    inputs = (in_float32(x) if x is not None and x.is_float else x for x in node.inputs)
    # In bf16 twice as much fits, and a whole matmul can take in its adapter's product.
    is_half = not options.gpu and options.half in options.target.half_types
    at_once = is_half and packing.N * packing.K <= 2 * packed.MOST_UNPACKED
    y = packing.product(*inputs, at_once=at_once)  # type: ignore[arg-type]
    return y.cast(node.outputs[0].dtype)


def for_half_precision(options: CompileOptions, node: Node) -> Sequence[Tensor] | None:
    """Plain matmuls in float32, which mixed precision rounds. The runtime's keep their own type."""
    gpu, target = options.gpu, options.target
    if gpu:
        is_packed = node.operator == _NBITS and node.input().dtype == DataType.FLOAT
        y = _unpacked_in_parts(node, options) if is_packed and gpu.allows("unpack") else None
        return None if y is None else [y]
    if not target.has_kernels or options.half not in target.half_types:
        return None
    if node.operator == f"{COMPOSITE}::StraightThrough":  # it would hide a layer from its adapter
        return [node.input()]
    return first_rewrite("large_weights", node, target, options)


@rewrite("large_weights", "Gather")
def _rows_first(node: Node, _options: CompileOptions) -> Tensor | None:
    """Look up an embedding's rows before its table is cast, or transposed from a tied head."""
    table, indices = node.input(), node.input(1)
    maker = producer(table, "Cast", "Transpose")
    if maker is None or not _is_stored(table) or node.attr("axis") or not indices.has_rank:
        return None
    if maker.op_type == "Cast":
        return op.Gather(maker.input(), indices).cast(table.dtype)
    if table.rank == 2 and maker.attr("perm") in (None, (1, 0)):
        return op.Gather(maker.input(), indices, axis=1).moveaxis(0, -1)
    return None


def _is_stored(x: Tensor) -> bool:
    maker = producer(x, "Cast", "Transpose")
    return _is_stored(maker.input()) if maker else x.data is not None and is_matrix(x.data)


def widened_for_each_reader(graph: Graph, options: CompileOptions) -> Graph:
    """Nothing may merge equal nodes after this."""
    derived, wide = _derived(graph.nodes)
    if not wide:
        return graph

    def visit(node: Node, original: Node, delay: Delay) -> Sequence[Tensor] | None:
        read = [x for x in node.inputs if x in wide and not _is_read_as_stored(x, node, options)]
        if original in derived or node.bodies or not read:
            return None

        def late(copy: Node, _original: Node) -> Sequence[Tensor] | None:
            is_first = not any(x is not None and x.node in copies for x in copy.inputs)
            outputs = delay(copy) if is_first else copy.outputs
            copies.add(outputs[0].node)
            return outputs

        copies: set[Node | None] = set()
        again = Rewriter(_sources(read, derived), late, exact=True, copy=True)
        own = dict(zip(read, again(read), strict=True))
        return with_inputs(node, [own.get(x, x) for x in node.inputs])  # type: ignore[arg-type]

    return in_turn(graph, visit)


def _is_read_as_stored(x: Tensor, reader: Node, options: CompileOptions) -> bool:
    is_native = "matmuls" in options.target.passes and matmuls.suits(reader, options)
    return is_native and matmuls.as_stored(x, options).data is not None


def _derived(nodes: Iterable[Node]) -> tuple[set[Node], set[Tensor]]:
    """The nodes that work on frozen matrices alone, and their results that have more bits."""
    derived: set[Node] = set()
    bits: dict[Tensor, int] = {}  # of the narrowest matrix that a tensor comes from
    for node in nodes:
        operands = [x for x in node.operands if x is not None]
        is_known = node.schema or node.domain == traits.KERNELS
        if not is_known or node.bodies or node.operator in traits.RANDOM:
            continue
        if not all(x.data is not None or x in bits for x in operands):
            continue
        bits |= {x: x.dtype.bitwidth for x in operands if x.data and is_matrix(x.data)}
        least, y = min((bits.get(x, _ANY) for x in operands), default=_ANY), node.outputs[0]
        if y.spec.kind != "tensor" or y.dtype == DataType.STRING or not dims.static(y.spec.shape):
            continue
        if least == _ANY:
            bits |= dict.fromkeys(node.outputs, _ANY)
        elif node.operator == "Cast" and operands[0].data and y.dtype.bitwidth < least:
            bits[y] = y.dtype.bitwidth  # mixed precision's, which all sessions share
        else:
            bits |= dict.fromkeys(node.outputs, least)
            derived.add(node)
    results = (y for node in derived for y in node.outputs)
    return derived, {y for y in results if y.is_float and y.dtype.bitwidth > bits[y]}


def _sources(tensors: Iterable[Tensor], derived: set[Node]) -> dict[Tensor, Tensor]:
    found: dict[Tensor, Tensor] = {}
    for x in tensors:
        if x.node in derived and x.node:
            found |= _sources((y for y in x.node.inputs if y is not None), derived)
        else:
            found[x] = x
    return found
