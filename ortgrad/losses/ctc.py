"""Connectionist temporal classification: the likelihood of a text over all of its alignments."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from gradient_builders.core import DataType, Tensor, arange, dims, full, op, scan, topological
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_count, require
from ortgrad.graph.axes import layer_axis, softmax_axis
from ortgrad.graph.names import attention_masks, listing, select
from ortgrad.losses.logits import class_logits
from ortgrad.losses.objective import (
    IGNORED,
    LossContext,
    Objective,
    OnLogits,
    Predictions,
    Target,
    noted,
)
from ortgrad.losses.padding import real_frames

_NEVER = -1e30  # log 0, but finite, so that no gradient is NaN


@dataclass(frozen=True, kw_only=True)
class CTC(OnLogits):
    """PyTorch's CTC loss, of logits for each frame and labels padded with -100.

    Attributes:
        blank: The class that stands for no token. By default the model's own, which in a folder
            is the `pad_token_id` as in Transformers, or else 0.
        time_axis: 0 for logits [frames, batch, classes], 1 for [batch, frames, classes], and 2 for
            [batch, classes, frames]. By default the model's shapes tell.
        lengths: The tensor of the model, or else the key of the data, that holds each row's number
            of frames. By default those that the real samples make, or without a mask all.
        mask: The input that marks real samples. By default the one named like `attention_mask`.
            False says that there is none.
        zero_infinity: Whether a text that its frames cannot hold has a loss of 0.
    """

    blank: int | None = None
    lengths: str | None = None
    mask: str | Literal[False] | None = None
    zero_infinity: bool = False
    time_axis: int | None = None

    def __post_init__(self) -> None:
        check_count("blank", self._blank, least=0)
        require(self.time_axis in (None, 0, 1, 2), "time_axis", self.time_axis, "0, 1 or 2")

    @property
    def _blank(self) -> int:
        return 0 if self.blank is None else self.blank

    def bind(self, ctx: LossContext) -> Objective:
        blank = self.blank
        if blank is None:
            blank = ctx.settings.job.loss_settings.get("blank")
        if blank is None and ctx.model and ctx.model.folder:  # an encoder with a new head, say
            blank = ctx.model.folder.pad_token_id
        y, declared = ctx.output(), ctx.graph.source.graph.outputs if ctx.graph.source else ()
        names = next((v.shape for v in declared if ctx.graph.outputs.get(v.name or "") is y), None)
        loss = replace(self._for(y, [ctx.graph.batch_size], list(names or ())), blank=blank)
        ctx.resolved["blank"] = loss._blank
        return super(CTC, loss).bind(ctx)

    def __call__(self, output: Tensor, target: Tensor, lengths: Tensor | None = None) -> Tensor:
        read = [output, *(x for node in topological([output]) for x in node.inputs)]
        inputs = [x for x in read if x is not None and x.node is None and x.data is None]
        loss = self._for(output, [x.shape[0] for x in inputs if x.spec.shape])
        return noted(loss._called(output, target, lengths=lengths))

    def _for(
        self, output: Tensor, rows: Collection[dims.Dim | None], declared: Sequence[object] = ()
    ) -> Self:
        """With its `time_axis`. `rows` are what the batch size may be, by the model's inputs."""
        if output.rank != 3:
            raise OrtgradError(
                f"CTC needs logits of the shape [batch, frames, classes], but {output.label} is "
                f'{output.spec}. Name them with output, or give a new head pooling="none".'
            )
        if self.time_axis is not None:
            return self
        return replace(self, time_axis=_time_axis(output, rows, declared))

    def prepared(self, output: Tensor) -> tuple[Self, Tensor]:
        """The scores are [batch, frames, classes]."""
        assert self.time_axis is not None
        scores = class_logits(output, 1 if self.time_axis == 2 else 2, self.from_logits)
        scores = scores if self.time_axis == 1 else scores.swapaxes(self.time_axis, 1)
        if isinstance(classes := scores.shape[2], int):
            require(self._blank < classes, "blank", self._blank, f"one of the {classes} classes")
        return self, scores

    def target(self, scores: Tensor) -> Target:
        valid = None
        if isinstance(classes := scores.shape[2], int):
            valid = range(self._blank == 0, classes - (self._blank == classes - 1))
        return Target(np.int64, (scores.shape[0], None), valid, IGNORED)

    def operands(self, ctx: LossContext, scores: Tensor) -> dict[str, Tensor]:
        if self.lengths is not None:
            return {"lengths": ctx.named(self.lengths, Target(np.int64, scores.shape[:1]))}
        if self.mask is False:
            return {}
        inputs = ctx.graph.inputs
        masks = attention_masks(inputs) if self.mask is None else select(self.mask, inputs, "input")
        if len(masks) > 1:
            raise OrtgradError(f"The model has the masks {listing(masks)}. Choose one with mask.")
        if masks:
            return {"lengths": real_frames(scores, 1, inputs[masks[0]], inputs.values())}
        if others := _could_mark_padding(inputs):
            raise OrtgradError(
                f"CTC must leave out padding, which {listing(others, 'or')} may mark. Name a mask "
                "with CTC(mask=...), or each row's number of frames with CTC(lengths=...). If "
                "nothing is padded, give mask=False."
            )
        return {}

    def objective(self, scores: Tensor, target: Tensor, lengths: Tensor | None = None) -> Objective:
        rows, frames, _ = scores.sizes
        if lengths is None:
            lengths = full([rows], 1, DataType.INT64) * frames
        is_real = arange(frames) < lengths.cast(DataType.INT64).reshape(-1, 1)
        counts = (~target.equal(IGNORED)).cast(DataType.INT64).sum(1)
        log_p = op.LogSoftmax(scores, axis=2)
        likelihood = _log_likelihood(log_p, self._states(target), 2 * counts + 1, is_real)
        impossible = 0.0 if self.zero_infinity else math.inf
        losses = op.Where(likelihood > _NEVER / 2, -likelihood, impossible)
        mean = Objective.mean_of(losses / op.Max(counts.cast(scores.dtype), 1.0))

        path = op.Where(is_real, scores.argmax(2), self._blank)
        before = op.Concat(full([rows, 1], self._blank, path.dtype), path, axis=1)[:, :-1]
        is_new = ~path.equal(self._blank) & ~path.equal(before)
        decoded = op.Where(is_new, path, IGNORED)
        return replace(mean, predictions=Predictions(decoded, target, decoded=True))

    def _states(self, target: Tensor) -> Tensor:
        """Each row's labels, with a blank before, between and after them, and room to shift."""
        is_label = ~target.equal(IGNORED)
        places = op.Where(is_label, 2 * is_label.cast(DataType.INT64).cumsum(1) - 1, 0)
        blanks = full([target.size(0), 2 * target.size(1) + 3], self._blank, DataType.INT64)
        return op.ScatterElements(blanks, places, op.Where(is_label, target, self._blank), axis=1)


