"""From one example's output to what it means: a label, entities, a mask, a text or a vector."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradient_builders.core import Array, Tensor
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import widened
from ortgrad.data.text.tokens import load_tokenizer
from ortgrad.generation import Codec
from ortgrad.graph.names import attention_masks
from ortgrad.graph.probabilities import Holds, bounds
from ortgrad.losses import CTC
from ortgrad.losses.embeddings import unit
from ortgrad.losses.logits import label_axis
from ortgrad.losses.objective import (
    IGNORED,
    OnLogits,
)
from ortgrad.metrics.classes import class_names
from ortgrad.metrics.counts import are_entity_tags, entities
from ortgrad.serving.loss import Embedding, NoLoss
from ortgrad.settings import Settings
from ortgrad.step.task import Task

Prediction = dict[str, Any]

_TOP_K = 5


class Example(NamedTuple):
    """One of the examples of a batch that has been run."""

    name: str | None
    image: Path | None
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


class Readout(ABC):
    """Makes a prediction of the `tensors` that the model is run for."""

    tensors: Mapping[str, Tensor]

    @abstractmethod
    def read(self, example: Example) -> Prediction: ...


def readout_of(task: Task, settings: Settings, top_k: int | None) -> Readout:
    loss, ctx, compared = task.loss, task.objective.ctx, task.objective.predictions
    assert ctx is not None
    readout: Readout
    if isinstance(loss, Embedding):
        vectors = loss.prepared(loss.input(ctx))[1]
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
    elif not isinstance(loss, NoLoss):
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
        self.tensors, self._spell = {"y": tokens}, Codec(settings).spell

    def read(self, example: Example) -> Prediction:
        ids = [token for token in example.output().tolist() if token != IGNORED]
        return {"text": self._spell(ids), "tokens": ids}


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
        label = None if np.isnan(p).any() else names[order[0]]
        found: Prediction = {"label": label, "score": float(p[order[0]])}
        if self.are_independent and len(scores) > 1:
            found["labels"] = [names[n] for n in order if p[n] > 0.5]
        return found | {"scores": {names[n]: float(p[n]) for n in order[: self.top_k or _TOP_K]}}


class Words(_Classes):
    """A word has the label of its first token, which is the one that training judges."""

    @cached_property
    def _tokenizer(self) -> Any:
        text = self.settings.text
        return text.definition and load_tokenizer(text)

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
        rows = [x[example.row].tolist() for x in example.inputs.values() if np.ndim(x) == 2]
        if length := settings.max_length:
            self._tokenizer.enable_truncation(length, direction=settings.truncation_side)
        for prefix in (*settings.source_prefix[:1], settings.prompts.get("default", ""), ""):
            ids = (encoding := self._tokenizer.encode(prefix + text)).ids
            shift = len(rows[0]) - len(ids) if settings.padding_side == "left" else 0
            if any(row[shift : shift + len(ids)] == ids for row in rows):
                break
        else:  # the row is not this one text, but a pair, say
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
    """A class for each pixel. The mask of an image file has its size, unless it is cropped."""

    def read(self, example: Example) -> Prediction:
        scores = example.output()
        is_whole = scores.ndim == 3 and self.settings.image.crop in (None, "auto")
        count, size = scores.shape[-1], _size(example.image) if example.image and is_whole else None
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


def _size(path: Path) -> tuple[int, int]:
    """The width and the height, once the image is turned upright as it was read."""
    from PIL import ExifTags, Image

    with Image.open(path) as image:
        is_on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_on_its_side else image.size


def _resized(plane: Array, size: tuple[int, int] | None) -> Array:
    if size is None or size == plane.shape[::-1]:
        return plane
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))
