"""What is to be trained: a model, which of its weights, and on what loss."""

import functools
import logging
from collections.abc import Collection
from dataclasses import replace

from gradient_builders import traits
from gradient_builders.core import (
    DataType,
    Node,
    Rewriter,
    Spec,
    Tensor,
    constant,
    nested,
    placeholder,
)
from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.grad import enclosing
from ortgrad.autodiff.prepare import Scope
from ortgrad.autodiff.request import float_tensors
from ortgrad.compiler import int8
from ortgrad.compiler.precision import half_type
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer, listing
from ortgrad.losses.attach import LossLike, Objective, attach
from ortgrad.model.choice import choose_parameters, quantization_objection
from ortgrad.model.edits import EditedModel
from ortgrad.model.modes import folding_objection, recorded_in_training
from ortgrad.model.notes import exporter_notes
from ortgrad.model.repairs import Repairs
from ortgrad.model.untie import merging_objection
from ortgrad.step.loss_scale import LossScale
from ortgrad.step.options import TaskOptions
from ortgrad.step.teacher import load_teacher

_LARGEST_LITERAL = 64  # elements; the frozen weights that are worth folding are scales and the like


class Task:
    """A model with its loss, for training, evaluating and predicting on a state of inputs.

    Attributes:
        edited: The user's model with any edits, of which every graph here is a view.
        model: The graph of `edited`.
        dtype: The state's type: float32, or float64 if a weight is. Half-precision weights train
            as float32 copies, in which small updates are not rounded away.
        half: The type that a step's matmuls run in, under mixed precision.
        is_float16: Whether the file itself has matmuls in float16.
        int8: Whether its matmuls with a frozen matrix run in 8-bit integers.
        training, objective: The model in training mode, and its loss.
        moved: The next value of each running statistic.
        inferred: The weights that are trained, or frozen, although no pattern matches their name.
        repairs: The repair options with their defaults resolved, for files to record.
        objection: Why training would not do what the user expects. Evaluating is sound regardless.
        state: An input for each parameter and each running statistic.
        counters: The inputs that decide dropout's masks.
        unique: Turns a name into one that the model does not use, the same one each time.
    """

    def __init__(
        self,
        edited: EditedModel,
        loss: LossLike,
        options: TaskOptions,
        parameters: Collection[str] | None = None,
        *,
        follows_data: bool = False,
    ) -> None:
        """`edited` comes from `options.load`. `parameters` overrule `train` and `freeze`.

        A trainer's task `follows_data`, as `attach` describes.
        """
        self._follows_data = follows_data
        self.edited = edited = edited.with_detaches()
        model, asked, detached = edited.graph, edited.repairs, edited.detached
        self.model, self.loss, self.options = model, loss, options
        for note in [] if edited.lora else exporter_notes(model):
            logging.getLogger("ortgrad").info("%s", note)
        self.target, self.rules = options.gradients.book.target, options.gradients.book
        self.random_seed, precision = int(options.edits.random_seed), options.precision
        self.half = half_type(precision)
        self.int8 = precision == "int8" and int8.is_available(self.target)
        self.is_float16 = any(map(_multiplies_float16, nested(model.nodes)))
        runs_float16 = self.is_float16 and DataType.FLOAT16 in self.target.half_types
        self.loss_scale = LossScale() if precision == "fp16" or runs_float16 else None
        self.stop = list(dict.fromkeys([*float_tensors(model, options.gradients.stop), *detached]))
        choice = choose_parameters(edited, options.train, options.freeze)
        self.parameters, self.inferred = choice.trained, choice.inferred
        if parameters is not None:
            self.parameters = [name for name in model.weights if name in parameters]
        self.repairs = asked.following(_found(edited))
        self.objection = _objection(edited, options, self.parameters)

        self.seed, self.draw, self.rows = (placeholder(Spec(DataType.INT64, ())) for _ in range(3))
        self.training, self.moved = edited.training(self.seed, self.draw, dropout=options.dropout)
        self.statistics = list(self.moved)
        if both := [name for name in self.parameters if name in self.moved]:
            raise OrtgradError(
                f"BatchNorm updates {listing(both)} itself. Leave that out of train, or use "
                'batch_norm="frozen".'
            )
        self._teacher = load_teacher(options.teacher, edited)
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

    @property
    def prediction_names(self) -> list[str]:
        return [self.unique(f"compared_{part}") for part in ("scores", "target")]

    @property
    def embeddings_name(self) -> str:
        return self.unique("embeddings")

    def embedding(self) -> Graph:
        """From a batch to the embeddings that the loss compares, in inference mode."""
        objective = self.attach(self.edited.inference(), padded=False)
        assert objective.split is not None
        outputs = {self.embeddings_name: objective.split.tensors["scores"]}
        return self._lifted(Graph(self.inputs(objective), outputs))

    def evaluation(
        self, *, padded: bool = False, with_predictions: bool = False, embedded: bool = False
    ) -> tuple[Graph, dict[str, tuple[str, str]]]:
        """A graph in inference mode, and its outputs for each metric: a mean, and its weight.

        With `embedded`, it takes the output of `embedding` and does not run the model.
        """
        objective = self.attach(self.edited.inference(), padded=padded)
        inputs = self.inputs(objective)
        if embedded and (split := objective.split):
            x = inputs[self.embeddings_name] = placeholder(split.tensors["scores"].spec)
            objective = split.objective(**{**split.tensors, "scores": x})
        metrics = {"loss": (objective.loss, objective.weight)}
        for name, (total, count) in objective.metrics.items():
            metrics[name] = total / (count + count.equal(0).cast(count.dtype)), count
        names = {name: (self.unique(name), self.unique(f"{name}_weight")) for name in metrics}
        outputs = {n: y for key in names for n, y in zip(names[key], metrics[key], strict=True)}
        if with_predictions:
            compared = objective.compared()
            outputs |= zip(self.prediction_names, (compared.scores, compared.target), strict=True)
        return self._lifted(Graph(inputs, outputs)), names

    def prediction(self, *, cache: bool = False, adapters: bool = True) -> Graph:
        """A view of `EditedModel.inference`, which reads the trained weights from `state`."""
        view = self.edited.inference(cache=cache, adapters=adapters)
        return self._lifted(Graph({**view.inputs, **self.state}, view.outputs))

    def attach(self, graph: Graph, *, padded: bool) -> Objective:
        stop = [graph.tensors[name] for name in self.stop]
        parameters = [graph.tensors[name] for name in self.parameters]
        with enclosing(Scope(self.rules, stop, parameters)):
            return attach(
                graph,
                self.loss,
                output=self.options.output,
                target=self.options.target,
                rules=self.rules,
                rows=self.rows if padded else None,
                teacher=self._teacher,
                model=self.edited,
                follows_data=self._follows_data,
                trained=[*self.parameters, *self.statistics],
                # A GPU would wait while the host counts them, and a stop would lose its tensor.
                skips_tokens=self._follows_data and not (self.target.has_own_memory or stop),
            )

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


def _found(model: EditedModel) -> Repairs:
    """The options that say what the defaults have come to for this model."""
    return Repairs(
        tie=[copy.name for copy in model.tied] or False,
        untie=None if model.parted else False,
        detach=bool(model.detached),
        batch_norm="auto" if recorded_in_training(model.graph) else "as_written",
    )


def _multiplies_float16(node: Node) -> bool:
    is_product = node.operator in traits.MATMUL or node.op_type == "MatMulNBits"
    return is_product and node.input().dtype == DataType.FLOAT16


def _objection(model: EditedModel, options: TaskOptions, parameters: Collection[str]) -> str | None:
    source, repairs = model.graph.source_model, model.repairs
    if objection := folding_objection(model.graph, repairs.batch_norm):
        return objection
    if repairs.untie is None and (objection := merging_objection(source, parameters)):
        return objection
    is_chosen = options.train is not None or options.edits.qat
    return None if is_chosen else quantization_objection(model)
