"""Bringing sizes to a CUDA device without a copy.

The runtime computes shapes, and arithmetic on nothing but shapes, on the host. Where such a value
meets a tensor on the device it inserts a Memcpy node, which rules out a CUDA graph. But `Range`
takes its bounds as arguments of its kernel, so `Range(n, n + 1)` is `n` on the device.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from gradient_builders import traits
from gradient_builders.core import DataType, Node, Rewriter, Tensor, emitting, op, scalar
from gradient_builders.core.node import site
from gradient_builders.core.ops import emit_like
from gradient_builders.core.registry import rewrite
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.stages import stage_rewriter
from ortgrad.graph.graph import Graph

_MOST_SENT = 8  # elements, each of which takes a kernel
_MOST_HOST_CONSTANT = 100  # elements; the runtime's own limit

# How many leading inputs these read on the device. The rest are settings, which stay on the host.
_DEVICE_INPUTS = {
    **dict.fromkeys(["Range", "ConstantOfShape", "Shape"], 0),
    **dict.fromkeys(traits.MOVEMENT - traits.GATHER, 1),
    **dict.fromkeys([*traits.REDUCTION, "Pad", "Resize", "TopK", "CumSum", "Trilu", "OneHot"], 1),
}


def without_host_copies(graph: Graph, options: CompileOptions) -> Graph:
    """With `keep_named`, no float of the model's own is bypassed: it may be differentiated."""
    graph = graph.rewritten(stage_rewriter("host_values", options))
    return graph.rewritten(Rewriter(visit=_Sender(options.keep_named).visit, exact=True))


@rewrite("host_values", "Size")
def _size(node: Node, _options: CompileOptions) -> Tensor:
    """Size waits for the device, which is forbidden during a capture."""
    return op.ReduceProd(op.Shape(node.input()), keepdims=0)


class _Sender:
    def __init__(self, keep_named: bool) -> None:
        self._keep_named = keep_named
        self._hosted: defaultdict[int | None, set[Tensor]] = defaultdict(set)
        self._folded: set[Tensor] = set()  # constants by the time that nodes are placed
        self._on_device: dict[tuple[int | None, Tensor], Tensor] = {}

    @property
    def _on_host(self) -> set[Tensor]:
        """The runtime places each subgraph on its own, with all that it captures on the device."""
        return self._hosted[site().body]

    def visit(self, node: Node, _original: Node) -> Sequence[Tensor] | None:
        tensors = [x for x in (*node.inputs, *node.outputs) if x is not None]
        is_kernel = node.domain == traits.KERNELS
        if (node.domain and not is_kernel) or node.bodies or node.op_type in traits.RANDOM:
            return None
        if node.op_type == "Shape":
            self._on_host.update(node.outputs)
        if not is_kernel and all(
            x is None or x.data is not None or x in self._folded for x in node.inputs
        ):
            self._folded.update(node.outputs)
        data, settings = _divided(node)
        if self._on_host.isdisjoint(data) or any(x.spec.kind != "tensor" for x in tensors):
            return None
        others = (x for x in data if x is not None and x not in self._on_host)
        if (
            not is_kernel
            and self._on_host.isdisjoint(settings)
            and all(map(self._goes_anywhere, others))
        ):
            self._on_host.update(node.outputs)
            return None
        with emitting(name=node.name, internal=True):
            return self._remade(node)

    def _goes_anywhere(self, x: Tensor) -> bool:
        """A small constant, or an input that may itself be a size."""
        if x.data is not None or x in self._folded:
            return _fixed_size(x) <= _MOST_HOST_CONSTANT
        return x.node is None and not x.is_float and x.has_rank and x.rank <= 1

    def _remade(self, node: Node) -> Sequence[Tensor]:
        data, settings = _divided(node)
        inputs = [self._sent(x) if x is not None and x in self._on_host else x for x in data]
        return emit_like(node, [*inputs, *settings]).outputs

    def _sent(self, x: Tensor) -> Tensor:
        if (key := (site().body, x)) not in self._on_device:
            is_few_integers = not x.is_float and 0 < _fixed_size(x) <= _MOST_SENT
            self._on_device[key] = _by_ranges(x) if is_few_integers else self._recomputed(x)
        return self._on_device[key]

    def _recomputed(self, x: Tensor) -> Tensor:
        """On the device, from the sizes that it came of."""
        assert x.node is not None
        if x.node.op_type == "Shape" or (self._keep_named and x.name and x.is_float):
            return x
        return self._remade(x.node)[x.node.outputs.index(x)]


def _divided(node: Node) -> tuple[Sequence[Tensor | None], Sequence[Tensor | None]]:
    count = _DEVICE_INPUTS.get(node.op_type, len(node.inputs))
    return node.inputs[:count], node.inputs[count:]


def _fixed_size(x: Tensor) -> int:
    """The number of elements, or 0 if it is not known."""
    return math.prod(n if isinstance(n, int) else 0 for n in x.shape) if x.has_rank else 0


def _by_ranges(x: Tensor) -> Tensor:
    wide, count = x.cast(DataType.INT64), _fixed_size(x)
    elements = [op.Gather(wide.reshape([-1]), i) for i in range(count)] if count > 1 else [wide]
    parts = [op.Range(n, n + 1, 1) for n in map(scalar, elements)]
    joined = op.Concat(*parts, axis=0) if count > 1 else parts[0]
    return joined.reshape(x.sizes).cast(x.dtype)
