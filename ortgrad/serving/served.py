"""A model that is only run: with no backward pass, no optimizer and no state."""

import functools
from collections.abc import Mapping

from gradient_builders.core import DataType, Spec, Tensor, placeholder
from ortgrad.autodiff.options import GradientOptions
from ortgrad.data import DataOptions
from ortgrad.files import StrPath
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer
from ortgrad.graph.normalize import InputShapes
from ortgrad.graph.read import ModelLike
from ortgrad.guard import protect
from ortgrad.losses.attach import LossLike
from ortgrad.model.edits import EditedModel, Edits, load_edited
from ortgrad.model.repairs import Repairs
from ortgrad.step.options import TaskOptions
from ortgrad.step.task import Task
from ortgrad.step.teacher import load_teacher
from ortgrad.trainer.backend import Backend

_FOR_TRAINING = ("random_flip", "random_crop", "packing", "group_by_length")
DATA_OPTIONS = [name for name in vars(DataOptions()) if name not in _FOR_TRAINING]

_AS_IS = Repairs(tie=False, untie=False)


class FrozenTask(Task):
    """A task in which nothing trains, and so one for any model that the runtime can run."""

    def __init__(self, edited: EditedModel, loss: LossLike, options: TaskOptions) -> None:
        self.edited, self.model, self.loss, self.options = edited, edited.graph, loss, options
        self.target, self.rules = options.gradients.book.target, options.gradients.book
        self.stop, self.parameters, self.state, self._follows_data = [], [], {}, True
        self.statistics, self.rows = [], placeholder(Spec(DataType.INT64, ()))
        self._teacher = load_teacher(options.teacher, edited)
        self.objective = self.attach(edited.inference(), padded=False)
        self.targets = self.objective.targets
        self.metrics = ["loss", *self.objective.metrics]
        taken = [*self.model.inputs, *self.targets, *self.model.weights]
        self.unique = functools.cache(Namer(taken))
        self.rows_name = self.unique("rows")

    def graph_of(self, outputs: Mapping[str, Tensor]) -> Graph:
        """For tensors that `objective` has been made from."""
        return self._lifted(Graph(self.inputs(self.objective), dict(outputs)))


def load_served(
    model: ModelLike,
    backend: Backend,
    output: str | None,
    lora: StrPath | None,
    input_shapes: InputShapes | None,
    teacher: ModelLike | None = None,
) -> tuple[EditedModel, TaskOptions]:
    """Tying weights matters only to gradients, and to an adapter that was trained with it."""
    protect(*backend.options.custom_ops)
    how = GradientOptions(input_shapes=input_shapes, target=backend.target)
    edits = Edits(lora=lora)
    edited = load_edited(model, edits, how.normalize, False, how.repairs if lora else _AS_IS)
    target = Namer([*edited.graph.inputs, *edited.graph.weights])("target")
    return edited, TaskOptions(output, target, teacher, edits=edits, gradients=how)
