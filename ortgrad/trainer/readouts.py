"""From one example's output to what it means: a label, entities, a mask, a text or a vector.

A model's loss says how its output is to be read, so that predicting reads it as training did.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradient_builders.core import Array, DataType, Tensor, constant
from gradient_builders.errors import OrtgradError, quoted
from gradient_builders.formulas import widened
from ortgrad.graph.axes import softmax_axis
from ortgrad.graph.lookups import table_sizes
from ortgrad.graph.names import attention_masks
from ortgrad.graph.probabilities import Holds, bounds
from ortgrad.losses import BY_NAME, CTC
from ortgrad.losses.attach import LossLike
from ortgrad.losses.embeddings import OnEmbeddings, unit
from ortgrad.losses.logits import label_axis
from ortgrad.losses.objective import (
    IGNORED,
    ExampleSpec,
    Loss,
    LossContext,
    Objective,
    OnLogits,
)
from ortgrad.metrics.classes import class_names
from ortgrad.metrics.counts import are_entity_tags, entities
from ortgrad.model.edits import EditedModel
from ortgrad.settings import Settings
from ortgrad.step.options import TaskOptions
from ortgrad.step.task import Task
from ortgrad.trainer.job import CUSTOM, following_job

Prediction = dict[str, Any]

_TOP_K = 5
_EMBEDDINGS = "sentence_embedding", "token_embeddings", "last_hidden_state"


class Example(NamedTuple):
    """One of the examples of a batch that has been run."""

    name: str | None
    row: int
    batch_size: int
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]

    def output(self, name: str = "y") -> Any:
        """With a first axis only if the example has several rows, as a pair of texts may."""
        y = self.outputs[name]
        if (not isinstance(y, list) and not np.ndim(y)) or len(y) % self.batch_size:
            raise OrtgradError(
                "An output of the model has no row for each input, along its first axis. Name one "
                "that has with output (--output-name), or use Trainer.predict."
            )
        each = len(y) // self.batch_size
        return y[self.row] if each == 1 else y[self.row * each : (self.row + 1) * each]


class _NoLoss(Loss):
    """Stands in where no loss is known. It lets data have labels, which are passed over."""

    def bind(self, ctx: LossContext) -> Objective:
        return Objective(constant(0, DataType.FLOAT), constant(1, DataType.FLOAT))

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class _Embedding(OnEmbeddings):
    """Takes any number of texts, where the loss of training took pairs."""

    example = ExampleSpec(has_target=False, split_pairs=True)

    def objective(self, scores: Tensor, target: Tensor | None = None) -> Objective:
        return Objective.mean_of(scores)


def serving_loss(
    model: EditedModel,
    settings: Settings,
    loss: LossLike | None,
    loss_options: Mapping[str, Any] | None,
    options: TaskOptions,
) -> tuple[LossLike, TaskOptions]:
    """The user's loss, else the job's, else one that reads the output as the model shows it."""
    job = model.settings.job
    if loss is None and job.loss not in BY_NAME:
        options = replace(options, output=options.output or job.output)
        loss = _evident_loss(model, settings, options)
    loss, options = following_job(model, loss, loss_options, options)
    has_decoder = "decoder_input_ids" in model.graph.inputs
    if has_decoder or (isinstance(loss, Loss) and loss.example.causal_lm):
        raise OrtgradError(
            "The model writes text, token by token, which predict does not do. Measure it with "
            "ortgrad evaluate, and generate with onnxruntime-genai or Optimum."
        )
    if isinstance(loss, OnEmbeddings):
        return _Embedding(pooling=loss.pooling), options
    return loss if isinstance(loss, Loss) else _NoLoss(), options


def _evident_loss(model: EditedModel, settings: Settings, options: TaskOptions) -> LossLike:
    graph = model.graph
    if settings.pooling or settings.unpoolable:
        return _Embedding()
    floats = [n for n, y in graph.outputs.items() if y.is_float and y.spec.kind == "tensor"]
    only = floats[0] if len(floats) == 1 else "logits" if "logits" in floats else None
    if (name := options.output or only) is None or name in _EMBEDDINGS:
        has_tokens = not any(x.is_float for x in graph.inputs.values())
        is_encoder = has_tokens and any(name in graph.outputs for name in _EMBEDDINGS)
        return _Embedding() if is_encoder else _NoLoss()
    if name in graph.outputs and name not in floats:
        return _NoLoss()
    y = LossContext(graph, name, options.target, None).output()
    if not y.has_rank or not y.rank:
        return _NoLoss()
    if (found := bounds(y)).holds is Holds.PROBABILITIES and softmax_axis(y) is None:
        return "bce_with_logits"
    vocabulary = max(table_sizes(graph.nodes, stored_only=True).values(), default=None)
    if name == "logits" and y.rank == 3 and y.shape[2] == vocabulary and not settings.classes:
        return "causal_lm"
    sizes = y.shape[1:]
    has_one_score = {*sizes} <= {1} or (1 in (sizes[0], sizes[-1]) and sizes[1:] != (1, 1))
    if has_one_score:
        return "bce_with_logits" if len(settings.classes or ()) == 2 else "mse"
    is_normalized = (found.of_probabilities or found.are_logarithms) and softmax_axis(y) is not None
    is_named = name == "logits" and settings.job.loss != CUSTOM
    return "cross_entropy" if settings.classes or is_normalized or is_named else "mse"


class Readout(ABC):
    """Makes a prediction of the `tensors` that the model is run for."""

    tensors: Mapping[str, Tensor]

    @abstractmethod
    def read(self, example: Example) -> Prediction: ...


def readout_of(task: Task, settings: Settings, top_k: int | None) -> Readout:
    loss, ctx, compared = task.loss, task.objective.ctx, task.objective.predictions
    assert ctx is not None
    readout: Readout
    if isinstance(loss, _Embedding):
        vectors = widened(loss.input(ctx))
        readout = Values("embedding", unit(vectors) if settings.normalize else vectors)
    elif isinstance(loss, CTC) and compared:
        readout = Transcripts(compared.scores, settings)
    elif isinstance(loss, OnLogits) and compared:
        y, from_logits = ctx.output(), loss.from_logits
        holds = bounds(y).holds is Holds.PROBABILITIES if from_logits is None else not from_logits
        axis = label_axis(y) if compared.axis is None else compared.axis
        scores = y[..., None] if axis is None else y.moveaxis(axis, -1)
        has_tokens = not any(x.is_float for x in task.model.inputs.values())
        kind: type[_Classes] = Words if has_tokens and scores.rank == 3 else Masks
        if all(size == 1 for size in scores.shape[1:-1]):
            kind = Labels
        readout = kind({"y": widened(scores)}, settings, compared.axis is None, holds, top_k)
    elif not isinstance(loss, _NoLoss):
        readout = Values("value", ctx.output())
    elif (name := task.options.output) or len(ctx.graph.outputs) == 1:
        outputs = ctx.graph.outputs
        name = name or next(iter(outputs))
        readout = Values("value", outputs[name] if name in outputs else ctx.output())
    else:
        readout = Outputs(ctx.graph.outputs)
    if top_k is not None and not isinstance(readout, Labels):
        raise OrtgradError(
            "The model gives no one set of class scores for an input. Leave out top_k (--top-k), "
            "or if it is a classifier, say so with loss (--loss cross_entropy)."
        )
    return readout


class Values(Readout):
    def __init__(self, key: str, y: Tensor) -> None:
        self._key, self.tensors = key, {"y": y}

    def read(self, example: Example) -> Prediction:
        y = example.output()
        return {self._key: _plain(y) if self._key == "value" else y}


class Outputs(Readout):
    """All of them as they are, where nothing says which one is meant."""

    def __init__(self, outputs: Mapping[str, Tensor]) -> None:
        self.tensors = outputs

    def read(self, example: Example) -> Prediction:
        return {"outputs": {name: _plain(example.output(name)) for name in self.tensors}}


def _plain(y: Any) -> Any:
    return y.item() if isinstance(y, np.ndarray | np.generic) and y.size == 1 else y


class Transcripts(Readout):
    """From the tokens that the CTC loss decodes greedily. Without a vocabulary, their numbers."""

    def __init__(self, tokens: Tensor, settings: Settings) -> None:
        self.tensors, text = {"y": tokens}, settings.text
        self._tokenizer = None if text.definition is None else _tokenizer(text.definition)
        spelled = {number: " " if x == "|" else x for x, number in text.characters.items()}
        self._letters = spelled or dict(enumerate(settings.classes or ()))
        self._special = {*text.special_tokens.values()} - {text.special_tokens.get("unk_token")}

    def read(self, example: Example) -> Prediction:
        ids = [token for token in example.output().tolist() if token != IGNORED]
        if self._tokenizer:
            return {"text": self._tokenizer.decode(ids), "tokens": ids}
        if not self._letters:
            return {"text": " ".join(map(str, ids)), "tokens": ids}
        letters = (self._letters.get(token, "") for token in ids)
        text = "".join(letter for letter in letters if letter not in self._special)
        return {"text": " ".join(text.split()), "tokens": ids}


def _tokenizer(definition: str) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise OrtgradError(f"Cannot load the tokenizer: {quoted(error)}.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@dataclass
class _Classes(Readout):
    """Reads scores whose last axis holds the classes.

    Attributes:
        are_independent: Whether each score has a sigmoid of its own, and no softmax over all.
        are_probabilities: Whether the model has applied that itself.
    """

    tensors: Mapping[str, Tensor]
    settings: Settings
    are_independent: bool
    are_probabilities: bool
    top_k: int | None

    def _probabilities(self, scores: Array) -> Array:
        """A single score is the probability of the second of two classes."""
        p = scores.astype(np.float64)
        if self.are_independent and not self.are_probabilities:
            p = np.exp(-np.logaddexp(0, -p))
        elif not self.are_probabilities:
            p = np.exp(p - p.max(-1, keepdims=True))
            p /= p.sum(-1, keepdims=True)
        return np.concatenate([1 - p, p], -1) if p.shape[-1] == 1 else p

    def _names(self, count: int) -> list[str]:
        classes = self.settings.classes
        return class_names(classes if len(classes or ()) > 1 else None, count)


class Labels(_Classes):
    def read(self, example: Example) -> Prediction:
        p = self._probabilities(scores := example.output().ravel())
        if len(scores) == 1 and len(self.settings.classes or ()) != 2:  # as a reranker gives
            return {"value": float(p[1])}
        names, order = self._names(len(p)), np.argsort(-p, kind="stable").tolist()
        found: Prediction = {"label": names[order[0]], "score": float(p[order[0]])}
        if self.are_independent and len(scores) > 1:
            found["labels"] = [names[n] for n in order if p[n] > 0.5]
        return found | {"scores": {names[n]: float(p[n]) for n in order[: self.top_k or _TOP_K]}}


class Words(_Classes):
    """A word has the label of its first token, which is the one that training judges."""

    @cached_property
    def _tokenizer(self) -> Any:
        text = self.settings.text
        return text.definition and _tokenizer(text.definition)

    def read(self, example: Example) -> Prediction:
        p = self._probabilities(example.output())
        names, text = self._names(p.shape[1]), example.name
        if text is None or not (words := self._words(example, text)):
            masks = attention_masks(example.inputs)
            real = p[example.inputs[masks[0]][example.row] > 0] if masks else p
            return {"labels": [names[tag] for tag in real.argmax(1)]}
        firsts, spans = words
        tags, best = p[firsts].argmax(1), p[firsts].max(1)

        def piece(first: int, last: int, label: str) -> Prediction:
            start, end, score = spans[first][0], spans[last][1], best[first : last + 1].mean()
            place = {"start": start, "end": end}
            return {"text": text[start:end], "label": label, "score": float(score), **place}

        found = {"words": [piece(n, n, names[tag]) for n, tag in enumerate(tags)]}
        if are_entity_tags(names):
            found["entities"] = [piece(*x) for x in entities(tags, names, np.zeros(len(tags)))]
        return found

    def _words(self, example: Example, text: str) -> tuple[list[int], list[tuple[int, int]]] | None:
        """Each word's first token in the batch's row, and the word's place in `text`.

        A word ends at a space, and wherever the tokenizer splits words, as at punctuation.
        """
        if not self._tokenizer:
            return None
        settings = self.settings.text
        prefix = next(iter(settings.source_prefix), "")
        rows = [x[example.row].tolist() for x in example.inputs.values() if np.ndim(x) == 2]
        if length := settings.max_length:
            self._tokenizer.enable_truncation(length, direction=settings.truncation_side)
        encoding = self._tokenizer.encode(prefix + text)
        ids, is_left = encoding.ids, settings.padding_side == "left"
        shift = len(rows[0]) - len(ids) if is_left else 0
        if not any(row[shift : shift + len(ids)] == ids for row in rows):
            return None
        firsts: list[int] = []
        spans: list[tuple[int, int]] = []
        before = None
        for token, (word, ends) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True)):
            start, end = (max(place - len(prefix), 0) for place in ends)
            start = end - len(text[start:end].lstrip())  # a token may hold the space before it
            if word is None or start == end:
                continue
            if word == before and not any(map(str.isspace, text[spans[-1][1] : start])):
                spans[-1] = spans[-1][0], end
            else:
                firsts.append(shift + token)
                spans.append((start, end))
            before = word
        return firsts, spans


class Masks(_Classes):
    """A class for each pixel. The mask of an image file has that image's size."""

    def read(self, example: Example) -> Prediction:
        scores = example.output()
        count, size = scores.shape[-1], _image_size(example.name) if scores.ndim == 3 else None
        planes = (_resized(scores[..., n], size) for n in range(count))  # which may be hundreds
        if self.are_independent:
            marked = np.stack([x > (0.5 if self.are_probabilities else 0) for x in planes])
            if count > 1:
                return {"mask": marked, "shares": self._ranked(marked.reshape(count, -1).mean(1))}
            mask, count = marked[0].astype(np.uint8), 2
        else:
            highest = next(planes).copy()
            mask = np.zeros(highest.shape, np.min_scalar_type(count - 1))
            for number, plane in enumerate(planes, 1):
                mask[plane > highest] = number
                np.maximum(highest, plane, out=highest)
        shares = np.bincount(mask.ravel(), minlength=count) / max(mask.size, 1)
        return {"mask": mask, "shares": self._ranked(shares)}

    def _ranked(self, shares: Array) -> dict[str, float]:
        names, order = self._names(len(shares)), np.argsort(-shares, kind="stable")
        return {names[n]: float(shares[n]) for n in order if shares[n]}


def _image_size(name: str | None) -> tuple[int, int] | None:
    """The width and the height, once the image is turned upright as it was read."""
    if name is None or not os.path.isfile(name):  # noqa: PTH113
        return None
    from PIL import ExifTags, Image

    with Image.open(name) as image:
        is_on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_on_its_side else image.size


def _resized(plane: Array, size: tuple[int, int] | None) -> Array:
    if size is None or size == plane.shape[::-1]:
        return plane
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))
