"""Further documents for the retrieval metrics to search among."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.dataset import Rows
from ortgrad.data.part import Request
from ortgrad.data.pipeline import Pipeline
from ortgrad.data.recognition import find_records
from ortgrad.data.sources.records import Records
from ortgrad.data.text.texts import Texts
from ortgrad.files import reading
from ortgrad.graph.names import listing
from ortgrad.guard import mark_as_data

_DOCUMENTS = "text document passage positive answer sentence contents".split()


class _Documents(Texts):
    """A title goes before its text, as in BEIR."""

    def parse(self, records: Records) -> list[Any]:
        titles, texts = records.texts("title", optional=True), records.texts(self.keys[0])
        return [(f"{a} {b}" if a else b,) for a, b in zip(titles, texts, strict=True)]


def open_corpus(path: str, pairs: Texts, request: Request) -> Callable[[], Rows]:
    """Encoded as the positives of `pairs` are, on the first call. Its start is checked now."""
    names = [*dict.fromkeys([pairs.keys[1], *_DOCUMENTS])]
    request = request._replace(options=replace(request.options, columns=names))
    mark_as_data(Path(path))
    with reading(path):
        source = find_records(Path(path), request)
        first = source and source.first()
    if not source or not first or not (key := first.key(names)):
        raise OrtgradError(
            f"The corpus {quoted(path)} has no texts. Give records that hold each document under "
            f"{listing(names[:4], 'or')}."
        )
    text = replace(request.settings.text, source_prefix=(pairs.prefixes[1],))
    fields = [field for field in request.fields if not field.counts_rows]
    request = Request(fields, request.options, replace(request.settings, text=text))
    documents = _Documents([[key]], request)
    documents.parse(first)
    return cache(partial(Pipeline([documents], request).open, source))
