"""Many tensors as one vector, with their norm. On CUDA that is one launch: cuda/flatten.cu."""

from collections.abc import Sequence

from gradient_builders import traits
from gradient_builders.core import COMPOSITE, DataType, Node, Tensor, composite, op
from gradient_builders.core.node import producer
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

_CHUNK = 1 << 13  # as in cuda/flatten.h
_READ = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


def flatten(
    tensors: Sequence[Tensor], rooms: Sequence[int], after: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """Each tensor followed by zeros to fill its room; and a short vector that has the same norm.

    The kernel runs only once `after` have been computed, which orders writes in place.
    """
    chunks = sum(-(-room // _CHUNK) for room in rooms)

    def definition(*inputs: Tensor) -> list[Tensor]:
        vectors = zip((x.flatten() for x in inputs), rooms, strict=False)
        flat = op.Concat(*(op.Pad(x, [0, room - x.size(0)]) for x, room in vectors), axis=0)
        return [flat.assume((sum(rooms),)), op.Pad(op.ReduceL2(flat), [0, chunks - 1])]

    return composite("Flatten", definition, *tensors, *after, rooms=tuple(rooms))


@form(f"{COMPOSITE}::Flatten", kernels="cuda")
def in_one_launch(node: Node, options: CompileOptions) -> tuple[Tensor, ...]:
    assert options.gpu
    code, rooms = kernels.cuda_source("flatten.cu"), node.attrs["rooms"]
    kernel = kernels.cuda_kernel("flatten.c", "flatten", code, ["flatten"], options.gpu)
    inputs = [_as_made(x) for x in node.inputs if x is not None]
    return kernels.launch(kernel, inputs, [y.spec for y in node.outputs], [len(rooms), *rooms])


def _as_made(x: Tensor) -> Tensor:
    """The kernel itself reshapes and widens."""
    while node := producer(x, *traits.VIEW, "Cast"):
        if node.input().dtype not in _READ or x.dtype not in (node.input().dtype, DataType.FLOAT):
            break
        x = node.input()
    return x
