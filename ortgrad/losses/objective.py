"""What a loss makes of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from gradient_builders.core import (
    DataType,
    Rewriter,
    Spec,
    Tensor,
    constant,
    dims,
    emitting,
    ones_like,
    op,
    placeholder,
    weight,
)
from gradient_builders.errors import OrtgradError, quoted
from gradient_builders.formulas import count, widened
from ortgrad.arguments import require
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer, listing, select
from ortgrad.graph.probabilities import Holds, bounds
from ortgrad.losses.fitting import fitted, fitted_like
from ortgrad.losses.logits import class_axis
from ortgrad.losses.padding import along, padding_of
from ortgrad.losses.pixels import coarse_axes, upsampled
from ortgrad.model.edits import EditedModel
from ortgrad.model.reference import reference_of
from ortgrad.settings import Settings

IGNORED = -100


@dataclass(frozen=True)
class Target:
    """What the data must give for one key that is not an input of the model.

    Attributes:
        dtype: By default the type of the model's output.
        shape: With the batch axis. None is any size, and sizes with one name must be equal. By
            default the output's shape, less its last axis if `dtype` is an integer type.
        valid: The integers that are allowed.
        ignore_index: One more allowed integer.
        logits: Whether data that holds probabilities is refused.
        defaults_to_tokens: Whether arrays that lack it take their real `input_ids` for it.
    """

    dtype: npt.DTypeLike | None = None
    shape: Sequence[int | str | dims.Symbol | None] | None = None
    valid: range | None = None
    ignore_index: int | None = None
    logits: bool = False
    defaults_to_tokens: bool = False


@dataclass(frozen=True, kw_only=True)
class TargetInput(Target):
    """A `Target` in a graph."""

    tensor: Tensor  # a placeholder
    named: dims.Shape  # the sizes that were asked for, under the names that inputs use too


@dataclass(frozen=True, kw_only=True)
class ExampleSpec:
    """What one example of a loss is. Reading data and per-example gradients follow it.

    Attributes:
        rows: The number of consecutive rows in an example, such as 2 for a pair.
        count_key: The scalar input that gives that number, where the data decides it. `rows` is
            then the least, and the number in a batch that does not say.
        text_keys: The keys of a JSON record that hold its texts. By default they are inferred.
        has_target: Whether an example has a label. `Loss.operands` asks for further keys.
        causal_lm, split_pairs, preferences: The defaults for the data options of these names.
        interacts: Whether an example's loss depends on the others, as with in-batch negatives.
            None leaves that to an analysis of the graph.
        counts_padding: Whether the loss would count the tokens that pad a text, since nothing
            marks them. Binding the loss finds that out.
    """

    rows: int = 1
    count_key: str | None = None
    text_keys: tuple[str, ...] | None = None
    has_target: bool = True
    causal_lm: bool = False
    split_pairs: bool = False
    preferences: bool = False
    interacts: bool | None = False
    counts_padding: bool = False


@dataclass(frozen=True)
class Predictions:
    """What a loss compares, for metrics to compare too."""

    scores: Tensor
    target: Tensor
    axis: int | None = None  # of the classes, where the target holds class numbers
    ignore_index: int = IGNORED
    decoded: bool = False  # the scores are tokens among IGNORED, and not aligned with the target
    holds: Holds = Holds.SCORES

    def at(self, mask: Tensor) -> Predictions:
        """Only the positions that `mask` marks."""
        if self.axis is not None:
            target = op.Where(mask.any(self.axis), self.target, self.ignore_index)
            return replace(self, target=target)
        shared = [axis for axis in range(1, mask.rank) if mask.shape[axis] == 1]
        parts = self.scores, self.target, mask
        scores, target, mask = (
            x.moveaxis(shared[-1], -1) if shared else x[..., None] for x in parts
        )
        kept = op.Expand(mask, [*scores.sizes[:-1], 1]).flatten()
        scores, target = (x.reshape(-1, x.size(-1))[kept] for x in (scores, target))
        return replace(self, scores=scores, target=target)


@dataclass(frozen=True)
class Split:
    """A loss that is cut at the embeddings, so that the rows of several batches can be joined.

    Attributes:
        tensors: All that it reads of a batch: scalars, and tensors with a row for each row.
        objective: Makes the loss of such tensors, which it takes by their names.
    """

    tensors: Mapping[str, Tensor]
    objective: Callable[..., Objective]


@dataclass(frozen=True)
class Objective:
    loss: Tensor  # a scalar of float32 or float64: the mean over the batch
    weight: Tensor  # what that mean divided by. Where it is 0, so is the loss
    metrics: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # sum and count
    errors: Collection[str] = ()  # the metrics that are better when lower
    monitor: str = "loss"  # what picks the best epoch, unless the user says
    predictions: Predictions | None = None
    class_weight: Tensor | None = None  # the labels' mean class weight, which cancels in `loss`
    mask: Tensor | None = None  # False where the predictions are of padding
    split: Split | None = None
    # `attach` fills in the rest.
    example: ExampleSpec = ExampleSpec(interacts=None)
    targets: Mapping[str, TargetInput] = field(default_factory=dict)
    ctx: LossContext | None = None

    def compared(self) -> Predictions:
        """The predictions that a built-in loss noted, or else the loss's input and its target."""
        predictions = self.predictions or self._as_given()
        return predictions if self.mask is None else predictions.at(self.mask)

    def _as_given(self) -> Predictions:
        if self.ctx is None or self.ctx.label is None:
            raise OrtgradError("The loss has no target that metrics could use. Leave out metrics.")
        output = self.ctx.output()
        scores, target = map(self.ctx.real_rows, (widened(output), self.ctx.label))
        has_classes = not target.is_float and target.rank < scores.rank
        axis = class_axis(output) % scores.rank if has_classes else None
        return Predictions(scores, target, axis, holds=bounds(output).holds)

    @staticmethod
    def mean_of(losses: Tensor, mask: Tensor | None = None) -> Objective:
        """`mask` has the rank of `losses`, and is False at those that do not count."""
        if mask is not None:
            shared = [axis for axis, size in enumerate(mask.shape) if size == 1]
            elements = mask.cast(losses.dtype).sum() * count(losses, shared, losses.dtype)
        elif losses.has_rank:
            elements = count(losses, range(losses.rank), losses.dtype)
        else:
            elements = ones_like(losses).sum()
        return Objective(masked(losses, mask).sum() / nonzero(elements), elements, mask=mask)


