"""Optimizers, with PyTorch's argument names, defaults and arithmetic.

All of them also take `groups`, `schedule`, `clip_norm`, `clip_value`, `maximize` and `privacy`:
see `Optimizer`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_number, require
from ortgrad.graph.names import select
from ortgrad.optim import transformations
from ortgrad.optim.base import Optimizer, Schedule
from ortgrad.optim.privacy import Privacy
from ortgrad.optim.transformations import Transformation

__all__ = [
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "Optimizer",
    "Privacy",
    "RMSprop",
    "Schedule",
    "SparseAdam",
    "by_name",
]


def _when(condition: object, transform: Transformation) -> list[Transformation]:
    return [transform] if condition else []


@dataclass(frozen=True)
class SGD(Optimizer):
    """Without momentum and weight decay, it touches only an embedding's rows in the batch."""

    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.dampening or not self.momentum):
            raise OrtgradError("nesterov needs a momentum, such as 0.9, and no dampening.")

    def chain(self) -> list[Transformation]:
        velocity = transformations.momentum(self.momentum, self.dampening, nesterov=self.nesterov)
        return [
            *_when(self.weight_decay, transformations.l2_penalty(self.weight_decay)),
            *_when(self.momentum, velocity),
        ]

    @property
    def leaves_other_rows(self) -> bool:
        return not self.chain()


@dataclass(frozen=True)
class Adam(Optimizer):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False

    def chain(self) -> list[Transformation]:
        return [
            *_when(self.weight_decay, transformations.l2_penalty(self.weight_decay)),
            transformations.adam(self.betas, self.eps, amsgrad=self.amsgrad),
        ]


@dataclass(frozen=True)
class AdamW(Adam):
    weight_decay: float = 1e-2

    def chain(self) -> list[Transformation]:
        return [
            *_when(self.weight_decay, transformations.decoupled_decay(self.weight_decay)),
            transformations.adam(self.betas, self.eps, amsgrad=self.amsgrad),
        ]


@dataclass(frozen=True)
class SparseAdam(Optimizer):
    """Adam on only an embedding's rows in the batch. Of any other weight, all rows are used."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def chain(self) -> list[Transformation]:
        return [transformations.adam(self.betas, self.eps, raw_eps=True)]

    @property
    def leaves_other_rows(self) -> bool:
        return True


@dataclass(frozen=True)
class RMSprop(Optimizer):
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    def chain(self) -> list[Transformation]:
        return [
            *_when(self.weight_decay, transformations.l2_penalty(self.weight_decay)),
            transformations.root_mean_square(self.alpha, self.eps, centered=self.centered),
            *_when(self.momentum, transformations.momentum(self.momentum)),
        ]


@dataclass(frozen=True)
class Adagrad(Optimizer):
    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def chain(self) -> list[Transformation]:
        return [
            *_when(self.weight_decay, transformations.l2_penalty(self.weight_decay)),
            *_when(self.lr_decay, transformations.inverse_time_decay(self.lr_decay)),
            transformations.root_sum_square(self.initial_accumulator_value, self.eps),
        ]


@dataclass(frozen=True)
class Lion(Optimizer):
    """From "Symbolic Discovery of Optimization Algorithms" (Chen et al., 2023)."""

    lr: float = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0

    def chain(self) -> list[Transformation]:
        return [
            *_when(self.weight_decay, transformations.decoupled_decay(self.weight_decay)),
            transformations.sign_momentum(self.betas),
        ]


@dataclass(frozen=True)
class Adafactor(Optimizer):
    """It keeps one number for each row and each column of a matrix, where Adam keeps two matrices.

    Attributes:
        lr: Relative: a step moves a parameter by at most this share of its root mean square.
        beta2_decay: Step n enters the second moments with the weight n ** beta2_decay.
        eps: The least root of a second moment (None is the type's epsilon), and the least root
            mean square that a parameter is taken to have.
        d: The update is clipped to this root mean square.
    """

    lr: float = 1e-2
    beta2_decay: float = -0.8
    eps: tuple[float | None, float] = (None, 1e-3)
    d: float = 1.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("d", self.d, least=1)
        is_pair = isinstance(self.eps, Sequence) and len(self.eps) == 2
        require(is_pair, "eps", self.eps, "two numbers, such as (None, 1e-3)")
        if self.eps[0] is not None:
            check_number("eps[0]", self.eps[0])
        check_number("eps[1]", self.eps[1])

    def chain(self) -> list[Transformation]:
        return [
            *_when(self.weight_decay, transformations.decoupled_decay(self.weight_decay)),
            transformations.inverse_sqrt_cap,
            transformations.factored_root_mean_square(self.beta2_decay, self.eps[0]),
            transformations.clip_by_rms(self.d),
            transformations.scale_by_weight_rms(self.eps[1]),
        ]

    @property
    def is_elementwise(self) -> bool:
        return False


_BY_NAME: dict[str, Optimizer] = {
    "sgd": SGD(),
    "adam": Adam(),
    "adamw": AdamW(),
    "sparse_adam": SparseAdam(),
    "rmsprop": RMSprop(),
    "adagrad": Adagrad(),
    "lion": Lion(),
    "adafactor": Adafactor(),
}


def by_name(name: str, /, **settings: Any) -> Optimizer:
    """The optimizer that `Trainer` takes this name for, with other settings than its defaults."""
    return as_optimizer(name).changed(settings)


def as_optimizer(optimizer: str | Optimizer) -> Optimizer:
    """An optimizer as it is, or the one of this name with its defaults."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    if not isinstance(optimizer, str):
        raise OrtgradError(
            f"The optimizer is of type {type(optimizer).__name__}. Give a name, or one made "
            "from ortgrad.optim, such as ortgrad.optim.AdamW(lr=1e-3)."
        )
    return _BY_NAME[select(optimizer.lower(), _BY_NAME, "optimizer", globs_over=())[0]]
