"""What is to be trained, as `Trainer` and `convert` are told it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from gradient_builders.core import DeviceKind, Target
from ortgrad.arguments import pick, require
from ortgrad.autodiff.options import GradientOptions
from ortgrad.compiler.precision import Precision
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Patterns
from ortgrad.graph.read import ModelLike
from ortgrad.model.choice import choose_parameters
from ortgrad.model.edits import Edits, load_edited
from ortgrad.model.repairs import Repairs


@dataclass(frozen=True)
class TaskOptions:
    """`Trainer` describes them. `target` is the label's key, and `gradients.target` the device."""

    output: str | None = None
    target: str = "target"
    teacher: ModelLike | None = None
    train: Patterns | None = None
    freeze: Patterns | None = None
    dropout: bool | None = None
    precision: Precision = "fp32"
    edits: Edits = field(default_factory=Edits)
    gradients: GradientOptions = field(default_factory=GradientOptions)

    def __post_init__(self) -> None:
        target = self.target
        require(isinstance(target, str), "target", type(target), "the label's key, a string")

    @staticmethod
    def among(arguments: Mapping[str, Any], device: Target | DeviceKind = "cpu") -> "TaskOptions":
        gradients = pick(GradientOptions, arguments, target=device)
        return pick(TaskOptions, arguments, edits=pick(Edits, arguments), gradients=gradients)

    def with_repairs(self, repairs: Repairs) -> "TaskOptions":
        return replace(self, gradients=replace(self.gradients, **vars(repairs.repairs)))

    def load(self, model: ModelLike) -> Graph:
        def trained(graph: Graph) -> list[str]:
            return choose_parameters(graph, self.train, self.freeze).trained

        how, is_chosen = self.gradients, self.train is not None or self.freeze
        choice = trained if is_chosen else None
        return load_edited(model, self.edits, how.normalize, how.padding_idx, how.repairs, choice)


EDIT_KEYWORDS = [*Edits.__annotations__, "tie", "untie", "rules", "input_shapes", "padding_idx"]
KEYWORDS = [
    option.name
    for record in (TaskOptions, GradientOptions, Edits)
    for option in fields(record)
    if option.name not in ("edits", "gradients")
]