def _time_axis(y: Tensor, rows: Collection[dims.Dim | None], declared: Sequence[object]) -> int:
    """`declared` is the shape that the file states, which helps where inference loses track."""
    first, second, last = y.shape
    is_open = not isinstance(last, int) and isinstance(second, int)
    if (softmax_axis(y) or layer_axis(y) or (1 if is_open else 2)) == 1:
        return 2
    signs = [
        ["batch" in repr(n).lower() for n in (first, second)],
        [n in rows for n in (first, second)],
        [dims.is_vague(n) for n in (first, second)],  # the other is known, and is not the batch's
        [str(n) in map(repr, rows) for n in declared[:2]] if len(declared) == 3 else [True, True],
    ]
    for is_first, is_second in signs:
        if is_first != is_second:
            return int(is_first)
    raise OrtgradError(
        f"The frames of {y.label}, {y.spec}, could lie along axis 0 or 1. Give the loss its "
        "time_axis, as in ortgrad.losses.CTC(time_axis=1) for [batch, frames, classes]."
    )


def _could_mark_padding(inputs: Mapping[str, Tensor]) -> list[str]:
    """The inputs beside the signal that hold a number for each row, or for each of its samples."""
    shapes = {name: x.shape for name, x in inputs.items() if x.spec.shape}
    floats = [name for name in shapes if inputs[name].is_float] or list(shapes)
    signal = max(floats, key=lambda name: len(shapes[name]), default="")

    def could_mark(shape: dims.Shape) -> bool:
        sizes = [n for n in shape[1:] if n != 1]
        return len(sizes) < 2 and all(n in shapes[signal] or not isinstance(n, int) for n in sizes)

    return [name for name, shape in shapes.items() if name != signal and could_mark(shape)]


def _log_likelihood(log_p: Tensor, states: Tensor, used: Tensor, is_real: Tensor) -> Tensor:
    """The forward algorithm. `alpha` sums the paths that are in each state after a frame."""
    rows, width = states.sizes
    # A path may skip a blank, but not between equal labels. Two blanks are equal too.
    skip = op.Where(states.equal(_shifted(states, 2, -1)), full([], _NEVER, log_p.dtype), 0.0)
    every_frame = op.Expand(states[:, None], [rows, log_p.size(1), width])
    emitted = op.Max(op.GatherElements(log_p, every_frame, axis=2), _NEVER)

    def advance(alpha: Tensor, emitted: Tensor, is_real: Tensor) -> list[Tensor]:
        ways = alpha, _shifted(alpha, 1, _NEVER), _shifted(alpha, 2, _NEVER) + skip
        total = op.ReduceLogSumExp(op.Concat(*(x[None] for x in ways), axis=0), [0], keepdims=0)
        return [op.Where(is_real, total + emitted, alpha)]

    state = arange(width)
    start = op.Where(state.equal(0), full([rows, width], 0, log_p.dtype), _NEVER)
    (alpha,) = scan(advance, [start], [emitted.swapaxes(0, 1), is_real.T[..., None]])
    is_final = (state >= used[:, None] - 2) & (state < used[:, None])
    return op.ReduceLogSumExp(op.Where(is_final, alpha, _NEVER), [1], keepdims=0)


def _shifted(x: Tensor, places: int, filling: float) -> Tensor:
    """Each row moved to the right."""
    return op.Pad(x, [0, places, 0, -places], filling).assume(x.shape)
