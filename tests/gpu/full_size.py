"""A benchmark row's gradients from PyTorch and from ortgrad, by PyTorch's names.

No fixed tolerance suits a deep network, in which rounding moves many inputs of ReLU across the
kink. So a tensor is judged by what the same rounding does to PyTorch's gradient.
"""

import gc

import numpy as np
import onnx
import torch

from models.lora import add_adapters
from models.networks import Residual
from models.twin import Twin
from ortgrad import LoRA, Trainer, optim
from tests.oracle import ON_STAND_INS
from tests.regression.compare import FLOOR, TOLERANCE

SLACK = {"fp32": 4, "bf16": 2.5}  # times PyTorch's own error


class Row:
    """`exact` has PyTorch's gradients in float32, and `rounded` its gradients in each precision."""

    def __init__(self, workload, device):
        self._device, self._batch, rank = device, workload.batches()[0], workload.lora_rank
        self._path, module = workload.architecture.export(), workload.architecture.module()
        self._lora = LoRA(rank, targets="*_proj") if rank else None
        if rank:
            add_adapters(module, rank, torch.float)
        self._names = _Adapters() if rank else Twin(module, onnx.load(self._path))
        _condition(module)
        self._weights = {name: w.detach().numpy().copy() for name, w in _trained(module).items()}

        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        module.to("cpu" if ON_STAND_INS else device)
        self.exact = _gradients(module, self._batch)
        _move_last_bits(module)
        self.rounded = {"fp32": _gradients(module, self._batch)}
        for weight in module.parameters():
            if not weight.requires_grad:  # as the benchmark stores a frozen base
                weight.data = weight.data.bfloat16()
        self.rounded["bf16"] = _gradients(module, self._batch, autocast=True)
        module.to("meta")  # frees the card
        gc.collect()
        torch.cuda.empty_cache()

    def by_ortgrad(self, precision):
        options = {"device": self._device, "precision": precision, "tf32": False}
        with Trainer(self._path, "cross_entropy", optim.SGD(0), lora=self._lora, **options) as made:
            made.parameters = self._names.spread(self._weights)
            return self._names.collect(made.gradients(self._batch))


def judge(found, exact, rounded, slack):
    """A summary, and a line for each tensor that is off, the worst first."""
    assert {n: g.shape for n, g in found.items()} == {n: g.shape for n, g in exact.items()}
    norms, errors, own = (
        np.array([np.linalg.norm(a[name] - b[name] if b else a[name]) for name in exact])
        for a, b in ((exact, None), (found, exact), (rounded, exact))
    )
    total = np.linalg.norm(norms)
    # PyTorch's error in a small tensor can be tiny by chance, so its usual error counts too.
    usual = np.median(own[norms > 0] / norms[norms > 0])
    floor = max(FLOOR * total, 1e-3 * np.linalg.norm(own))  # for gradients that are truly zero
    allowed = np.maximum(slack * own, np.maximum(max(slack * usual, TOLERANCE) * norms, floor))
    shares, names = np.nan_to_num(errors / allowed, nan=np.inf), list(exact)
    summary = (
        f"{len(names)} tensors are off by {np.linalg.norm(errors) / total:.1e} in all, and "
        f"PyTorch's by {np.linalg.norm(own) / total:.1e}. The worst, {names[shares.argmax()]}, "
        f"uses {shares.max():.0%} of its tolerance. Rounding drowns {np.sum(allowed >= norms)}"
    )
    return summary, [
        f"{names[i]} is off by {errors[i]:.3g} and PyTorch's by {own[i]:.3g}, "
        f"with a norm of {norms[i]:.3g}"
        for i in np.argsort(-shares)
        if shares[i] > 1
    ]


class _Adapters:
    """A `Twin` for LoRA, whose factors ortgrad keeps transposed."""

    def spread(self, arrays):
        return {f"{n[:-1]}lora_{n[-1].upper()}": x.T.copy() for n, x in arrays.items()}

    def collect(self, gradients):
        return {n[: -len("lora_A")] + n[-1].lower(): np.array(x).T for n, x in gradients.items()}


def _trained(module):
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


@torch.no_grad()
def _condition(module):
    """Give the weights values at which every gradient tells something."""
    random = torch.Generator().manual_seed(0)
    for name, weight in _trained(module).items():
        if name.endswith("_proj.b"):  # an adapter's second factor is zero, and hides the first
            weight.normal_(0, 0.02, generator=random)
    for block in module.modules():
        if isinstance(block, Residual):  # or bf16 puts PyTorch's own ResNet-50 off by over 100 %
            [*block.body.modules()][-1].weight.mul_(0.1)


@torch.no_grad()
def _move_last_bits(module):
    """By about as much as another order of summing moves a layer's results."""
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.addcmul_(weight, torch.randn_like(weight), value=2**-21)


def _gradients(module, batch, autocast=False):
    trained = _trained(module)
    device = next(iter(trained.values())).device
    *inputs, target = (torch.from_numpy(array).to(device) for array in batch.values())
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        loss = torch.nn.functional.cross_entropy(module(*inputs).flatten(0, -2), target.flatten())
    found = torch.autograd.grad(loss, list(trained.values()))
    return {name: gradient.cpu().numpy() for name, gradient in zip(trained, found, strict=True)}