def masked(x: Tensor, mask: Tensor | None, filling: float = 0.0) -> Tensor:
    """Padding may hold anything, even NaN, which a product would keep."""
    return x if mask is None else op.Where(mask, x, filling)


def nonzero(divisor: Tensor) -> Tensor:
    return op.Max(divisor, float(np.finfo(np.float32).tiny))


@dataclass
class LossContext:
    """Hands a loss the tensors that it reads, and keeps the targets that it asks for."""

    graph: Graph
    output_name: str | None
    target_name: str
    rows: Tensor | None
    teacher: Graph | None = None
    model: EditedModel | None = None  # that `graph` is a view of
    follows_data: bool = False  # whether a trainer feeds the graph, which no file then describes
    trained: Collection[str] = ()  # the weights of `model` that change
    skips_tokens: bool = False  # whether a loss may rebuild the model for fewer tokens
    targets: dict[str, TargetInput] = field(default_factory=dict)
    reads_teacher: bool = False
    label: Tensor | None = None  # the target or the teacher's output, once a loss has asked for it
    count_key: str | None = None
    counts_padding: bool = False
    # The options that the model's settings may decide, as the loss has used them.
    resolved: dict[str, Any] = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.model.settings if self.model else Settings()

    def output(self) -> Tensor:
        """The loss's input."""
        if self.output_name is not None:
            return self.tensor(self.output_name)
        floats = {
            name: y
            for name, y in self.graph.outputs.items()
            if y.is_float and y.spec.kind == "tensor"
        }
        if len(floats) == 1 or "logits" in floats:
            return floats.get("logits", next(iter(floats.values())))
        raise OrtgradError(
            f"The loss needs one float tensor, and the model's float outputs are {listing(floats)}."
            " Name an output or an inner tensor with output (--output-name)."
        )

    def tensor(self, pattern: str) -> Tensor:
        tensors = {**self.graph.tensors, **self.graph.outputs}
        names = select(pattern, tensors, "tensor of the model", globs_over=self.graph.outputs)
        if len(names) > 1:
            raise OrtgradError(f"{quoted(pattern)} matches {listing(names)}. Name one of them.")
        y = tensors[names[0]]
        if not y.is_float or y.spec.kind != "tensor":
            raise OrtgradError(
                f"{y.label} is {y.spec}, which has no gradient. Give the loss a float tensor."
            )
        return y

    def target(self, wanted: Target, name: str | None = None) -> Tensor:
        """As `labels`, but a teacher's output takes the place of the label."""
        if self.teacher and (name or self.target_name) == self.target_name and self.label is None:
            return self.taught(wanted)
        return self.labels(wanted, name)

    def labels(self, wanted: Target, name: str | None = None, like: Tensor | None = None) -> Tensor:
        """A new input. A run fails if it lacks the sizes that `wanted` names, which are those of
        `like` or else of the output."""
        name = name or self.target_name
        if name in self.graph.inputs:
            raise OrtgradError(
                f"The model already has an input {quoted(name)}. "
                "Give the label's key another name with target (--target)."
            )
        if wanted.dtype is None:
            dtype = widened(self.output()).dtype
        else:
            dtype = DataType.from_numpy(np.dtype(wanted.dtype))
        shape = wanted.shape
        if shape is None and (own := self.output().spec.shape) is not None:
            shape = own[:-1] if dtype.is_integer() else own
        sizes = None if shape is None else self._sizes(shape)
        tensor = placeholder(Spec(dtype, sizes), name)
        named = tuple(n if isinstance(n, int | dims.Symbol) else dims.named(n) for n in shape or ())
        self.targets[name] = TargetInput(**vars(wanted), tensor=tensor, named=named)
        if shape is not None and any(isinstance(n, dims.Symbol) for n in shape):
            tensor = _with_sizes_of(self.output() if like is None else like, tensor, shape)
        elif shape is None and tensor.is_float:
            tensor = fitted_like(tensor, self.output())
        if name == self.target_name:
            self.label = tensor
        return tensor

    def taught(self, wanted: Target) -> Tensor:
        """The teacher's output, in place of the target."""
        y, own = self._teachers_output(), self.output()
        if wanted.dtype is not None and np.dtype(wanted.dtype).kind != "f":
            raise OrtgradError(
                'This loss takes class numbers, and a teacher gives scores. Use "kl_div".'
            )
        self.label = fitted_like(y.cast(widened(own).dtype), own)
        return self.label

    def reference(self) -> Tensor:
        """The output of the teacher, or else of the model as it was loaded. It has no gradient."""
        if self.teacher:
            return self._teachers_output()
        if self.model is None or not (self.trained or self.model.branches):
            raise OrtgradError(
                "This loss compares the model with the one that its training started from. Give "
                "that one as teacher (--teacher), or choose another loss, such as causal_lm."
            )
        return replace(self, graph=reference_of(self.model, self.trained)).output()

    def _teachers_output(self) -> Tensor:
        """For the model's own inputs."""
        teacher, inputs, own = self.teacher, self.graph.inputs, self.output()
        assert teacher is not None
        self.reads_teacher = True
        if len(inputs) == len(teacher.inputs) == 1:
            inputs = dict(zip(teacher.inputs, inputs.values(), strict=True))
        if missing := [name for name in teacher.inputs if name not in inputs]:
            raise OrtgradError(
                f"The teacher reads {listing(missing)}, and the model {listing(inputs)}. "
                "Export both with the same inputs."
            )
        y = replace(self, graph=teacher).output()
        given = {x: inputs[name].cast(x.dtype) for name, x in teacher.inputs.items()}
        for name, x in teacher.weights.items():  # the student's weights may have the same names
            assert x.data is not None
            given[x] = weight(f"teacher/{name}", x.data)
        (y,) = Rewriter(given, copy=True)([y])
        if y.has_rank and own.has_rank and dims.differ(y.shape, own.shape):
            raise OrtgradError(
                f"The teacher gives {y.spec}, and the model {own.spec}. Choose a teacher with the "
                "same classes, or name a tensor that both have with output."
            )
        return y

    def named(self, name: str, otherwise: Target) -> Tensor:
        """The model's tensor of this name, or else a new input."""
        tensors = {**self.graph.inputs, **self.graph.tensors, **self.graph.outputs}
        return tensors[name] if name in tensors else self.target(otherwise, name)

    def example_rows(self, name: str, least: int) -> Tensor:
        """A new input: the number of rows in each example."""
        self.count_key = Namer([*self.graph.inputs, *self.graph.weights, self.target_name])(name)
        return op.Max(self.target(Target(np.int64, ()), self.count_key), least)

    def real_tokens(self, y: Tensor) -> Tensor | None:
        """A mask that broadcasts to `y`, if it has a value for each token of a masked input."""
        padding = padding_of(y, self.graph)
        self.counts_padding |= padding is not None and padding.mask is None
        return padding.mask if padding else None

    def _sizes(self, shape: Sequence[int | str | dims.Symbol | None]) -> dims.Shape:
        """Only the number of rows is taken on trust, since every batch is checked for it."""
        sizes: list[dims.Dim] = [n if isinstance(n, int) else dims.fresh() for n in shape]
        if isinstance(batch := self.graph.batch_size, dims.Symbol):
            for axis in [axis for axis, n in enumerate(shape) if n in (batch, repr(batch))][:1]:
                sizes[axis] = batch
        return tuple(sizes)

    def real_rows(self, x: Tensor) -> Tensor:
        """`x` without the rows that only pad the batch."""
        if self.rows is None:
            return x
        batch = self.graph.batch_size
        if isinstance(batch, dims.Symbol) and batch in (x.spec.shape or ()):
            return x.slice(x.shape.index(batch), 0, self.rows)
        whole, size = (1, 1) if batch is None else (batch, x.shape[0] if x.rank else None)
        if size == whole:
            return x.slice(0, 0, self.rows)
        is_second = x.shape[1:-1][:1] == (whole,)  # as in a state [layers, batch, hidden]
        if x.rank and not is_second:
            if not isinstance(size, int):
                return x.slice(0, 0, self.rows)
            if isinstance(whole, int) and size % whole == 0:
                return x.slice(0, 0, self.rows * (size // whole))
        raise OrtgradError(
            f"{x.label} is {x.spec}, whose first axis is not the batch of {whole}, so a shorter "
            "batch cannot be padded. Give only whole batches."
        )

    def row_count(self, dtype: DataType) -> Tensor:
        batch = next((x for x in self.graph.inputs.values() if x.spec.shape), None)
        return constant(1, dtype) if batch is None else count(self.real_rows(batch), [0], dtype)


def _with_sizes_of(output: Tensor, target: Tensor, shape: Sequence[object]) -> Tensor:
    """`target`, checked against `shape`, whose symbols are sizes of `output`."""
    sizes = [
        output.size(output.shape.index(n))
        if isinstance(n, dims.Symbol)
        else (n if isinstance(n, int) else own)
        for n, own in zip(shape, target.sizes, strict=True)
    ]
    return fitted(target, sizes)


_noted: ContextVar[list[Predictions] | None] = ContextVar("noted", default=None)


@contextmanager
def noting() -> Iterator[list[Predictions]]:
    """Collects the predictions of the built-in losses that a loss function calls."""
    found: list[Predictions] = []
    token = _noted.set(found)
    try:
        yield found
    finally:
        _noted.reset(token)


def noted(objective: Objective) -> Tensor:
    if (found := _noted.get()) is not None and objective.predictions:
        found.append(objective.compared())
    return objective.loss


class Loss(ABC):
    """A mean over the batch. Inside a loss function, call one on an output and its target."""

    @property
    def example(self) -> ExampleSpec:
        return ExampleSpec()

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        return noted(self._called(output, target))

    @emitting(by_user=False)
    def _called(self, output: Tensor, target: Tensor, **operands: Tensor | None) -> Objective:
        loss, scores = self.prepared(output)
        wanted = loss.target(scores)
        takes_integers = np.dtype(wanted.dtype).kind == "i"
        shape = tuple(wanted.shape or ())
        if target.is_float == takes_integers or (
            wanted.shape is not None and dims.differ(target.spec.shape, shape)  # type: ignore[arg-type]
        ):
            kind = np.dtype(wanted.dtype).name
            sizes = [n if isinstance(n, int) else None for n in shape]
            raise OrtgradError(
                f"{type(self).__name__} of {output.spec} cannot take {target.label}, which is "
                f'{target.spec}. Give that parameter the default Target("{kind}", {sizes}).'
            )
        dtype = DataType.INT64 if takes_integers else scores.dtype
        if wanted.shape is None:
            target = fitted_like(target, scores)
        elif target.has_rank:
            target = _with_sizes_of(scores, target, shape)
        return loss.objective(scores, target.cast(dtype), **loss.given(scores, **operands))

    def for_model(self, ctx: LossContext) -> Loss:
        """The form of this loss that suits the model, which may take other examples."""
        return self

    def bind(self, ctx: LossContext) -> Objective:
        loss, scores = self.prepared(self.input(ctx))
        keys = {}
        if loss.example.has_target:
            scores, target = loss._with_target(ctx, scores)
            keys["target"] = loss.taught(target) if ctx.teacher else target
        keys |= loss.operands(ctx, scores)
        keys = {name: ctx.real_rows(x) if x.spec.shape != () else x for name, x in keys.items()}
        return loss.objective(ctx.real_rows(scores), **keys)

    def _with_target(self, ctx: LossContext, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Coarse scores for pixels are upsampled to their target, so that all of it is judged."""
        wanted = self.target(scores)
        channels = (
            None if ctx.teacher or len(scores.spec.shape or ()) != 4 else self.channels(scores)
        )
        if not channels or not (
            axes := coarse_axes(scores, channels, ctx.graph, even_if_fixed=ctx.follows_data)
        ):
            return scores, ctx.target(wanted)
        shape = list(wanted.shape or ())
        first = axes[0] if len(shape) == scores.rank else 1
        shape[first : first + 2] = None, None
        target = ctx.target(replace(wanted, shape=shape))
        scores = upsampled(scores, axes, target.sizes[first : first + 2])
        return scores, _with_sizes_of(scores, target, self.target(scores).shape or ())

    def input(self, ctx: LossContext) -> Tensor:
        return ctx.output()

    def operands(self, ctx: LossContext, scores: Tensor) -> dict[str, Tensor]:
        """Further keywords of `objective`, each a scalar or with a row for each of the batch's."""
        return {}

    def given(self, scores: Tensor, **operands: Tensor | None) -> dict[str, Tensor]:
        """The same keywords, from what a loss function has passed."""
        return {name: x for name, x in operands.items() if x is not None}

    def channels(self, scores: Tensor) -> int | None:
        """The axis of an image's scores that is not spatial, if the loss may upsample them."""
        return None

    def prepared(self, output: Tensor) -> tuple[Loss, Tensor]:
        """This loss with what it infers from the output, and the scores that it reads."""
        return self, widened(output)

    def target(self, scores: Tensor) -> Target:
        return Target(scores.dtype.numpy(), scores.spec.shape)

    def taught(self, teacher: Tensor) -> Tensor:
        """The target that a teacher's output stands for."""
        return teacher

    @abstractmethod
    def objective(self, scores: Tensor, target: Tensor) -> Objective: ...


@dataclass(frozen=True, kw_only=True)
class Masked(Loss):
    """A mean over positions, of which those that pad a sequence do not count.

    Attributes:
        mask: The input of the model, or else the key of the data, that is 0 where a position does
            not count. By default the attention mask, if the output has a value for each of its
            tokens and the target no `ignore_index`. False counts every position.
    """

    mask: str | Literal[False] | None = None

    def __call__(self, output: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        return noted(self._called(output, target, mask=mask))

    def operands(self, ctx: LossContext, scores: Tensor) -> dict[str, Tensor]:
        if self.mask is None and self.target(scores).ignore_index is None:
            mask = ctx.real_tokens(scores)
            return {} if mask is None else {"mask": mask}
        if self.mask is None or self.mask is False:
            return {}
        require(isinstance(self.mask, str), "mask", self.mask, "a name, or False")
        shape = [scores.shape[axis] for axis in self.positions(scores)]
        return self.given(scores, mask=ctx.named(self.mask, Target(scores.dtype.numpy(), shape)))

    def given(self, scores: Tensor, **operands: Tensor | None) -> dict[str, Tensor]:
        mask = operands["mask"]
        return {} if mask is None else {"mask": along(mask, scores, self.positions(scores))}

    def positions(self, scores: Tensor) -> list[int]:
        """The axes that the user's mask has."""
        return list(range(min(scores.rank, 2)))

    @abstractmethod
    def objective(self, scores: Tensor, target: Tensor, mask: Tensor | None = None) -> Objective:
        """`mask` has the rank of `scores`, and broadcasts to their shape."""


@dataclass(frozen=True, kw_only=True)
class OnLogits(Loss):
    """A loss that applies a softmax or a sigmoid, unless the model has done so.

    Attributes:
        from_logits: Whether the output holds logits and not probabilities. By default the model's
            graph tells.
    """

    from_logits: bool | None = None
