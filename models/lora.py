"""LoRA in plain PyTorch: PEFT's arithmetic at a scale of 1, without its casts of the input."""

import torch
from torch import Tensor, nn

from models.architecture import initial_lora_a


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.a = nn.Parameter(torch.tensor(initial_lora_a(base.in_features, rank).T.copy()))
        self.b = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + nn.functional.linear(nn.functional.linear(x, self.a), self.b)


def add_adapters(network: nn.Module, rank: int, base_type: torch.dtype) -> None:
    """Freeze the weights in `base_type`, and adapt every linear layer but the vocabulary's."""
    for weight in network.requires_grad_(False).parameters():
        weight.data = weight.data.to(base_type)
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear) and name != "lm_head":
                setattr(parent, name, Adapted(layer, rank))
