"""Text in JSON Lines, tokenized for classification or causal language modelling."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.arrays import from_arrays
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field, Locate, converted
from ortgrad.data.labels import single_target
from ortgrad.data.options import DataOptions
from ortgrad.data.reading import find, matches, read_text
from ortgrad.graph.names import listing

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_TEXT_KEYS = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text",),
    ("sentence",),
)
_FORM = 'Put one object on each line, such as {"text": "...", "label": "..."}.'
_DEFAULT_MAX_LENGTH = 512
_ENCODED_AT_ONCE = 1024


def read_json_lines(path: Path, fields: Sequence[Field], options: DataOptions) -> Rows:
    records = _Records(path, options.encoding)
    target = single_target(fields, "JSON Lines text")
    labels = _labels(records, None if options.causal_lm else target, options)
    inputs = [f for f in fields if not f.target and (f.name in _TOKEN_INPUTS or not f.optional)]
    if not inputs:
        return labels
    names = [field.name for field in inputs]
    if len(inputs) > 1 and ("input_ids" not in names or set(names) - set(_TOKEN_INPUTS)):
        raise OrtgradError(
            f"The model needs {listing(names)}, but a tokenizer makes {listing(_TOKEN_INPUTS)}. "
            "Rename the model's inputs, or give the data as arrays."
        )
    # Where each field's values come from. A model's only input is the ids, whatever its name.
    roles = {field: field.name if len(inputs) > 1 else "input_ids" for field in inputs}
    ids_field = next(field for field, role in roles.items() if role == "input_ids")
    if target and options.causal_lm:
        roles[target] = "input_ids"

    keys = options.columns or _text_keys(records, options)
    tokenizer, pad_id = _tokenizer(options, ids_field.size(1))
    tokens = _encode(tokenizer, records.texts(keys), records.locate)
    for field, role in roles.items():
        _check_tokens([row[role] for row in tokens], field, records.locate)

    def take(indices: Array) -> dict[str, Array]:
        rows = [tokens[index] for index in indices]
        length = ids_field.size(1) or max((len(row["input_ids"]) for row in rows), default=1)
        batch = {}
        for field, role in roles.items():
            filling = pad_id if role == "input_ids" else 0
            if field.target:
                filling = -100 if field.ignore_index is None else field.ignore_index
            batch[field.name] = array = np.full((len(rows), length), filling, field.dtype)
            for padded, row in zip(array, rows, strict=True):
                padded[: len(row[role])] = row[role]
        return batch | labels.take(indices)

    return Rows(take, np.arange(len(tokens)), replace(labels.options, columns=keys), in_memory=True)


class _Records:
    """The objects of a JSON Lines file, or of one JSON array, and the place of each."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        self._records: list[Any] = []
        self._numbers: list[int] = []
        text = read_text(path, encoding)
        if text.lstrip().startswith("["):
            self._unit = "item"
            self._records = self._parse(text, 1)
            self._numbers = list(range(1, len(self._records) + 1))
        else:
            self._unit = "line"
            for number, line in enumerate(text.split("\n"), start=1):
                if line := line.lstrip("\ufeff").strip():
                    self._records.append(self._parse(line, number))
                    self._numbers.append(number)
        if not self._records:
            raise OrtgradError(f"{quoted(path)} is empty. {_FORM}")
        for row, record in enumerate(self._records):
            if not isinstance(record, dict):
                raise OrtgradError(f"There is no JSON object in {self.locate(row)}. {_FORM}")
        self.first: dict[str, Any] = self._records[0]

    def locate(self, row: int) -> str:
        return f"{self._unit} {self._numbers[row]} of {quoted(self._path)}"

    def values(self, key: str, option: str) -> list[Any]:
        values = []
        for row, record in enumerate(self._records):
            spelled = key
            if key not in record:
                spelled = [*record][find(key, [*record], "key", self.locate(row), option)]
            values.append(record[spelled])
        return values

    def texts(self, keys: Sequence[str]) -> list[Any]:
        """Each record's text, or its pair of texts."""
        if len(keys) > 2:
            raise OrtgradError(f"columns names {listing(keys)}. Give one key, or two for pairs.")
        columns = [self.values(key, "columns") for key in keys]
        for key, column in zip(keys, columns, strict=True):
            for row, text in enumerate(column):
                # Half an emoji, as cutting a text in JavaScript leaves it, is no Unicode.
                if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
                    raise OrtgradError(
                        f"{quoted(key)} in {self.locate(row)} is {quoted(text)}, which is not "
                        "valid text. Correct or remove that line."
                    )
        return columns[0] if len(keys) == 1 else list(zip(*columns, strict=True))

    def _parse(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            problem = getattr(error, "msg", "too deep or too long")
            raise OrtgradError(
                f"Cannot read line {line} of {quoted(self._path)} as JSON: {problem}. {_FORM}"
            ) from error


def _label_key(records: _Records, options: DataOptions) -> str:
    usual = (key for key in ("label", "labels", "target") if matches(key, [*records.first]))
    return options.targets[0] if options.targets else next(usual, "label")


def _text_keys(records: _Records, options: DataOptions) -> Sequence[str]:
    present = [*records.first]
    for keys in _TEXT_KEYS:
        if all(matches(key, present) for key in keys):
            return keys
    label = _label_key(records, options)
    texts = [k for k in present if isinstance(records.first[k], str) and not matches(label, [k])]
    return texts if len(texts) == 1 else ["text"]


def _labels(records: _Records, target: Field | None, options: DataOptions) -> Rows:
    key = _label_key(records, options)
    if target is None or (target.optional and not matches(key, [*records.first])):
        return from_arrays({}, [], options)
    if target.is_integer and len(target.shape or ()) > 1 and target.size(-1) != 1:
        raise OrtgradError(
            "The loss needs a label for each token, which JSON Lines text gives only for "
            "language modelling. Use the causal_lm loss, or give the data as arrays."
        )
    values = records.values(key, "target")
    first = values[0]
    for row, value in enumerate(values):
        if isinstance(first, list):
            alike = isinstance(value, list) and len(value) == len(first)
        else:
            alike = not isinstance(value, list | dict)
        if not alike:
            raise OrtgradError(
                f"The label in {records.locate(row)} is {quoted(value)}. Give every line a class, "
                "a number, or a list of as many numbers."
            )
    labels = values if isinstance(first, list) else np.array(values, dtype=object)
    return from_arrays({target.name: labels}, [target], options, records.locate)


def _tokenizer(options: DataOptions, fixed_length: int | None) -> tuple[Any, int]:
    """The tokenizer, set to cut and not to pad, and the id to pad with."""
    if options.tokenizer is None:
        raise OrtgradError(
            "Text needs the tokenizer option. Give the model's tokenizer.json, or its name on "
            "the Hugging Face hub."
        )
    path = Path(options.tokenizer)
    try:
        if path.exists() or path.suffix == ".json" or path.is_absolute():
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = Tokenizer.from_pretrained(str(options.tokenizer))
    except Exception as error:  # the library raises nothing narrower
        raise OrtgradError(
            f"Cannot load the tokenizer {quoted(options.tokenizer)}: {quoted(error)}. Give a "
            "tokenizer.json, its folder, or a name on the Hugging Face hub."
        ) from error

    own_length = (tokenizer.truncation or {}).get("max_length", _DEFAULT_MAX_LENGTH)
    length = options.max_length or fixed_length or own_length
    shortest = tokenizer.num_special_tokens_to_add(True) + 1
    if not shortest <= length <= (fixed_length or length):
        limit = f" and at most the model's {fixed_length}" if fixed_length else ""
        raise OrtgradError(f"max_length is {length}. Give at least {shortest}{limit}.")
    pad_ids = [(tokenizer.padding or {}).get("pad_id")]
    pad_ids += map(tokenizer.token_to_id, ("[PAD]", "<pad>"))
    tokenizer.enable_truncation(length)
    tokenizer.no_padding()
    return tokenizer, next((pad_id for pad_id in pad_ids if pad_id is not None), 0)


def _encode(tokenizer: Any, texts: list[Any], locate: Locate) -> list[dict[str, Array]]:
    counting = np.arange(min(tokenizer.truncation["max_length"], 1 << 20))
    ones = np.ones_like(counting)
    rows: list[dict[str, Array]] = []
    cut = 0
    for first in range(0, len(texts), _ENCODED_AT_ONCE):
        try:
            encodings = tokenizer.encode_batch(texts[first : first + _ENCODED_AT_ONCE])
        except Exception as error:
            raise OrtgradError(
                f"The tokenizer fails on the text: {quoted(error)}. Use the model's own tokenizer."
            ) from error
        for encoding in encodings:
            if not (length := len(encoding)):
                raise OrtgradError(f"The text in {locate(len(rows))} is empty. Remove that line.")
            ids, types = np.array([encoding.ids, encoding.type_ids], np.int32)
            values = (ids, ones[:length], types, counting[:length])
            rows.append(dict(zip(_TOKEN_INPUTS, values, strict=True)))
            cut += bool(encoding.overflowing)
    if cut:
        logging.getLogger("ortgrad").warning(
            "%d of %d texts are cut to %d tokens (max_length).", cut, len(rows), len(counting)
        )
    return rows


def _check_tokens(rows: list[Array], field: Field, locate: Locate) -> None:
    if field.shape is not None and len(field.shape) != 2:
        raise OrtgradError(
            f"{quoted(field.name)} has {len(field.shape)} axes, but tokens have two: batch and "
            "sequence. Give this model's data as arrays."
        )
    converted(np.array([row.max() for row in rows]), field, locate)
