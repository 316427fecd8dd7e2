"""Losses with options. docs/losses.md describes each, and how to write your own."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.names import select
from ortgrad.losses.classification import BCEWithLogits, CausalLM, CrossEntropy, KLDivergence
from ortgrad.losses.contrastive import Contrastive
from ortgrad.losses.ctc import CTC
from ortgrad.losses.embeddings import CosineSimilarity, MultipleNegatives, Triplet, pool
from ortgrad.losses.imbalance import Dice, Focal
from ortgrad.losses.objective import Loss, Target
from ortgrad.losses.preferences import DPO, BradleyTerry
from ortgrad.losses.regression import L1, MSE, Huber
from ortgrad.losses.reinforcement import GRPO

__all__ = [
    "CTC",
    "DPO",
    "GRPO",
    "L1",
    "MSE",
    "BCEWithLogits",
    "BradleyTerry",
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
    "dpo": DPO,
    "grpo": GRPO,
    "bradley_terry": BradleyTerry,
}


def by_name(name: str, /, **settings: Any) -> Loss:
    """The loss that `Trainer` takes this name for, with other settings than its defaults."""
    make = BY_NAME[select(name, BY_NAME, "built-in loss", globs_over=())[0]]
    select(settings, inspect.signature(make).parameters, f"setting of {name}", globs_over=())
    try:
        return make(**settings)
    except (TypeError, ValueError) as error:
        raise OrtgradError(f"{name} cannot take {quoted(settings)}: {error}.") from error
