"""The work of a compiled step, node by node. A node that has no cost here is an error."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from gradient_builders import traits
from gradient_builders.core import Node, Tensor
from ortgrad.compiler import kernels
from scripts.estimate import work
from scripts.estimate.steps import CompiledStep
from scripts.estimate.work import INDEXED, ON_HOST, VECTORIZED, Work

_FILLING = {"Range", "Expand", "ConstantOfShape"}
_COPIES = {"Transpose", "Slice", "Split", "Concat", "Pad", "Tile", *_FILLING}
_SCATTERS = {"ScatterElements", "ScatterND"}
_POOLS = {*traits.POOL, "GlobalAveragePool"}


def loop_sources(step: CompiledStep) -> set[str]:
    launched = (kernels.kernel_of(node) for node in step.nodes if node.domain == traits.KERNELS)
    return {kernel.helpers.source for kernel in launched if kernel.function == "loops"}


def queue(step: CompiledStep, instructions: Mapping[str, float]) -> Iterator[Work]:
    """`instructions` gives those of an element for each of the `loop_sources`."""
    costs, on_host, folded = _Costs(step, instructions), set[Tensor](), set[Tensor]()
    for x in step.batch:
        yield work.upload(costs.bytes([x]))
    for node in step.nodes:
        computed = [x for x in _inputs(node) if x.data is None and x not in folded]
        if not computed and not node.domain and _is_folded(node, costs):
            folded.update(node.outputs)
        elif node.operator == "Shape" or (
            computed and on_host.issuperset(computed) and node.operator not in _FILLING
        ):
            on_host.update(node.outputs)
            yield ON_HOST
        else:
            yield from (replace(part, label=_label(step, node)) for part in costs.of(node))


def _is_folded(node: Node, costs: "_Costs") -> bool:
    """Sessions share large weights as inputs, in the type they are cast to, and fold the rest."""
    is_shared = any(x.is_float and costs.bytes([x]) >= 1 << 14 for x in _inputs(node))
    return node.operator in ("Cast", *traits.VIEW) or not is_shared


def _inputs(node: Node) -> list[Tensor]:
    return [x for x in node.inputs if x is not None]


def results_of(node: Node) -> list[Tensor]:
    """Without a kernel's workspace."""
    return [*node.outputs[: -1 if node.domain == traits.KERNELS else None]]


def _label(step: CompiledStep, node: Node) -> str:
    def listed(tensors: Iterable[Tensor]) -> str:
        shapes = ((x.dtype.short_name(), list(step.shape(x))) for x in tensors)
        return " ".join(f"{dtype}{shape}" for dtype, shape in shapes if shape)

    name = kernels.kernel_of(node).function if node.domain == traits.KERNELS else node.op_type
    return f"{name} {listed(_inputs(node)[:12])} → {listed(results_of(node))}"


