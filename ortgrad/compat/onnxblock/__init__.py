"""Blocks, from which custom losses and optimizers are put together."""

from ortgrad.compat.onnxblock import blocks, loss, optim
from ortgrad.compat.onnxblock.blocks import Block
from ortgrad.compat.onnxblock.checkpoint import load_checkpoint_to_model, save_checkpoint
from ortgrad.compat.onnxblock.context import base, custom_op_library, empty_base
from ortgrad.compat.onnxblock.models import ForwardBlock, TrainingBlock

__all__ = [
    "Block",
    "ForwardBlock",
    "TrainingBlock",
    "base",
    "blocks",
    "custom_op_library",
    "empty_base",
    "load_checkpoint_to_model",
    "loss",
    "optim",
    "save_checkpoint",
]
