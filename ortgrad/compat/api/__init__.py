"""The training loop's four classes."""

from ortgrad.compat.api.module import Module
from ortgrad.compat.api.optimizer import LinearLRScheduler, Optimizer
from ortgrad.compat.api.state import CheckpointState

__all__ = ["CheckpointState", "LinearLRScheduler", "Module", "Optimizer"]
