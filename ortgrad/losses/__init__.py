"""Losses with options. docs/losses.md describes each, and how to write your own."""

from ortgrad.losses.attach import by_name
from ortgrad.losses.classification import (
    BCEWithLogits,
    CausalLM,
    CrossEntropy,
    KLDivergence,
)
from ortgrad.losses.contrastive import Contrastive
from ortgrad.losses.ctc import CTC
from ortgrad.losses.embeddings import CosineSimilarity, MultipleNegatives, Triplet, pool
from ortgrad.losses.imbalance import Dice, Focal
from ortgrad.losses.objective import Target
from ortgrad.losses.regression import L1, MSE, Huber

__all__ = [
    "CTC",
    "L1",
    "MSE",
    "BCEWithLogits",
    "CausalLM",
    "Contrastive",
    "CosineSimilarity",
    "CrossEntropy",
    "Dice",
    "Focal",
    "Huber",
    "KLDivergence",
    "MultipleNegatives",
    "Target",
    "Triplet",
    "by_name",
    "pool",
]
