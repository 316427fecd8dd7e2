"""Many tensors as one vector, with their norm, in one launch: c/flatten.c and cuda/flatten.cu."""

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
    tensors: Sequence[Tensor], sizes: Sequence[int], after: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """The tensors joined, each padded with zeros to its size; and their squared norm.

    The kernel runs only once `after` have been computed, which orders writes in place.
    """

    def definition(*inputs: Tensor) -> list[Tensor]:
        vectors = zip((x.flatten() for x in inputs), sizes, strict=False)
        flat = op.Concat(*(op.Pad(x, [0, size - x.size(0)]) for x, size in vectors), axis=0)
        return [flat.assume((sum(sizes),)), op.ReduceSumSquare(flat, keepdims=0)]

    return composite("Flatten", definition, *tensors, *after, sizes=tuple(sizes))


@form(f"{COMPOSITE}::Flatten", kernels="cuda")
def in_one_launch(node: Node, options: CompileOptions) -> tuple[Tensor, ...] | None:
    if not options.gpu or not options.gpu.allows("flatten"):
        return None
    kernel = kernels.cuda_kernel(
        "flatten.c", "flatten", kernels.cuda_source("flatten.cu"), options.gpu
    )
    chunks = sum(-(-size // _CHUNK) for size in node.attrs["sizes"])
    flat, norms = _launch(node, kernel, _READ, Spec(DataType.FLOAT, (chunks,)))
    return flat, op.ReduceSumSquare(norms, keepdims=0)


@form(f"{COMPOSITE}::Flatten", kernels="cpu")
def in_one_call(node: Node, options: CompileOptions) -> tuple[Tensor, ...]:
    (flat,) = _launch(node, kernels.Kernel(kernels.source("flatten.c"), "flatten"), _READ[:1])
    return flat, op.ReduceSumSquare(flat, keepdims=0)


def _launch(
    node: Node, kernel: kernels.Kernel, types: Sequence[DataType], *further: Spec
) -> tuple[Tensor, ...]:
    inputs, sizes = [_as_made(x, types) for x in node.inputs if x is not None], node.attrs["sizes"]
    arguments = {"count": len(sizes), "padded_sizes": sizes}
    return kernels.launch(kernel, inputs, [node.outputs[0].spec, *further], arguments)


def _as_made(x: Tensor, types: Sequence[DataType]) -> Tensor:
    """`x` before any reshape, or cast from one of `types`, since the kernel does those itself."""
    while node := producer(x, *traits.VIEW, "Cast"):
        if node.input().dtype not in types or x.dtype not in (node.input().dtype, DataType.FLOAT):
            break
        x = node.input()
    return x
