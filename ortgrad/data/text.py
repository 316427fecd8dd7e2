"""Text in JSON Lines, for classification or embeddings."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.arrays import from_arrays
from ortgrad.data.batch import fixed_batch_size
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field, Locate, converted
from ortgrad.data.keys import label_keys, with_text_keys
from ortgrad.data.labels import single_target
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import stacked
from ortgrad.data.records import Records
from ortgrad.data.tokens import Encoder, Tokens
from ortgrad.graph.names import listing

logger = logging.getLogger("ortgrad")

_TOKEN_INPUTS: dict[str, Callable[[Tokens], Array]] = {
    "input_ids": lambda row: row.ids,
    "attention_mask": lambda row: np.ones_like(row.ids),
    "token_type_ids": lambda row: row.type_ids,
    "position_ids": lambda row: np.arange(len(row.ids)),
}
_YES, _NO = {"1", "1.0", "True"}, {"0", "0.0", "False"}


def read_texts(records: Records, fields: Sequence[Field], options: DataOptions) -> Rows:
    target = single_target(fields, "JSON Lines text")
    roles = token_roles(fields)
    if not roles:
        return read_labels(records, target, options)
    options = with_text_keys(records, options)
    keys = list(options.columns or ())
    per_line = len(keys) if options.split_pairs else 1
    if (wanted := options.rows_per_example) > 1:
        if per_line != wanted:
            raise OrtgradError(
                f"The loss takes {wanted} texts for each example, and a line gives {per_line}, "
                f"from {listing(keys)}. Name the texts with columns, or change the loss's texts."
            )
        once = read_labels(records, target, options)
        labels = replace(once, take=lambda rows: once.take(rows // per_line))
    elif per_line > 1 and target and not target.optional:
        labels = _partners(records, target, options, per_line)
    else:
        labels = read_labels(records, None if per_line > 1 else target, options)

    width = next(field.size(1) for field, role in roles.items() if role == "input_ids")
    encoder = Encoder(options, width)
    lines = list(zip(*map(records.texts, keys), strict=True))
    texts = [(text,) for line in lines for text in line] if per_line > 1 else lines
    tokens = encoder.encode(texts)
    _check_tokens(tokens, roles, lambda row: records.locate(row // per_line))
    most_rows = fixed_batch_size(fields)

    def take(indices: Array) -> dict[str, Array]:
        if per_line > 1 and most_rows and len(indices) > most_rows:
            raise OrtgradError(
                f"The model was exported for {most_rows} rows, and each line makes {per_line}. "
                f"Use a batch size of {most_rows // per_line}, or export a dynamic batch axis."
            )
        rows = [tokens[index] for index in indices]
        length = width or max((len(row.ids) for row in rows), default=1)
        batch = {
            field.name: _padded(rows, field, role, length, encoder.pad_id, encoder.pads_left)
            for field, role in roles.items()
        }
        return batch | labels.take(indices)

    return Rows(take, np.arange(len(records)), labels.options, in_memory=True, rows_each=per_line)


class TokenInputs:
    """A model's inputs for one text in each row, where the labels come from elsewhere."""

    def __init__(
        self,
        fields: Sequence[Field],
        options: DataOptions,
        texts: Sequence[str],
        locate: Locate,
        *,
        with_ends: bool = False,
    ) -> None:
        self._roles = token_roles(fields)
        self._width = next((field.size(1) for field in self._roles), None)
        self._encoder = Encoder(options, self._width, with_ends=with_ends)
        self.tokens = self._encoder.encode([(text,) for text in texts])
        _check_tokens(self.tokens, self._roles, locate)

    def take(self, indices: Array) -> dict[str, Array]:
        rows, encoder = [self.tokens[index] for index in indices], self._encoder
        length = self._width or max((len(row.ids) for row in rows), default=1)
        return {
            field.name: _padded(rows, field, role, length, encoder.pad_id, encoder.pads_left)
            for field, role in self._roles.items()
        }

    def padded_labels(self, rows: Sequence[Array], target: Field) -> Array:
        """A label for each token, padded as the tokens are."""
        step = -1 if self._encoder.pads_left else 1
        array = stacked([row[::step] for row in rows], replace(target, shape=(None, self._width)))
        return np.ascontiguousarray(array[:, ::step])


