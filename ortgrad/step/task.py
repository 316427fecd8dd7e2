"""What is to be trained: a model, which of its weights, and on what loss."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from gradient_builders.catalogue import RuleBook, Rules
from gradient_builders.core import (
    Array,
    DataType,
    Rewriter,
    Rows,
    Spec,
    Target,
    Tensor,
    constant,
    emitting,
    placeholder,
)
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_count, require
from ortgrad.autodiff.grad import enclosing
from ortgrad.autodiff.request import float_tensors
from ortgrad.autodiff.reverse import differentiate
from ortgrad.compiler.narrow import narrowed
from ortgrad.compiler.precision import Precision, half_type
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer, Patterns, listing
from ortgrad.graph.read import ModelLike
from ortgrad.losses.attach import LossLike, Objective, attach
from ortgrad.model.choice import choose_parameters
from ortgrad.model.edits import load_edited
from ortgrad.model.modes import BatchNormMode, inference_mode, training_mode
from ortgrad.model.notes import missing_option_notes
from ortgrad.step.loss_scale import LossScale

_LARGEST_LITERAL = 64  # elements; the frozen weights that are worth folding are scales and the like


@dataclass(frozen=True)
class Backward:
    """A batch's loss and gradients, in the type of the state."""

    inputs: dict[str, Tensor]
    loss: Tensor
    weight: Tensor  # what the loss's mean divided by
    grads: dict[str, Tensor]  # of the parameters that the loss reaches
    rows: dict[str, Rows]  # some of the same gradients, in another form
    statistics: dict[str, Tensor]  # the next running statistics


