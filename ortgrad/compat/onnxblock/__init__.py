"""Blocks, from which custom losses and optimizers are put together."""

from ortgrad.compat.onnxblock import blocks, loss, optim
from ortgrad.compat.onnxblock.blocks import Block

__all__ = ["Block", "blocks", "loss", "optim"]
