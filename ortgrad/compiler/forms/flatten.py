"""Many tensors as one vector, with their norm. On CUDA that is one launch: cuda/flatten.cu."""

from collections.abc import Sequence

from gradient_builders import traits
from gradient_builders.core import COMPOSITE, DataType, Node, Spec, Tensor, composite, op
from gradient_builders.core.node import producer
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

_CHUNK = 1 << 13  # as in cuda/flatten.h
_READ = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


def flatten(
    tensors: Sequence[Tensor], rooms: Sequence[int], after: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """Each tensor followed by zeros to fill its room; and the squared norm.

    The kernel runs only once `after` have been computed, which orders writes in place.
    """

    def definition(*inputs: Tensor) -> list[Tensor]:
        vectors = zip((x.flatten() for x in inputs), rooms, strict=False)
        flat = op.Concat(*(op.Pad(x, [0, room - x.size(0)]) for x, room in vectors), axis=0)
        return [flat.assume((sum(rooms),)), op.ReduceSumSquare(flat, keepdims=0)]

    return composite("Flatten", definition, *tensors, *after, rooms=tuple(rooms))


@form(f"{COMPOSITE}::Flatten", kernels="cuda")
def in_one_launch(node: Node, options: CompileOptions) -> tuple[Tensor, ...]:
    assert options.gpu
    code, rooms = kernels.cuda_source("flatten.cu"), node.attrs["rooms"]
    kernel = kernels.cuda_kernel("flatten.c", "flatten", code, ["flatten"], options.gpu)
    inputs = [_as_made(x, *_READ) for x in node.inputs if x is not None]
    chunks = Spec(DataType.FLOAT, (sum(-(-room // _CHUNK) for room in rooms),))
    flat, norms = kernels.launch(
        kernel, inputs, [node.outputs[0].spec, chunks], [len(rooms), *rooms]
    )
    return flat, op.ReduceSumSquare(norms, keepdims=0)


@form(f"{COMPOSITE}::Flatten", kernels="cpu")
def in_one_call(node: Node, options: CompileOptions) -> tuple[Tensor, ...]:
    rooms, kernel = node.attrs["rooms"], kernels.Kernel(kernels.source("flatten.c"), "flatten")
    inputs = [_as_made(x, DataType.FLOAT) for x in node.inputs if x is not None]
    (flat,) = kernels.launch(kernel, inputs, [node.outputs[0].spec], [len(rooms), *rooms])
    return flat, op.ReduceSumSquare(flat, keepdims=0)


def _as_made(x: Tensor, *types: DataType) -> Tensor:
    """The kernel itself reshapes and widens."""
    while node := producer(x, *traits.VIEW, "Cast"):
        if node.input().dtype not in types or x.dtype not in (node.input().dtype, DataType.FLOAT):
            break
        x = node.input()
    return x