def token_roles(fields: Sequence[Field]) -> dict[Field, str]:
    """Where each input's values come from. A model's only input is the ids, whatever its name."""
    inputs = [f for f in fields if not f.target and (f.name in _TOKEN_INPUTS or not f.optional)]
    names = [field.name for field in inputs]
    if len(inputs) > 1 and ("input_ids" not in names or set(names) - set(_TOKEN_INPUTS)):
        raise OrtgradError(
            f"The model needs {listing(names)}, but a tokenizer makes {listing(_TOKEN_INPUTS)}. "
            "Rename the model's inputs, or give the data as arrays."
        )
    return {field: field.name if len(inputs) > 1 else "input_ids" for field in inputs}


def _padded(
    rows: Sequence[Tokens], field: Field, role: str, length: int, pad_id: int, on_left: bool
) -> Array:
    filling = pad_id if role == "input_ids" else 0
    array = np.full((len(rows), length), filling, field.dtype)
    for padded, row in zip(array, rows, strict=True):
        start = length - len(row.ids) if on_left else 0
        padded[start : start + len(row.ids)] = _TOKEN_INPUTS[role](row)
    return array


def read_labels(records: Records, target: Field | None, options: DataOptions) -> Rows:
    keys = label_keys(records, options)
    if target is None or (target.optional and not records.has(*keys)):
        return from_arrays({}, [], options)
    if target.is_integer and len(target.shape or ()) > 1 and target.size(-1) != len(keys):
        raise OrtgradError(
            "The loss needs a label for each token, which one text with one label does not give. "
            'Use the causal_lm loss, or give each line "tokens" and "tags".'
        )
    columns = [records.values(key, "target") for key in keys]
    values = columns[0] if len(keys) == 1 else list(map(list, zip(*columns, strict=True)))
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


def _partners(records: Records, target: Field, options: DataOptions, per_line: int) -> Rows:
    """A number for each text, equal for those that belong together. A third text has its own."""
    numbers = np.arange(len(records) * per_line).reshape(-1, per_line)
    keys = label_keys(records, options)
    if not (options.targets or records.mentions(*keys)):
        numbers[:, 1] = numbers[:, 0]
    else:
        values = list(map(str, records.values(keys[0], "target")))
        if set(values) <= _YES | _NO:
            match = np.array([value in _YES for value in values])
            numbers[match, 1] = numbers[match, 0]
            meaning = "1 says that a line's two texts belong together, and 0 that they do not"
        else:
            groups = read_labels(records, target, replace(options, classes=None))
            _, group = np.unique(groups.take(groups.indices)[target.name], return_inverse=True)
            numbers[:, :2] = numbers.size + group[:, None]
            meaning = "the texts of all lines with the same value belong together"
        message = "In %s, %s. For one sequence per line, set split_pairs=False (--join-pairs)."
        logger.warning(message, quoted(keys[0]), meaning)
    return from_arrays({target.name: numbers.ravel()}, [target], options)


def _check_tokens(rows: Sequence[Tokens], roles: Mapping[Field, str], locate: Locate) -> None:
    for index, row in enumerate(rows):
        if not len(row.ids):
            raise OrtgradError(f"The text in {locate(index)} is empty. Remove that line.")
    for field, role in roles.items():
        if field.shape is not None and len(field.shape) != 2:
            raise OrtgradError(
                f"{quoted(field.name)} has {len(field.shape)} axes, but tokens have two: batch and "
                "sequence. Give this model's data as arrays."
            )
        converted(np.array([_TOKEN_INPUTS[role](row).max() for row in rows]), field, locate)
