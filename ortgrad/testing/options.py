"""The options of `record` and `compare`: what is computed, and how the model is run."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict

from gradient_builders.catalogue import Rules
from ortgrad.arguments import check_count, check_keywords, require
from ortgrad.autodiff.options import GradientOptions
from ortgrad.compiler.kernels import Kernels
from ortgrad.data.arrays import load_npz
from ortgrad.files import StrPath, as_path
from ortgrad.graph.names import Patterns, as_patterns
from ortgrad.graph.normalize import InputShapes
from ortgrad.losses.attach import LossLike
from ortgrad.model.padding import PaddingIdx
from ortgrad.model.repairs import BatchNormMode
from ortgrad.optim import Optimizer

Inputs = Mapping[str, Any] | StrPath | None


class Options(TypedDict, total=False):
    wrt: Patterns | None
    gradients: bool
    loss: LossLike | None
    optimizer: str | Optimizer
    steps: int
    output: str | None
    target: str
    trainer: Mapping[str, Any]
    random_seed: int

    stop: Patterns
    rules: Rules | None
    node_rules: Rules | None
    input_shapes: InputShapes | None
    padding_idx: PaddingIdx | None
    tie: bool | Patterns | None
    untie: bool | Patterns | None
    detach: bool | None
    batch_norm: BatchNormMode
    custom_ops: Iterable[StrPath]
    device: str
    threads: int | None
    kernels: Kernels


@dataclass(frozen=True)
class Recipe:
    """What is computed. A baseline remembers as much of it as is plain text and numbers."""

    wrt: Patterns | None = None
    gradients: bool = True
    loss: LossLike | None = None
    optimizer: str | Optimizer = "sgd"
    steps: int = 3
    output: str | None = None
    target: str = "target"
    trainer: Mapping[str, Any] = field(default_factory=dict)
    random_seed: int = 0

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("random_seed", self.random_seed, least=0)
        require(isinstance(self.trainer, Mapping), "trainer", self.trainer, "a dict of options")
        if self.wrt is not None:
            object.__setattr__(self, "wrt", as_patterns(self.wrt, "tensor"))


@dataclass(frozen=True)
class Setup(GradientOptions):
    """How a model is differentiated, and where it runs."""

    # Only one of PyTorch's exporters records these rows, and its files should equal the other's.
    padding_idx: PaddingIdx | Literal[False] | None = False
    custom_ops: Iterable[StrPath] = ()
    device: str = "auto"
    threads: int | None = None
    kernels: Kernels = "auto"
    tf32: bool = False

    def keywords(self) -> dict[str, Any]:
        """As `Function` and `Trainer` take them."""
        names = Options.__annotations__.keys() - {f.name for f in fields(Recipe)}
        return {name: getattr(self, name) for name in (*names, "tf32")}


def split(
    caller: Callable[..., object], options: Mapping[str, Any]
) -> tuple[dict[str, Any], Setup]:
    """The fields of a `Recipe` that were given, and the rest."""
    check_keywords(caller, options, Options.__annotations__)
    of_recipe = {f.name: options[f.name] for f in fields(Recipe) if f.name in options}
    return of_recipe, Setup(**{k: v for k, v in options.items() if k not in of_recipe})


def by_name(inputs: Inputs) -> Mapping[str, Any]:
    if isinstance(inputs, str | os.PathLike):
        return load_npz(as_path(inputs))
    require(isinstance(inputs, Mapping | None), "inputs", type(inputs), "a dict or an .npz file")
    return inputs or {}
