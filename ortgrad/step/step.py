"""A task's gradients, and which group of the optimizer takes each."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from gradient_builders.core import SparseRows, Tensor, emitting, zeros_like
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_count, check_number
from ortgrad.compiler.options import Checkpointing
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Patterns, listing, select
from ortgrad.losses import GRPO
from ortgrad.optim.base import Optimizer
from ortgrad.step import transition as transitions
from ortgrad.step.backward import backward_pass
from ortgrad.step.cached import caching_objection
from ortgrad.step.private import private_pass, refuse_with_privacy
from ortgrad.step.short_batch import ShortBatch
from ortgrad.step.task import Task
from ortgrad.step.update import WEIGHT, distinct

logger = logging.getLogger("ortgrad")

_LARGE_TABLE = 1 << 20  # elements; for fewer, sorting the rows costs more than their zeros do


@dataclass(frozen=True)
class GradientOutputs:
    """The names of a gradient graph's outputs."""

    loss: str
    weight: str
    dense: dict[str, str]
    rows: dict[str, tuple[str, str]]  # indices and values
    statistics: dict[str, str]


class Step:
    """A training step as symbolic tensors: the gradients, and the `transition` that they feed.

    Attributes:
        groups: Each group's optimizer, and those of its parameters that have a gradient.
        dense: Whole gradients, formula after formula.
        sparse: Sparse gradients, as distinct rows, where the optimizer changes no others.
            With `prefer_rows`, those of large embeddings under any optimizer.
        unreached: The parameters that have no gradient, and therefore no update of any kind.
        ema: The decay of the parameters' moving average, if one is kept.
        objection: Why no run may start with this step. A checkpoint's run may still go on.
        caches: Whether its backward pass is the second pass of cached gradients.
    """

    def __init__(
        self,
        task: Task,
        optimizer: Optimizer,
        materialize_grads: bool = False,
        accumulate: int = 1,
        recompute: Patterns | None = None,
        ema: float | None = None,
        *,
        prefer_rows: bool = False,
        short: ShortBatch | None = None,
        caches: bool = False,
    ) -> None:
        check_count("accumulate", accumulate)
        if ema is not None:
            check_number("ema", ema, below=1)
        self.task, self.optimizer, self.accumulate, self.ema = task, optimizer, accumulate, ema
        self._recompute, self._prefer_rows = recompute or None, prefer_rows
        self._settings = optimizer, materialize_grads, accumulate, recompute, ema
        if self._recompute not in (None, "auto"):
            nodes = dict.fromkeys(node.name for node in task.model.nodes)
            self._recompute = select(self._recompute, nodes, "node of the model")
        groups = optimizer.divide(task.parameters)
        if privacy := optimizer.privacy:
            half = task.half or task.loss_scale
            refuse_with_privacy(accumulate=accumulate > 1, recompute=recompute, precision=half)
            refuse_with_privacy(GRPO=isinstance(task.loss, GRPO))
        self.objection, self.caches = task.objection, caches
        if accumulate > 1 and task.objective.example.interacts:
            objection = caching_objection(task)
            self.objection, self.caches = self.objection or objection, not objection
        self.backward = backward = (
            private_pass(task, privacy)
            if privacy
            else backward_pass(task, short, cached=self.caches)
        )
        if not backward.grads:
            raise OrtgradError(
                f"The loss depends on none of the parameters ({listing(task.parameters)}), so "
                "there is nothing to train. Check output, train, freeze and stop."
            )
        without = [name for name in task.parameters if name not in backward.grads]
        self.unreached = [] if materialize_grads else without
        if self.unreached and not (short or caches):
            logger.warning("The loss does not reach %s: left unchanged.", listing(self.unreached))
        self.groups = [(o, [n for n in names if n not in self.unreached]) for o, names in groups]

        self.dense: dict[str, Tensor] = {}
        self.sparse: dict[str, SparseRows] = {}
        for own, names in self.groups:
            for name in chain(*transitions.by_formula(own, names, task.shapes).values()):
                with emitting(name=f"{name}_grad", internal=True):
                    self._add(name, own)

    def of(self, task: Task) -> "Step":
        """The same step, for another task."""
        return Step(task, *self._settings, prefer_rows=self._prefer_rows)

    def for_short_batch(self, kind: ShortBatch) -> "Step":
        """The same step, for a batch that is padded or has one row."""
        same = self.task, self.optimizer, not self.unreached, self.accumulate
        return Step(*same, prefer_rows=self._prefer_rows, short=kind)

    def for_part_of_batch(self) -> "Step":
        """The same step, for one of the parts whose cached gradients add up to a batch's."""
        same = self.task, self.optimizer, not self.unreached, self.accumulate
        return Step(*same, self._recompute, prefer_rows=self._prefer_rows, caches=True)

    @cached_property
    def transition(self) -> transitions.Transition:
        with emitting(name="optimizer", internal=True):
            task = self.task
            transition = transitions.Transition(
                self.optimizer, self.groups, task.dtype, task.shapes
            )
            if self.ema:
                transitions.keep_moving_average(transition, self.ema)
            if self.accumulate > 1:
                transitions.accumulate_gradients(transition, self.accumulate)
            # In private training, no example's loss may decide a skip.
            transitions.skip_non_finite(transition, checks_loss=not self.optimizer.privacy)
            if self.task.loss_scale:
                transitions.adapt_loss_scale(transition, self.task.loss_scale)
        return transition

    @property
    def recomputes(self) -> bool:
        return self._recompute is not None

    def checkpointing(self, outputs: GradientOutputs) -> Checkpointing:
        forward = [outputs.loss, outputs.weight, *outputs.statistics.values()]
        if self._recompute is None or self._recompute == "auto":
            return Checkpointing(forward, "auto" if self._recompute else "free")
        return Checkpointing(forward, frozenset(self._recompute))

    def state_name(self, parameter: str, slot: str) -> str:
        return parameter if slot == WEIGHT else self.task.unique(f"{parameter}.{slot}")

    def gradient_name(self, parameter: str) -> str:
        return self.task.unique(f"{parameter}_grad")

    def gradient_graph(self) -> tuple[Graph, GradientOutputs]:
        outputs: dict[str, Tensor] = {}

        def output(wanted: str, y: Tensor) -> str:
            outputs[name := self.task.unique(wanted)] = y
            return name

        names = GradientOutputs(
            output("loss", self.backward.loss),
            output("loss_weight", self.backward.weight),
            {name: output(f"{name}_grad", y) for name, y in self.dense.items()},
            {
                name: (output(f"{name}_rows", rows.indices), output(f"{name}_grad", rows.values))
                for name, rows in self.sparse.items()
            },
            {name: output(f"{name}.next", y) for name, y in self.backward.statistics.items()},
        )
        return Graph(self.backward.inputs, outputs), names

    def _add(self, name: str, optimizer: Optimizer) -> None:
        weight, rows = self.task.state[name], self.backward.rows.get(name)
        if self.task.target.has_own_memory and not optimizer.chain():
            rows = None  # the result is the same, and counting rows would wait for the device
        if not optimizer.is_elementwise:
            rows = None
        is_preferred = self._prefer_rows and math.prod(self.task.shapes[name]) >= _LARGE_TABLE
        if rows and (optimizer.leaves_other_rows or is_preferred) and self.accumulate == 1:
            self.sparse[name] = distinct(rows, weight)
        elif rows and optimizer.leaves_other_rows and optimizer.chain():
            raise OrtgradError(
                f"{type(optimizer).__name__} cannot accumulate the rows of {quoted(name)}. "
                "Use a larger batch instead, or Adam."
            )
        else:
            gradient = self.backward.grads.get(name)
            self.dense[name] = zeros_like(weight) if gradient is None else gradient
