"""What is to be trained, as `Trainer` and `convert` are told it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradient_builders.core import DeviceKind
from ortgrad.arguments import pick, require
from ortgrad.autodiff.options import GradientOptions
from ortgrad.compiler.precision import Precision
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Patterns
from ortgrad.graph.read import ModelLike
from ortgrad.model.edits import Edits, load_edited
from ortgrad.model.modes import BatchNormMode


@dataclass(frozen=True)
class TaskOptions:
    """`Trainer` describes them. `target` is the label's key, and `gradients.target` the device."""

    output: str | None = None
    target: str = "target"
    teacher: ModelLike | None = None
    train: Patterns | None = None
    freeze: Patterns | None = None
    batch_norm: BatchNormMode = "auto"
    dropout: bool | None = None
    precision: Precision = "fp32"
    edits: Edits = field(default_factory=Edits)
    gradients: GradientOptions = field(default_factory=GradientOptions)

    def __post_init__(self) -> None:
        target = self.target
        require(isinstance(target, str), "target", type(target), "the label's key, a string")

    @staticmethod
    def among(
        arguments: Mapping[str, Any], device: DeviceKind = "cpu", for_kernels: bool = False
    ) -> "TaskOptions":
        gradients = pick(GradientOptions, arguments, target=device, for_kernels=for_kernels)
        return pick(TaskOptions, arguments, edits=pick(Edits, arguments), gradients=gradients)

    def load(self, model: ModelLike) -> Graph:
        return load_edited(model, self.edits, self.gradients.normalize, self.gradients.padding_idx)


EDIT_KEYWORDS = [*Edits.__annotations__, "rules", "input_shapes", "padding_idx"]
KEYWORDS = [
    name
    for record in (TaskOptions, GradientOptions, Edits)
    for name in record.__annotations__
    if name not in ("edits", "gradients", "for_kernels")
]