class _Costs:
    def __init__(self, step: CompiledStep, instructions: Mapping[str, float]) -> None:
        self._shape, self._elements, self._instructions = step.shape, step.elements, instructions
        self._results = set(step.graph.outputs.values())

    def bytes(self, tensors: Iterable[Tensor]) -> float:
        return sum(self._elements(x) * x.dtype.itemsize for x in set(tensors))

    def _traffic(self, node: Node) -> float:
        return self.bytes([*_inputs(node), *results_of(node)])

    def of(self, node: Node) -> Iterable[Work]:
        if node.domain != traits.KERNELS:
            return self._standard(node)
        kernel = kernels.kernel_of(node)
        if (cost := getattr(self, f"_kernel_{kernel.function}", None)) is None:
            raise NotImplementedError(f"The estimate has no cost for the kernel {kernel.function}.")
        return cost(node, kernels.arguments_of(node, kernel))

    def _standard(self, node: Node) -> Iterator[Work]:
        """The runtime's own kernels."""
        operator, inputs, outputs = node.operator, _inputs(node), node.outputs
        size, written = self._traffic(node), self.bytes(outputs)
        elements = sum(map(self._elements, outputs))
        if operator in traits.VIEW:
            yield Work("copies", 2 * written) if outputs[0] in self._results else ON_HOST
        elif not elements:  # the runtime launches nothing
            yield ON_HOST
        elif operator in ("MatMul", "Gemm"):
            columns = self._shape(outputs[0])[-1]
            inner = self._shape(inputs[0])[0 if node.attr("transA") else -1]
            if len(inputs) == 3:  # it is copied into the result, which cuBLAS then reads
                yield Work("copies", self.bytes(inputs[2:]) + written)
                size = self.bytes(inputs[:2]) + 2 * written
            yield work.matmul(elements // columns, columns, inner, inputs[0].dtype.itemsize, size)
        elif operator in _COPIES:
            yield Work("copies", min(size, 2 * written), instructions=INDEXED * elements)
        elif operator in traits.GATHER:
            size = 2 * written + self.bytes(inputs[1:])
            yield Work("gathers and scatters", size, instructions=INDEXED * elements)
        elif operator in _SCATTERS:  # the data is copied, and each update reads and writes it
            _, indices, updates = inputs
            yield Work("gathers and scatters", 2 * written)
            size, count = self.bytes([indices]) + 3 * self.bytes([updates]), self._elements(updates)
            yield Work("gathers and scatters", size, instructions=INDEXED * count)
        elif operator in _POOLS:
            yield Work("pools", size, instructions=INDEXED * self._elements(inputs[0]))
        elif operator in (*traits.REDUCTION, *traits.SOFTMAX, "ArgMax", "CumSum"):
            yield Work("loops", size, instructions=INDEXED * self._elements(inputs[0]))
        elif operator in traits.ELEMENTWISE:
            is_flat = {self._elements(x) for x in inputs} <= {1, elements}
            yield Work("loops", size, instructions=(VECTORIZED if is_flat else INDEXED) * elements)
        else:
            raise NotImplementedError(f"The estimate has no cost for {node}.")

    def _kernel_loops(self, node: Node, arguments: kernels.Arguments) -> Iterator[Work]:
        inputs, views = _inputs(node), arguments["views"]
        extents, read = [1] * arguments["loops"], dict.fromkeys(inputs, 0)
        for x, view in zip(inputs, views, strict=False):
            axes = list(zip(view["axes"], self._shape(x), strict=False))
            sizes = [whole if axis["size"] < 0 else axis["size"] for axis, whole in axes]
            read[x] = min(read[x] + math.prod(sizes), self._elements(x))
            for (axis, _), size in zip(axes, sizes, strict=True):
                if size != 1:
                    extents[axis["loop"]] = size
        size = sum(count * x.dtype.itemsize for x, count in read.items())
        each = self._instructions[kernels.kernel_of(node).helpers.source]
        has_sums = any(view["kind"] for view in views)  # a second kernel adds up the blocks' sums
        size += self.bytes(results_of(node))
        yield Work("loops", size, instructions=each * math.prod(extents), launches=1 + has_sums)

    def _kernel_flatten(self, node: Node, arguments: kernels.Arguments) -> Iterator[Work]:
        """Its further inputs only order it."""
        yield Work("copies", self.bytes([*_inputs(node)[: arguments["count"]], *results_of(node)]))

    def _kernel_matmul_sum(self, node: Node, _arguments: kernels.Arguments) -> Iterator[Work]:
        """Each matmul but the first reads the result too."""
        factors, (y,) = _inputs(node), results_of(node)
        columns = self._shape(y)[-1]
        rows = self._elements(y) // columns
        for term, (a, b) in enumerate(zip(factors[::2], factors[1::2], strict=True)):
            size = self.bytes([a, b]) + self.bytes([y]) * (2 if term else 1)
            yield work.matmul(rows, columns, self._shape(a)[-1], y.dtype.itemsize, size)

    def _kernel_convolution(self, node: Node, arguments: kernels.Arguments) -> Iterator[Work]:
        """The result is one of x, w and y. The inputs are y and w, x and y, or x and w."""
        (a, b, *_), (result,) = _inputs(node), results_of(node)
        w, y = [(b, a), (result, b), (b, result)][arguments["result"]]
        _, *window, channels = self._shape(w)
        yield work.convolution(self._elements(y), math.prod(window), channels, self._traffic(node))

    def _kernel_max_pool(self, node: Node, arguments: kernels.Arguments) -> Iterator[Work]:
        """Either pass goes over each tap of each window once, in 16-byte loads."""
        windows = min(self._elements(x) for x in (node.input(), node.outputs[0]))
        taps = windows * math.prod(arguments["window"]["kernel"])
        yield Work("pools", self._traffic(node), instructions=VECTORIZED * taps)

    _kernel_max_pool_gradient = _kernel_max_pool

    def _kernel_rotate_axes(self, node: Node, _arguments: kernels.Arguments) -> Iterator[Work]:
        elements = self._elements(node.input())
        yield Work("copies", self._traffic(node), instructions=INDEXED * elements)

    def _attention(self, node: Node, unit: str, is_causal: bool = False) -> Iterator[Work]:
        (batch, queries, heads, head), (_, keys, _, _) = map(self._shape, node.inputs[:2])
        is_backward = kernels.kernel_of(node).function.endswith("gradient")
        yield work.attention(
            batch * heads * queries * keys,
            head,
            self._traffic(node),
            is_causal=is_causal,
            is_backward=is_backward,
            unit=unit,
        )

    def _kernel_attention(self, node: Node, _arguments: kernels.Arguments) -> Iterator[Work]:
        return self._attention(node, "attention in float32")

    _kernel_attention_gradient = _kernel_attention

    def _kernel_cudnn_attention(self, node: Node, arguments: kernels.Arguments) -> Iterator[Work]:
        """A band narrower than the causal one is not credited."""
        unit = "attention"
        if arguments["has_bias"]:
            is_dense = self._shape(node.input(3))[2] > 1
            unit = (
                "attention with a dense bias" if is_dense else "attention with a bias for each key"
            )
        yield from self._attention(node, unit, is_causal=arguments["ahead"] >= 0)
        if arguments["has_bias"] and kernels.kernel_of(node).function == "cudnn_attention":
            yield Work("attention", self.bytes(results_of(node)[1:]))  # it clears the blind rows

    _kernel_cudnn_attention_gradient = _kernel_cudnn_attention

    def _kernel_linear_cross_entropy(
        self, node: Node, arguments: kernels.Arguments
    ) -> Iterator[Work]:
        """A chunk's logits are float32, and read twice. Their gradient has the factors' type."""
        terms = arguments["terms"][: arguments["term_count"]]
        factors = _inputs(node)[2 + arguments["has_gradients"] :: 2]
        rows, classes = self._elements(node.input()), arguments["classes"]
        chunks = math.ceil(rows / arguments["chunk_rows"])
        count = rows // chunks
        logits, itemsize = count * classes, factors[0].dtype.itemsize
        for _ in range(chunks):
            for x, term in zip(factors, terms, strict=False):
                width = self._shape(x)[-1]
                x_bytes, w_bytes = count * width * itemsize, width * classes * itemsize
                yield work.matmul(count, classes, width, itemsize, x_bytes + w_bytes + 4 * logits)
                size = itemsize * logits + x_bytes + w_bytes
                if term["wants_dx"]:
                    yield work.matmul(count, width, classes, itemsize, size + x_bytes)
                if term["wants_dw"]:  # it adds to the float32 sum of the chunks before
                    yield work.matmul(width, classes, count, itemsize, size + 3 * w_bytes)
            yield Work("loops", (2 * 4 + itemsize) * logits, instructions=4 * VECTORIZED * logits)
