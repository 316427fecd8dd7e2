"""Losses with options. docs/losses.md describes each, and how to write your own."""

from collections.abc import Callable
from functools import partial

from ortgrad.losses.classification import BCEWithLogits, CausalLM, CrossEntropy, KLDivergence
from ortgrad.losses.contrastive import Contrastive
from ortgrad.losses.ctc import CTC
from ortgrad.losses.embeddings import CosineSimilarity, MultipleNegatives, Triplet, pool
from ortgrad.losses.imbalance import Dice, Focal
from ortgrad.losses.objective import Loss, Target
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
    "pool",
]

BY_NAME: dict[str, Callable[..., Loss]] = {
    "cross_entropy": CrossEntropy,
    "soft_cross_entropy": partial(CrossEntropy, soft_targets=True),
    "causal_lm": CausalLM,
    "bce_with_logits": BCEWithLogits,
    "mse": MSE,
    "l1": L1,
    "huber": Huber,
    "kl_div": KLDivergence,
    "contrastive": Contrastive,
    "multiple_negatives": MultipleNegatives,
    "cosine_similarity": CosineSimilarity,
    "triplet": Triplet,
    "ctc": CTC,
    "dice": Dice,
    "focal": Focal,
}
