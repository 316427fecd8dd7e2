"""One example as a language model is trained on it."""

import os
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, plain
from ortgrad.arguments import check_keywords
from ortgrad.data.fields import Field
from ortgrad.data.opening import refuse_ignored
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import IGNORED
from ortgrad.data.part import Request
from ortgrad.data.pipeline import Pipeline
from ortgrad.data.recognition import find_records
from ortgrad.data.text.causal import causal_part
from ortgrad.data.text.preferences import Preferences, has_preferences
from ortgrad.data.text.tokens import load_tokenizer
from ortgrad.files import StrPath, reading
from ortgrad.model.folder import settings_of
from ortgrad.settings import Settings, with_options

_FIELDS = [Field("input_ids", np.dtype(np.int64)), Field("labels", np.dtype(np.int64), target=True)]


@dataclass(frozen=True)
class Preview:
    """An example's tokens. As text, it has those that count between ⟦ and ⟧."""

    place: str
    ids: list[int]
    tokens: list[str]
    counts: list[bool]
    """Whether the loss covers predicting each token. It never does the first."""
    runs: list[tuple[str, bool]]
    """The text, in pieces that count and pieces that do not."""

    def __str__(self) -> str:
        text = "".join(f"⟦{piece}⟧" if counts else piece for piece, counts in self.runs)
        heading = f"{sum(self.counts)} of the {len(self.ids)} tokens in {self.place} ⟦count⟧:"
        return "\n".join([heading, *map(plain, text.split("\n"))])


def preview(source: Any, index: int = 0, model: StrPath | None = None, **options: Any) -> Preview:
    """Example `index` of a language model's data, with the tokens that the loss covers.

    Of `model`, a file or a folder, only the settings are read. `options` are the data options of
    `Trainer.fit`, and without a model they need `tokenizer`. Print the result.
    """
    check_keywords(preview, options, vars(DataOptions()))
    settings = Settings() if model is None else settings_of(model)
    return preview_of(
        source, index, DataOptions(**options), settings, DataOptions.asked_in(options)
    )


def preview_of(
    source: Any, index: int, options: DataOptions, model: Settings, asked: Collection[str]
) -> Preview:
    options = replace(options, causal_lm=True)
    request = Request(_FIELDS, options, with_options(model, vars(options)))
    is_path = isinstance(source, str | os.PathLike)
    with reading(source) if is_path else nullcontext():
        found = find_records(Path(source) if is_path else source, request)
    if found is None:
        raise OrtgradError(
            "There are no examples to preview there. Give a file of records, a folder of such "
            "files, a data frame or a list."
        )
    first = found.first()
    request = request._replace(options=options.following(request.settings, [*first.examples]))
    is_pair = options.preferences or (has_preferences(first) and not options.targets)
    part, seen = Preferences(first, request) if is_pair else causal_part(first, request), 0
    refuse_ignored(asked, part.options, request)
    pipeline = Pipeline([part], request)
    for examples in (pipeline.parse([records]) for records in found.records()):
        if 0 <= index - seen < len(examples):
            example = examples[index - seen]
            part.survey(example.values, lambda _: example.place)  # noqa: B023
            [value] = pipeline.encode([example])[0].values
            rows = value.rows if is_pair else [value]  # a pair's are shown one after the other
            ids = [token for row in rows for token in row.ids.tolist()]
            counts = [x for row in rows for x in (False, *(row.labels[1:] != IGNORED).tolist())]
            return _decoded(example.place, ids, counts, load_tokenizer(request.settings.text))
        seen += len(examples)
    raise OrtgradError(f"There is no example {index}. Give a number from 0 to {seen - 1}.")


def _decoded(place: str, ids: list[int], counts: list[bool], tokenizer: Any) -> Preview:
    runs, end, shown = [], 0, 0
    for does_count, run in groupby(counts):
        end += len(list(run))
        # From the start, since a decoder drops the first token's space.
        text = tokenizer.decode(ids[:end], skip_special_tokens=False)
        runs.append((text[shown:], does_count))
        shown = len(text)
    return Preview(place, ids, list(map(tokenizer.id_to_token, ids)), counts, runs)
