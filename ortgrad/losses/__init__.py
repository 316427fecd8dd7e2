"""Losses with options. docs/losses.md describes each, and how to write your own."""

from ortgrad.losses.classification import (
    BCEWithLogits,
    CausalLM,
    CrossEntropy,
    KLDivergence,
)
from ortgrad.losses.contrastive import Contrastive
from ortgrad.losses.objective import Target
from ortgrad.losses.regression import L1, MSE, Huber

__all__ = [
    "L1",
    "MSE",
    "BCEWithLogits",
    "CausalLM",
    "Contrastive",
    "CrossEntropy",
    "Huber",
    "KLDivergence",
    "Target",
]
