"""The stock optimizers, with onnxruntime-training's defaults."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import onnx

from ortgrad.artifacts.ort_training.optimizer import AdamWSettings, optimizer_model
from ortgrad.compat.onnxblock.context import current_base


@dataclass
class ClipGradNorm:
    max_norm: float


class _Optimizer(ABC):
    @abstractmethod
    def to_model_proto(self) -> onnx.ModelProto: ...

    def __call__(self, parameters: object) -> str:
        """Fill an `empty_base`. The model is the same for any parameters."""
        current_base().CopyFrom(model := self.to_model_proto())
        return str(model.graph.output[0].name)


@dataclass
class SGD(_Optimizer):
    clip_grad: ClipGradNorm | None = None

    def to_model_proto(self) -> onnx.ModelProto:
        return optimizer_model(None, self.clip_grad.max_norm if self.clip_grad else None)


@dataclass
class AdamW(_Optimizer):
    """In Hugging Face's form."""

    bias_correction: bool = True
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
    weight_decay: float = 0.0
    clip_grad: ClipGradNorm | None = None

    def to_model_proto(self) -> onnx.ModelProto:
        settings = AdamWSettings(
            *self.betas, self.eps, self.weight_decay, self.bias_correction, adam_mode=1
        )
        return optimizer_model(settings, self.clip_grad.max_norm if self.clip_grad else None)
