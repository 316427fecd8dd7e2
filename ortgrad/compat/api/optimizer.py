"""Doing in NumPy what the nodes of an optimizer model say. Current runtimes have none of them."""

import math
import warnings

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.artifacts.ort_training.checkpoint import OptimizerProgress
from ortgrad.artifacts.ort_training.optimizer import ADAMW, CLIP, SGD, AdamWSettings
from ortgrad.compat.api.module import Module
from ortgrad.files import StrPath
from ortgrad.graph.read import read
from ortgrad.guard import guarding


class Optimizer:
    def __init__(self, optimizer_uri: StrPath, module: Module) -> None:
        with guarding(module.state.guard):
            model = read(optimizer_uri)
        nodes = {
            node.op_type: {name: attribute.value for name, attribute in node.attributes.items()}
            for node in model.graph
        }
        if nodes.keys() - {CLIP} not in ({ADAMW}, {SGD}):
            raise OrtgradError(
                f"{quoted(optimizer_uri)} is not the model of AdamW or SGD. Give the "
                "optimizer_model.onnx that generate_artifacts wrote."
            )
        self._adamw = AdamWSettings(**nodes[ADAMW]) if ADAMW in nodes else None
        self._max_norm = nodes[CLIP].get("max_norm", 1.0) if CLIP in nodes else None
        self._state, checkpoint = module.state, module.state.checkpoint
        self.progress = checkpoint.progress = checkpoint.progress or OptimizerProgress()
        for name, weight in checkpoint.trained.items():
            moments = self.progress.moments.setdefault(name, {})
            for key in ("momentum0", "momentum1") if self._adamw else ("momentum0",):
                moments.setdefault(key, np.zeros_like(weight))
        self._rate = OptimizerProgress.initial_lr

    def step(self) -> None:
        """Update with the gradients that have added up. It does not reset them."""
        gradients = {name: p.grad for name, p in self._state.parameters if p.grad is not None}
        if self._max_norm is not None:
            norm = math.sqrt(sum(np.vdot(g, g) for g in gradients.values()))
            for gradient in gradients.values():
                gradient *= min(self._max_norm / (norm + 1e-6), 1.0)
        self.progress.step += 1
        for name, gradient in gradients.items():
            weight = self._state.parameters[name].data
            if self._adamw:
                self._adam(self._adamw, weight, gradient, self.progress.moments[name])
            else:
                weight -= self._rate * gradient

    def get_learning_rate(self) -> float:
        return self._rate

    def set_learning_rate(self, learning_rate: float) -> None:
        self._rate = float(learning_rate)

    def _adam(
        self, settings: AdamWSettings, weight: Array, gradient: Array, moments: dict[str, Array]
    ) -> None:
        first, second = moments["momentum0"], moments["momentum1"]
        first += (1 - settings.alpha) * (gradient - first)
        second += (1 - settings.beta) * (gradient * gradient - second)
        correction1 = correction2 = 1.0  # of each moment's bias
        if settings.correct_bias:
            correction1 = 1 - settings.alpha**self.progress.step
            correction2 = 1 - settings.beta**self.progress.step
        rate = self._rate * math.sqrt(correction2) / correction1
        decay = 1 - self._rate * settings.weight_decay
        if settings.adam_mode:
            weight[...] = decay * (weight - rate * first / (np.sqrt(second) + settings.epsilon))
        else:
            epsilon = settings.epsilon * math.sqrt(correction2)
            weight[...] = decay * weight - rate * first / (np.sqrt(second) + epsilon)


class LinearLRScheduler:
    """The rate rises from 0 to `initial_lr` and falls to 0, by the optimizer's count of steps.

    onnxruntime-training's Python class takes each of the two counts for the other. So does this.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float
    ) -> None:
        if warmup_step_count < total_step_count:
            warnings.warn(
                "As in onnxruntime-training, LinearLRScheduler swaps its two counts, so the rate "
                f"will rise for all {total_step_count} steps. Swap them to have it fall.",
                stacklevel=2,
            )
        self._optimizer, self._warmup, self._total = optimizer, total_step_count, warmup_step_count
        optimizer.progress.initial_lr = initial_lr
        self.step()

    def step(self) -> None:
        progress = self._optimizer.progress
        if progress.step < self._warmup:
            factor = progress.step / self._warmup
        else:
            factor = max(self._total - progress.step, 0) / max(self._total - self._warmup, 1)
        self._optimizer.set_learning_rate(progress.initial_lr * factor)
