"""What is to be trained, as `Trainer` and `convert` are told it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from gradient_builders.errors import OrtgradError
from ortgrad.arguments import require
from ortgrad.autodiff.options import GradientOptions
from ortgrad.compiler.precision import Precision
from ortgrad.graph.names import Patterns
from ortgrad.graph.read import ModelLike
from ortgrad.model.choice import choose_parameters
from ortgrad.model.edits import EditedModel, Edits, LoRA, load_edited
from ortgrad.model.repairs import Repairs


@dataclass(frozen=True)
class TaskOptions:
    """The options of `Trainer` that define a task. `target` is the label's key in a batch."""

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

    def with_repairs(self, repairs: Repairs) -> "TaskOptions":
        return replace(self, gradients=replace(self.gradients, **vars(repairs.repairs)))

    def load_per_node(self, model: ModelLike) -> "tuple[TaskOptions, EditedModel] | None":
        """The model as older runs adapted it with these options, if they could."""
        if isinstance(self.edits.lora, LoRA) and not self.edits.per_node:
            options = replace(self, edits=replace(self.edits, per_node=True))
            with suppress(OrtgradError):
                return options, options.load(model)
        return None

    def load(self, model: ModelLike) -> EditedModel:
        def trained(edited: EditedModel) -> list[str]:
            return choose_parameters(edited, self.train, self.freeze).trained

        how, is_chosen = self.gradients, self.train is not None or self.freeze
        choice = trained if is_chosen else None
        return load_edited(model, self.edits, how.normalize, how.padding_idx, how.repairs, choice)
