"""`Trainer`: the public face of this package."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Self

from gradient_builders.catalogue import RuleBook, Rules
from gradient_builders.core import Array
from ortgrad.files import StrPath
from ortgrad.graph.export import with_weights
from ortgrad.graph.names import Patterns
from ortgrad.graph.normalize import InputShapes, load
from ortgrad.graph.read import ModelLike
from ortgrad.graph.save import save
from ortgrad.optim import Optimizer, as_optimizer
from ortgrad.runtime import Providers, choose_device, release_memory
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.engine import Engine
from ortgrad.trainer.feeding import Feeder
from ortgrad.training.losses import LossLike
from ortgrad.training.modes import BatchNormMode
from ortgrad.training.step import Step
from ortgrad.training.task import Task


class Trainer:
    def __init__(
        self,
        model: ModelLike,
        loss: LossLike = "cross_entropy",
        optimizer: str | Optimizer = "adamw",
        *,
        output: str | None = None,
        target: str = "target",
        train: Patterns | None = None,
        freeze: Patterns | None = None,
        stop: Patterns = (),
        rules: Rules | None = None,
        node_rules: Rules | None = None,
        materialize_grads: bool = False,
        batch_norm: BatchNormMode = "auto",
        dropout: bool | None = None,
        input_shapes: InputShapes | None = None,
        accumulate: int = 1,
        device: str = "auto",
        providers: Providers | None = None,
        tf32: bool = True,
        threads: int | None = None,
        custom_ops: Sequence[StrPath] = (),
        random_seed: int = 0,
    ) -> None:
        self.optimizer = as_optimizer(optimizer)
        self._backend = Backend(
            choose_device(device, providers=providers, tf32=tf32), threads, custom_ops
        )
        book = RuleBook(rules, node_rules)
        self._task = Task(
            load(model, book, input_shapes),
            loss,
            rules=book,
            output=output,
            label=target,
            train=train,
            freeze=freeze,
            stop=stop,
            batch_norm=batch_norm,
            dropout=dropout,
            target=self._backend.target,
            block=self._backend.block,
        )
        step = Step(
            self._task, self.optimizer, materialize_grads=materialize_grads, accumulate=accumulate
        )
        self._feeder = Feeder(self._task)
        self._engine = Engine(step, self._backend, random_seed)

    def step(self, batch: Any) -> float:
        self._engine.compute(self._feeder.filled(self._feeder.check(batch)))
        if not self._engine.apply():
            warnings.warn(
                "The loss or a gradient is not finite: step skipped.", RuntimeWarning, stacklevel=2
            )
        return self._engine.loss

    @property
    def parameters(self) -> dict[str, Array]:
        return {name: self._engine.state.buffers[name].numpy() for name in self._task.parameters}

    def export(self, path: StrPath) -> None:
        weights = {name: self._engine.state.buffers[name].numpy() for name in self._task.state}
        save(with_weights(self._task.model, weights), path)

    def close(self) -> None:
        self._backend.close()
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
