"""Networks from Hugging Face's `transformers`, made from a configuration and never downloaded."""

from collections.abc import Sequence

import transformers
from torch import Tensor, nn


class Transformer(nn.Module):
    """The class named `kind`, with positional inputs and only its logits as output."""

    def __init__(self, kind: str, inputs: Sequence[str], **config: object) -> None:
        super().__init__()
        network = getattr(transformers, kind)
        self.network = network(network.config_class(use_cache=False, **config))
        self.inputs = inputs

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(**dict(zip(self.inputs, inputs, strict=True))).logits
