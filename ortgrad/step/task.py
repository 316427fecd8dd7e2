"""What is to be trained: a model, which of its weights, and on what loss."""

import functools
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from gradient_builders.core import DataType, Rewriter, Spec, Tensor, constant, placeholder
from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.grad import enclosing
from ortgrad.autodiff.request import float_tensors
from ortgrad.compiler.precision import half_type
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer, listing
from ortgrad.graph.read import ModelLike
from ortgrad.losses.attach import LossLike, Objective, attach
from ortgrad.model.choice import choose_parameters, quantization_objection
from ortgrad.model.detach import with_detaches
from ortgrad.model.edits import repaired, with_repair_options
from ortgrad.model.modes import (
    folding_objection,
    inference_mode,
    recorded_in_training,
    training_mode,
)
from ortgrad.model.repairs import Repairs
from ortgrad.model.teacher import load_teacher
from ortgrad.model.untie import merging_objection
from ortgrad.step.loss_scale import LossScale
from ortgrad.step.options import TaskOptions

_LARGEST_LITERAL = 64  # elements; the frozen weights that are worth folding are scales and the like


class Task:
    """A model with its loss, for training, evaluating and predicting on a state of inputs.

    Attributes:
        model: The user's model, with any edits.
        dtype: Of all state: float32, or float64 if a weight is. Half-precision weights are trained
            as float32 copies, in which small updates are not rounded away.
        half: The type that a step's matmuls run in, under mixed precision.
        training, objective: The model in training mode, and its loss.
        moved: The next value of each running statistic.
        inferred: The weights that are trained, or frozen, although no pattern matches their name.
        repairs: What was decided, for files to record.
        objection: Why training would not do what the user expects. Evaluating is sound regardless.
        state: An input for each parameter and each running statistic.
        counters: The inputs that decide dropout's masks.
        unique: Turns a name into one that the model does not use, the same one each time.
    """

    def __init__(
        self,
        model: Graph,
        loss: LossLike,
        options: TaskOptions,
        parameters: Collection[str] | None = None,
    ) -> None:
        """`model` comes from `options.load`. `parameters` overrule `train` and `freeze`."""
        self._loaded = model
        asked = repaired(model).options
        model, detached = (model, []) if asked.detach is False else with_detaches(model)
        self.model, self.loss, self.options = model, loss, options
        self.target, self.rules = options.gradients.book.target, options.gradients.book
        self.random_seed, precision = int(options.edits.random_seed), options.precision
        self.half = half_type(precision)
        self.loss_scale = LossScale() if precision == "fp16" else None
        self.stop = list(dict.fromkeys([*float_tensors(model, options.gradients.stop), *detached]))
        choice = choose_parameters(model, options.train, options.freeze)
        self.parameters, self.inferred = choice.trained, choice.inferred
        if parameters is not None:
            self.parameters = [name for name in model.weights if name in parameters]
        self.repairs = self._by_default = asked.following(_found(model, detached))
        self._file: ModelLike | None = None
        self.objection = _objection(model, options, asked, self.parameters)

        self.seed, self.draw, self.rows = (placeholder(Spec(DataType.INT64, ())) for _ in range(3))
        self.training, self.moved = training_mode(
            model,
            batch_norm=asked.batch_norm,
            dropout=options.dropout,
            seed=self.seed,
            step=self.draw,
        )
        self.statistics = list(self.moved)
        if both := [name for name in self.parameters if name in self.moved]:
            raise OrtgradError(
                f"BatchNorm updates {listing(both)} itself. Leave that out of train, or use "
                'batch_norm="frozen".'
            )
        self._teacher = None if options.teacher is None else load_teacher(options.teacher)
        self.objective = self.attach(self.training, padded=False)
        self.targets = self.objective.targets
        self.metrics = ["loss", *self.objective.metrics]
        if taken := [name for name in self.targets if name in model.weights]:
            raise OrtgradError(
                f"The model has a weight {listing(taken)}. Give the label another name with target."
            )
        self.batch_inputs = {**model.inputs, **{n: t.tensor for n, t in self.targets.items()}}
        self.unique = functools.cache(Namer([*self.batch_inputs, *model.weights]))
        self.seed_name, self.draw_name = self.unique("random_seed"), self.unique("step")
        self.counters = {self.seed_name: self.seed, self.draw_name: self.draw}
        self.stopped = [self.training.tensors[name] for name in self.stop]
        self.rows_name = self.unique("rows")

        weights = {name: model.tensors[name] for name in (*self.parameters, *self.statistics)}
        is_wide = any(x.dtype == DataType.DOUBLE for x in weights.values())
        if is_wide and self.half:
            raise OrtgradError(
                f"The model has float64 weights, which {precision} is not for. Leave out precision."
            )
        self.dtype = DataType.DOUBLE if is_wide else DataType.FLOAT
        self.shapes = {name: tuple(map(int, x.shape)) for name, x in weights.items()}  # type: ignore[arg-type]
        self.state = {n: placeholder(Spec(self.dtype, x.shape), n) for n, x in weights.items()}

    @staticmethod
    def of(model: ModelLike, loss: LossLike, options: TaskOptions) -> "Task":
        task = Task(options.load(model), loss, options)
        if repaired(task.model).tied or repaired(task.model).parted:
            # A checkpoint may share the weights otherwise, and then they are read again.
            task._file = Path(model).absolute() if isinstance(model, str | os.PathLike) else model
        return task

    def with_parameters(self, names: Collection[str]) -> "Task":
        return self._like(self._loaded, set(names))

    def with_repairs(self, repairs: Repairs) -> "Task":
        """It keeps its own `options`, which say what the user has left open."""
        now, repairs = self.repairs, repairs.following(self._by_default)
        if self._file is not None and (repairs.tie, repairs.untie) != (now.tie, now.untie):
            return self._like(self.options.with_repairs(repairs).load(self._file))
        repairs = replace(repairs, tie=now.tie, untie=now.untie)
        return self if repairs == now else self._like(with_repair_options(self._loaded, repairs))

    def _like(self, model: Graph, parameters: Collection[str] | None = None) -> "Task":
        task = Task(model, self.loss, self.options, parameters)
        task._file, task._by_default = self._file, self._by_default
        return task

    @property
    def prediction_names(self) -> list[str]:
        return [self.unique(f"compared_{part}") for part in ("scores", "target")]

    def evaluation(
        self, *, padded: bool = False, with_predictions: bool = False
    ) -> tuple[Graph, dict[str, tuple[str, str]]]:
        """A graph in inference mode, and its outputs for each metric: a mean, and its weight."""
        objective = self.attach(self._inference, padded=padded)
        metrics = {"loss": (objective.loss, objective.weight)}
        for name, (total, count) in objective.metrics.items():
            metrics[name] = total / (count + count.equal(0).cast(count.dtype)), count
        names = {name: (self.unique(name), self.unique(f"{name}_weight")) for name in metrics}
        outputs = {n: y for key in names for n, y in zip(names[key], metrics[key], strict=True)}
        if with_predictions:
            compared = objective.compared()
            outputs |= zip(self.prediction_names, (compared.scores, compared.target), strict=True)
        return self._lifted(Graph(self.inputs(objective), outputs)), names

    def prediction(self) -> Graph:
        return self._lifted(Graph({**self.model.inputs, **self.state}, self._inference.outputs))

    @functools.cached_property
    def _inference(self) -> Graph:
        return inference_mode(self.model)

    def attach(self, graph: Graph, *, padded: bool) -> Objective:
        output, label, rows = (
            self.options.output,
            self.options.target,
            self.rows if padded else None,
        )
        stop = [graph.tensors[name] for name in self.stop]
        parameters = [graph.tensors[name] for name in self.parameters]
        with enclosing(self.rules, stop, parameters):
            objective = attach(
                graph,
                self.loss,
                output=output,
                target=label,
                rules=self.rules,
                rows=rows,
                teacher=self._teacher,
            )
        if objective.counts_padding:
            raise OrtgradError(
                "The batch is shorter than the model's fixed batch size, and this loss cannot "
                "leave out the rows that would fill it. Give only whole batches."
            )
        return objective

    def inputs(self, objective: Objective) -> dict[str, Tensor]:
        targets = {name: target.tensor for name, target in objective.targets.items()}
        return {**self.model.inputs, **targets, self.rows_name: self.rows, **self.state}

    def _lifted(self, graph: Graph) -> Graph:
        return replace(graph.rewritten(self.lifter()), source=self.model.source)

    def lifter(self) -> Rewriter:
        """Trained weights become inputs, and small frozen ones literals, so that they fold."""
        replacements = {}
        for name, x in self.model.weights.items():
            assert x.data is not None
            if name in self.state:
                replacements[x] = self.state[name].cast(x.dtype)
            elif x.is_float and x.data.size <= _LARGEST_LITERAL:
                replacements[x] = constant(x.data.numpy())
        return Rewriter(replacements, exact=True)


def _found(model: Graph, detached: list[str]) -> Repairs:
    """The options that say what the defaults have come to for this model."""
    done = repaired(model)
    return Repairs(
        tie=[copy.name for copy in done.tied] or False,
        untie=None if done.parted else False,
        detach=bool(detached),
        batch_norm="auto" if recorded_in_training(model) else "as_written",
    )


def _objection(
    model: Graph, options: TaskOptions, repairs: Repairs, parameters: Collection[str]
) -> str | None:
    assert model.source is not None
    if objection := folding_objection(model, repairs.batch_norm):
        return objection
    if repairs.untie is None and (objection := merging_objection(model.source, parameters)):
        return objection
    is_chosen = options.train is not None or options.edits.qat
    return None if is_chosen else quantization_objection(model)
