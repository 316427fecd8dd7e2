"""Text in JSON Lines, for classification or embeddings."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.arrays import from_arrays
from ortgrad.data.batch import fixed_batch_size
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field, Locate, converted
from ortgrad.data.labels import single_target
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import stacked
from ortgrad.data.sources.records import Records
from ortgrad.data.text.keys import label_keys, with_text_keys
from ortgrad.data.text.tokens import Encoder, Tokens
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
    if not token_roles(fields):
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

    lines = list(zip(*map(records.texts, keys), strict=True))
    texts = [(text,) for line in lines for text in line] if per_line > 1 else lines
    inputs = TokenInputs(fields, options, texts, lambda row: records.locate(row // per_line))
    most_rows = fixed_batch_size(fields)

    def take(indices: Array) -> dict[str, Array]:
        if per_line > 1 and most_rows and len(indices) > most_rows:
            raise OrtgradError(
                f"The model was exported for {most_rows} rows, and each line makes {per_line}. "
                f"Use a batch size of {most_rows // per_line}, or export a dynamic batch axis."
            )
        return inputs.take(indices) | labels.take(indices)

    return Rows(take, np.arange(len(records)), labels.options, in_memory=True, rows_each=per_line)


class TokenInputs:
    """A model's inputs for one text, or one pair of texts, in each row."""

    def __init__(
        self,
        fields: Sequence[Field],
        options: DataOptions,
        texts: Sequence[Sequence[str]],
        locate: Locate,
        *,
        with_ends: bool = False,
    ) -> None:
        self._roles = token_roles(fields)
        self._width = next(filter(None, (field.size(1) for field in self._roles)), None)
        self._encoder = Encoder(options, self._width, with_ends=with_ends)
        self.tokens = self._encoder.encode(texts)
        for index, row in enumerate(self.tokens):
            if not len(row.ids):
                raise OrtgradError(f"The text in {locate(index)} is empty. Remove that line.")
        for field, role in self._roles.items():
            check_token_rank(field)
            largest = [_TOKEN_INPUTS[role](row).max() for row in self.tokens]
            converted(np.array(largest), field, locate)

    def take(self, indices: Array) -> dict[str, Array]:
        rows, batch = [self.tokens[index] for index in indices], {}
        for field, role in self._roles.items():
            filling = self._encoder.pad_id if role == "input_ids" else 0
            batch[field.name] = self.padded([*map(_TOKEN_INPUTS[role], rows)], field, filling)
        return batch

    def padded(self, rows: Sequence[Array], field: Field, filling: int | None = None) -> Array:
        """A value for each token, padded as the model and the tokenizer ask."""
        field = replace(field, shape=(None, self._width))
        return stacked(rows, field, filling, left=self._encoder.pads_left)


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


def check_token_rank(field: Field, ranks: Sequence[int] = (2,)) -> None:
    if field.shape is not None and len(field.shape) not in ranks:
        raise OrtgradError(
            f"{quoted(field.name)} has {len(field.shape)} axes, but tokens have two: batch and "
            "sequence. Give this model's data as arrays."
        )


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