class Task:
    """Makes the graphs for training, evaluating and predicting. All read the state as inputs.

    Attributes:
        model: The user's model, with any edits.
        dtype: Of all state: float32, or float64 if a weight is. Half-precision weights are trained
            as float32 copies, in which small updates are not rounded away.
        half: The type that a step's products run in, under mixed precision.
        implied: The parameters that are trained although `train` leaves them out.
        state: An input for each parameter and each running statistic.
        unique: Turns a name into one that the model does not use, the same one each time.
    """

    def __init__(
        self,
        given: ModelLike,
        loss: LossLike,
        built_for: Target = "cpu",
        *,
        output: str | None = None,
        target: str = "target",
        train: Patterns | None = None,
        freeze: Patterns | None = None,
        stop: Patterns = (),
        rules: Rules | None = None,
        node_rules: Rules | None = None,
        batch_norm: BatchNormMode = "auto",
        dropout: bool | None = None,
        precision: Precision = "fp32",
        random_seed: int = 0,
        **edits: Any,
    ) -> None:
        """`Trainer` describes the options. `edits` are those of `load_edited`."""
        check_count("random_seed", random_seed, least=0)
        self.target, self.loss, self.random_seed = built_for, loss, int(random_seed)
        require(isinstance(target, str), "target", type(target), "the label's key, a string")
        self.half = half_type(precision)
        self.loss_scale = LossScale() if precision == "fp16" else None
        self._rules = book = RuleBook(rules, node_rules, built_for)
        self.model = model = load_edited(given, rules=book, random_seed=random_seed, **edits)
        self._stop = list(float_tensors(model, stop))
        unset = {"batch_norm": batch_norm == "auto", "stop": not self._stop}
        for note in missing_option_notes(model, **unset):
            logging.getLogger("ortgrad").warning("%s", note)
        self._attach = functools.partial(attach, output=output, target=target, rules=book)
        self.parameters, self.implied = choose_parameters(model, train, freeze)

        self.seed, self.draw, self.rows = (placeholder(Spec(DataType.INT64, ())) for _ in range(3))
        self._training, self._moved = training_mode(
            model, batch_norm=batch_norm, dropout=dropout, seed=self.seed, step=self.draw
        )
        self.statistics = list(self._moved)
        if both := [name for name in self.parameters if name in self._moved]:
            raise OrtgradError(
                f"BatchNorm updates {listing(both)} itself. Leave that out of train, or use "
                'batch_norm="frozen".'
            )
        self._objective = self._attached(self._training, padded=False)
        self.targets = self._objective.targets
        self.measures = ["loss", *self._objective.metrics]
        if taken := [name for name in self.targets if name in model.weights]:
            raise OrtgradError(
                f"The model has a weight {listing(taken)}. Give the label another name with target."
            )
        self.batch_inputs = {**model.inputs, **{n: t.tensor for n, t in self.targets.items()}}
        self.unique = functools.cache(Namer([*self.batch_inputs, *model.weights]))
        self.seed_name, self.draw_name = self.unique("random_seed"), self.unique("step")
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

    def stored(self, name: str) -> Array:
        """A weight as the model holds it."""
        data = self.model.tensors[name].data
        assert data is not None
        return data.numpy()

    def hand_over(self, name: str, put: Callable[[Array], None], get: Callable[[], Array]) -> None:
        """Give a weight a new home, and drop the model's copy of it."""
        x, origin, stored = (
            self.model.tensors[name],
            self.model.origins.get(name),
            self.stored(name),
        )
        put(stored)
        dtype, shape = stored.dtype, ir.Shape(stored.shape)
        x.data = ir.LazyTensor(lambda: ir.Tensor(get().astype(dtype)), x.dtype, shape, name=name)
        if (
            isinstance(origin, ir.Value)
            and origin.const_value
            and origin.const_value.shape == shape
        ):
            x.data.name, origin.const_value = origin.name, x.data

    def differentiate(self, *, padded: bool = False) -> Backward:
        objective = self._attached(self._training, padded=True) if padded else self._objective
        lift, scale = self._lifter(), self.loss_scale
        stop = [self._training.tensors[name] for name in self._stop]
        results = [objective.loss, objective.weight, *self._moved.values()]
        lifted = narrowed(lift([*results, *stop]), self._rules)
        (loss, weight, *moved), stop = lifted[: len(results)], lifted[len(results) :]
        derivative = differentiate(
            [loss],
            [scale.factor.cast(loss.dtype) if scale else constant(1, loss.dtype)],
            [self.state[name] for name in self.parameters],
            stop=stop,
            keep=[weight, *moved],
            rules=self._rules,
        )
        loss, weight, *moved = (
            derivative.forward[y].cast(self.dtype) for y in (loss, weight, *moved)
        )
        found = list(zip(self.parameters, derivative.grads, derivative.rows, strict=True))
        grads = {name: whole for name, whole, _ in found if whole is not None}
        rows = {name: some for name, _, some in found if some is not None}
        inputs = {**self._inputs(objective), self.seed_name: self.seed, self.draw_name: self.draw}
        if scale:
            inputs[self.unique(scale.NAME)] = scale.factor
            with emitting(name=scale.NAME, internal=True):
                grads = {name: scale.unscaled(gradient) for name, gradient in grads.items()}
                rows = {n: Rows(r.indices, scale.unscaled(r.values)) for n, r in rows.items()}
        statistics = dict(zip(self.statistics, moved, strict=True))
        return Backward(inputs, loss, weight, grads, rows, statistics)

    def evaluation(self, *, padded: bool = False) -> tuple[Graph, dict[str, tuple[str, str]]]:
        """A graph in inference mode, and its outputs for each measure: a mean, and its weight."""
        objective = self._attached(self._inference, padded=padded)
        measures = {"loss": (objective.loss, objective.weight)}
        for name, (total, count) in objective.metrics.items():
            measures[name] = total / (count + count.equal(0).cast(count.dtype)), count
        names = {name: (self.unique(name), self.unique(f"{name}_weight")) for name in measures}
        outputs = {n: y for key in names for n, y in zip(names[key], measures[key], strict=True)}
        return self._lifted(Graph(self._inputs(objective), outputs)), names

    def prediction(self) -> Graph:
        return self._lifted(Graph({**self.model.inputs, **self.state}, self._inference.outputs))

    @functools.cached_property
    def _inference(self) -> Graph:
        return inference_mode(self.model)

    def _attached(self, graph: Graph, *, padded: bool) -> Objective:
        stop = [graph.tensors[name] for name in self._stop]
        parameters = [graph.tensors[name] for name in self.parameters]
        with enclosing(self._rules, stop, parameters):
            objective = self._attach(graph, self.loss, rows=self.rows if padded else None)
        if objective.counts_padding:
            raise OrtgradError(
                "The batch is shorter than the model's fixed batch size, and this loss cannot "
                "leave out the rows that would fill it. Give only whole batches."
            )
        return objective

    def _inputs(self, objective: Objective) -> dict[str, Tensor]:
        targets = {name: target.tensor for name, target in objective.targets.items()}
        return {**self.model.inputs, **targets, self.rows_name: self.rows, **self.state}

    def _lifted(self, graph: Graph) -> Graph:
        return replace(graph.rewritten(self._lifter()), source=self.model.source)

    def _lifter(self) -> Rewriter:
        """Trained weights become inputs, and small frozen ones literals, so that they fold."""
        replacements = {}
        for name, x in self.model.weights.items():
            assert x.data is not None
            if name in self.state:
                replacements[x] = self.state[name].cast(x.dtype)
            elif x.is_float and x.data.size <= _LARGEST_LITERAL:
                replacements[x] = constant(x.data.numpy())
        return Rewriter(replacements, exact=True)
