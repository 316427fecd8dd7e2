"""The work of eager PyTorch's step: what it dispatches, recorded on tensors that hold no data.

PyTorch is taken at its best. Activations are channels last and never transposed, BatchNorm and
LayerNorm make the fewest passes they can, attention is fused, and so is AdamW.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from models.lora import add_adapters
from models.zoo import MASK
from scripts.benchmark.workloads import Workload
from scripts.estimate import work
from scripts.estimate.work import INDEXED, ON_HOST, VECTORIZED, Work

_TENSORS_PER_LAUNCH = 36  # of the fused AdamW, whose arguments must fit in 4 KB
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}
_FILLS = {"arange", "zeros", "ones", "ones_like", "zeros_like", "new_zeros", "full", "fill_"}
# How many times the kernels of each read their large inputs.
_READS = {
    **dict.fromkeys(["sum", "mean", "all", "native_layer_norm"], 1),
    **dict.fromkeys(["native_batch_norm", "native_batch_norm_backward"], 2),  # statistics, results
    "native_layer_norm_backward": 2,  # for the input's gradient, and for the weights'
}


def queue(workload: Workload) -> list[Work]:
    """Under autocast to bf16."""
    if workload.padded and MASK in workload.architecture.signature:
        raise NotImplementedError("The estimate covers batches without padding.")
    with torch.device("meta"):
        module = workload.architecture.build().train(workload.architecture.training)
        if workload.lora_rank:
            add_adapters(module, workload.lora_rank, torch.bfloat16)
    arrays = workload.batches()[0].values()
    *inputs, target = (torch.from_numpy(array).to("meta") for array in arrays)
    with Recorder() as recorder:
        with _CudaAutocast():
            loss = functional.cross_entropy(module(*inputs).flatten(0, -2), target.flatten())
        loss.backward()
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    launches = 2 * math.ceil(len(trained) / _TENSORS_PER_LAUNCH)  # half of them count the steps
    # It reads a weight, its gradient and two moments, and writes three of them.
    update = Work("loops", 7 * _bytes(trained), launches=launches, label="_fused_adamw_")
    return [*(work.upload(array.nbytes) for array in arrays), *recorder.queue, update]


class _CudaAutocast(TorchFunctionMode):
    """Autocast's policy and attention's backend on CUDA, which a build without it cannot apply."""

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        keywords = keywords or {}

        def in_type(dtype: torch.dtype):
            return tree_map_only(Tensor, lambda x: x.to(dtype), arguments)

        if function in (functional.linear, torch.conv2d, torch.addmm):
            return function(*in_type(torch.bfloat16), **keywords)
        if function is functional.layer_norm:
            return function(*in_type(torch.float32), **keywords)
        if function is functional.cross_entropy:  # only the second of its two parts is widened
            logits, target = arguments
            return functional.nll_loss(logits.log_softmax(-1).float(), target)
        if function is functional.scaled_dot_product_attention:
            assert keywords["attn_mask"] is None
            fused = torch.ops.aten._scaled_dot_product_flash_attention
            return fused(*in_type(torch.bfloat16), 0.0, keywords["is_causal"])[0]
        return function(*arguments, **keywords)


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.queue: list[Work] = []

    def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        if name == "_local_scalar_dense":  # Transformers asks whether the mask is all ones
            self.queue.append(replace(ON_HOST, waits=True))
            return True
        result = function(*arguments, **keywords or {})
        inputs, outputs = _tensors(arguments), _tensors(result)
        if function.is_view or name in _NO_KERNEL:
            self.queue.append(ON_HOST)
        else:
            label = f"{name} {_listed(inputs)} → {_listed(outputs)}"
            parts = _costs(name, function.tags, arguments, inputs, outputs)
            self.queue += [replace(part, label=label) for part in parts]
        return result


def _costs(
    name: str, tags: list[torch.Tag], arguments: tuple, inputs: list[Tensor], outputs: list[Tensor]
) -> Iterator[Work]:
    y, read, written = outputs[0], _bytes(inputs), _bytes(outputs)
    size = read + written
    if name in ("mm", "addmm", "bmm"):  # a bias is added in the matmul's epilogue
        columns, inner = y.shape[-1], inputs[-1].shape[-2]
        yield work.matmul(y.numel() // columns, columns, inner, y.itemsize, size)
    elif name == "convolution":
        if not inputs[0].requires_grad:  # the batch's images come with their channels first
            yield Work("copies", 2 * _bytes(inputs[:1]), instructions=INDEXED * inputs[0].numel())
        yield _convolution(*inputs[:2], y)
    elif name == "convolution_backward":
        dy, x, w = inputs
        yield from [_convolution(x, w, dy)] * sum(arguments[-1][:2])
    elif name.startswith("_scaled_dot_product_flash_attention"):
        is_backward = name.endswith("backward")
        q, k = inputs[is_backward : is_backward + 2]
        is_causal = any(argument is True for argument in arguments)
        scores = math.prod(q.shape[:3]) * k.shape[2]
        yield work.attention(
            scores, q.shape[3], size, is_causal=is_causal, is_backward=is_backward, unit="attention"
        )
    elif name in _READS:
        yield Work("loops", _READS[name] * read + written, launches=_READS[name])
    elif name in ("_log_softmax", "_log_softmax_backward_data"):  # a long row is read again
        yield Work("loops", size + _bytes(inputs[:1]), instructions=4 * VECTORIZED * y.numel())
    elif name == "nll_loss_forward":
        yield Work("gathers and scatters", 2 * _bytes(inputs[1:]))
    elif name in ("embedding", "gather", "index"):
        size = 2 * written + _bytes(inputs[1:])
        yield Work("gathers and scatters", size, instructions=VECTORIZED * y.numel())
    elif name == "nll_loss_backward":  # zeros, and one element of each row
        yield Work("gathers and scatters", written, launches=2)
    elif name == "embedding_dense_backward":  # it sorts the indices, and sums equal ones
        yield Work("gathers and scatters", size, launches=8)
    elif name in ("slice_backward", "select_backward"):
        yield Work("copies", written)
        yield Work("copies", 2 * read, instructions=INDEXED * inputs[0].numel())
    elif name.startswith("max_pool2d"):
        yield Work("pools", size, instructions=INDEXED * max(x.numel() for x in inputs))
    elif name in _FILLS:
        yield Work("copies", written)
    elif name == "cat":
        yield Work("copies", size, instructions=INDEXED * y.numel())
    elif name in ("_to_copy", "clone") or torch.Tag.pointwise in tags:
        is_flat = all(x.numel() == 1 or _lies_like(x, y) for x in inputs)
        each = VECTORIZED if is_flat else INDEXED
        yield Work("copies" if name == "clone" else "loops", size, instructions=each * y.numel())
    else:
        raise NotImplementedError(f"The estimate has no cost for PyTorch's {name}.")


def _convolution(x: Tensor, w: Tensor, y: Tensor) -> Work:
    return work.convolution(y.numel(), math.prod(w.shape[2:]), w.shape[1], _bytes([x, w, y]))


def _lies_like(x: Tensor, y: Tensor) -> bool:
    strides = zip(x.shape, x.stride(), y.stride(), strict=False)
    return x.shape == y.shape and all(size == 1 or ours == other for size, ours, other in strides)


def _tensors(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _bytes(tensors: Iterable[Tensor]) -> int:
    """An expanded tensor is read once."""
    return sum(
        x.itemsize * math.prod(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors
    )


def _listed(tensors: Iterable[Tensor]) -> str:
    return " ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)
