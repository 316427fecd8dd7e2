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
    tensors: Sequence[Tensor], sizes: Sequence[int], after: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """The tensors joined, each padded with zeros to its size; and a short vector of equal norm.

    The kernel runs only once `after` have been computed, which orders writes in place.
    """
    chunks = sum(-(-size // _CHUNK) for size in sizes)

    def definition(*inputs: Tensor) -> list[Tensor]:
        vectors = zip((x.flatten() for x in inputs), sizes, strict=False)
        flat = op.Concat(*(op.Pad(x, [0, size - x.size(0)]) for x, size in vectors), axis=0)
        return [flat.assume((sum(sizes),)), op.Pad(op.ReduceL2(flat), [0, chunks - 1])]

    return composite("Flatten", definition, *tensors, *after, sizes=tuple(sizes))


@form(f"{COMPOSITE}::Flatten", kernels="cuda")
def in_one_launch(node: Node, options: CompileOptions) -> tuple[Tensor, ...]:
    assert options.gpu
    code, sizes = kernels.cuda_source("flatten.cu"), node.attrs["sizes"]
    kernel = kernels.cuda_kernel("flatten.c", "flatten", code, options.gpu)
    inputs = [_as_made(x) for x in node.inputs if x is not None]
    arguments = {"count": len(sizes), "padded_sizes": sizes}
    return kernels.launch(kernel, inputs, [y.spec for y in node.outputs], arguments)


def _as_made(x: Tensor) -> Tensor:
    """`x` before any reshape or widening cast, both of which the kernel does itself."""
    while node := producer(x, *traits.VIEW, "Cast"):
        if node.input().dtype not in _READ or x.dtype not in (node.input().dtype, DataType.FLOAT):
            break
        x = node.input()
    return x
