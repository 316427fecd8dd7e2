"""What a task asks of its data."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gradient_builders.core import Tensor, dims
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_count
from ortgrad.data import (
    BatchChecker,
    DataOptions,
    Dataset,
    Field,
    Sampler,
    fixed_batch_size,
    open_data,
    pad_batch,
)
from ortgrad.data.batch import SharedSizes, row_count
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import as_array
from ortgrad.data.frames import is_frame
from ortgrad.data.indexed import is_map_style
from ortgrad.data.part import MakePart, Request
from ortgrad.data.preview import Preview, preview_of
from ortgrad.data.recognition import find_records
from ortgrad.data.sources.folders import find_splits
from ortgrad.graph.graph import Graph
from ortgrad.graph.lookups import table_sizes
from ortgrad.graph.names import attention_masks, listing, select
from ortgrad.losses.attach import TargetInput
from ortgrad.model.edits.caches import reads_leading_padding
from ortgrad.runtime import Buffer
from ortgrad.settings import Settings, with_options
from ortgrad.settings.vocabulary import require_tokens
from ortgrad.step.task import Task
from ortgrad.trainer.process_group import ProcessGroup

logger = logging.getLogger("ortgrad")

_DEFAULT_BATCH_SIZE = 32
_EVALUATED_TOKENS = 4096  # for each rank, in a language model's default batch
_FILES = "tokenizer", "preprocessor"
_POSITIONS = re.compile(r"(^|\.)(position_embeddings|wpe|embed_positions)\.weight$")


class Feeder:
    """Checks batches, and fills up those that are too short for a model with a fixed batch size.

    Attributes:
        fields: For a set of rows, whose keys all have the same length.
        batch_fields: For ready-made batches, where an axis with a name of its own has any length.
        part: Makes labelled examples, for a loss whose examples are not read but generated.
    """

    part: MakePart | None = None

    def __init__(self, task: Task) -> None:
        self._example = example = task.objective.example
        self._rows_name, self._rows_each = task.rows_name, example.rows
        self._own_settings, self._new_tokens = task.edited.settings, task.edited.setup.tokens
        self._read: dict[str, Any] = {}
        self._model = _with_positions(task.edited.settings, task.model)
        # A new head's classes have no order until it has been trained.
        self._has_order = not task.edited.added.untrained or not task.edited.head
        # A checkpoint may go on with another loss, so `options` does not hold these.
        self._defaults: dict[str, Any] = {
            "split_pairs": example.split_pairs or example.rows > 1,
            "columns": example.text_keys,
            "preferences": example.preferences,
        }
        inputs, ranges = task.model.inputs, _id_ranges(task.model)
        tensors = [*inputs.values(), *(target.tensor for target in task.targets.values())]
        batch, may_pad = task.model.batch_size, not example.counts_padding
        lengths = attention_masks(inputs) if reads_leading_padding(task.model) else []
        self.fields = [
            _field(n, x, batch, valid=ranges.get(x), may_pad=may_pad, pads_right=n in lengths)
            for n, x in inputs.items()
        ]
        self.fields += [
            _field(name, target.tensor, batch, optional=True, counts_rows=True)
            if name == example.count_key
            else _target_field(name, target, batch)
            for name, target in task.targets.items()
        ]
        self.check_sizes = SharedSizes(
            {name: x.spec.shape or () for name, x in inputs.items()}
            | {name: target.named for name, target in task.targets.items()},
            rows=batch,
        )
        self.batch_fields = [
            replace(field, per_row=False) if x.spec.shape and x.shape[0] != batch else field
            for field, x in zip(self.fields, tensors, strict=True)
        ]
        self.fixed_size = fixed_batch_size(self.fields)
        is_only = example.causal_lm and len(inputs) == 1
        self._ids = next((f for f in self.fields if is_only or f.name == "input_ids"), None)
        self.options = DataOptions(
            classes=self._model.classes,
            causal_lm=example.causal_lm,
            feature_names={key: [*names] for key, names in self._model.feature_names.items()},
        )

    @property
    def options(self) -> DataOptions:
        """How data is read, with the classes and columns that the training data had."""
        return self._options

    @options.setter
    def options(self, options: DataOptions) -> None:
        unset: dict[str, Any] = {
            name: None for name, x in self._defaults.items() if getattr(options, name) == x
        }
        self._options = options = replace(options, **unset, rows_per_example=1)
        self.check = BatchChecker(self.batch_fields, options=options)
        # Read now, since the files may change during the run. A checkpoint's may be gone already.
        self._settings: Settings | None = None
        with suppress(OrtgradError):
            self._settings = self.settings

    @property
    def settings(self) -> Settings:
        """The model's, with `options` put first."""
        return self._settings or with_options(self._own_settings, vars(self.options))

    @property
    def max_positions(self) -> int | None:
        """The longest text, where the model's files or its table of positions give one."""
        return self._model.text.max_positions

    def read_files(self, changes: Mapping[str, Any]) -> None:
        """Read the tokenizer and preprocessor of `changes` now, and not at each later `open`."""
        self._read = {name: changes[name] for name in _FILES if changes.get(name)}
        self._model = with_options(self._model, self._read)

    def preview(self, data: Any, index: int, changes: Mapping[str, Any]) -> Preview:
        options = replace(self.options, **changes)
        return preview_of(data, index, options, self._model, DataOptions.asked_in(changes))

    def filled(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """A short batch comes back padded, and with the number of its real rows."""
        self.check_sizes(arrays)
        if (key := self._example.count_key) and key not in arrays:
            arrays = {**arrays, key: np.array(self._rows_each, np.int64)}
        size = self.fixed_size
        if size is None or (rows := row_count(arrays, self.fields)) == size:
            return arrays
        return {**pad_batch(arrays, self.fields, size), self._rows_name: np.array(rows, np.int64)}

    def is_full(self, arrays: Mapping[str, Any]) -> bool:
        """Whether `filled` has nothing to pad."""
        return self.fixed_size is None or row_count(arrays, self.fields) == self.fixed_size

    def refuse_nan(self, arrays: Mapping[str, Any]) -> None:
        """For a batch whose step was not finite. Skipping it would lose its sound rows too."""
        floats = (f for f in self.fields if f.name in arrays and not (f.is_integer or f.is_text))
        if names := [f.name for f in floats if not np.isfinite(_on_host(arrays[f.name], f)).all()]:
            raise OrtgradError(
                f"A batch holds NaN or infinity in {listing(names)}, and its loss or gradient is "
                "not finite, so the model does not deal with such values. Fill them in or remove "
                "their rows, which are named when allow_nan is not set."
            )

    def ignores_all(self, arrays: Mapping[str, Any]) -> bool:
        """Whether a target holds nothing but its `ignore_index`."""
        targets = (field for field in self.fields if field.ignore_index is not None)
        return any((_on_host(arrays[f.name], f) == f.ignore_index).all() for f in targets)

    def batch_size(self, wanted: int | None, ranks: int) -> int:
        if wanted is not None:
            check_count("batch_size", wanted)
            return wanted
        fixed = self.fixed_size
        return fixed // self._rows_each * ranks if fixed else _DEFAULT_BATCH_SIZE

    def can_size_in_tokens(self, data: Dataset) -> bool:
        return bool(self._ids and data.length and not self.fixed_size)

    def for_tokens(self, data: Dataset) -> Dataset:
        """A model that was exported for one length has every example padded to that."""
        width = self._ids and len(self._ids.shape or ()) == 2 and self._ids.size(1)
        if width and isinstance(data, Rows) and not data.is_packed:
            return replace(data, length=lambda _: width)
        return data

    def tokens(self, arrays: Mapping[str, Any]) -> int:
        """Those that the model reads, less any padding that a mask marks."""
        if self._ids is None:
            return 0
        mask = arrays.get("attention_mask")
        if isinstance(mask, np.ndarray) and mask.ndim == 2:
            return int(np.count_nonzero(mask))
        return math.prod(arrays[self._ids.name].shape)

    def splits(self, data: Any, validation: Any, changes: Mapping[str, Any]) -> tuple[Any, Any]:
        """What to train and to validate on, where `data` may be a folder that holds both."""
        classes = replace(self.options, **changes).classes
        found = find_splits(data, classes, labelled=any(field.target for field in self.fields))
        if found is None:
            return data, validation
        unused = found.others
        if validation is None and found.validation:
            validation = found.validation
            logger.info("Validating on %s.", quoted(validation))
        elif found.validation:
            unused = [found.validation, *unused]
        if unused:
            names = listing([path.name for path in unused])
            logger.warning("Training on %s, and leaving out %s.", quoted(found.train), names)
        return found.train, validation

    def open(
        self,
        data: Any,
        changes: Mapping[str, Any] | None = None,
        *,
        labelled: bool = True,
        trains: bool = False,
    ) -> Dataset:
        changes = changes or {}
        select(changes, vars(self.options), "option", globs_over=())
        are_batches = isinstance(data, Iterable) and not isinstance(data, str | Mapping | tuple)
        are_batches = are_batches and not (is_frame(data) or is_map_style(data, self.fields))
        options = replace(self.options, **{n: x for n, x in changes.items() if n not in self._read})
        defaults = {name: x for name, x in self._defaults.items() if getattr(options, name) is None}
        options, asked = replace(options, **defaults), DataOptions.asked_in(changes)
        if self._new_tokens and options.tokenizer:
            require_tokens(
                with_options(self._model, vars(options)).text.definition, self._new_tokens
            )
        fields = self.batch_fields if are_batches else self.fields
        if not labelled:
            return open_data(data, _unlabelled(fields), options, self._model, asked)
        if self._has_order and not trains:  # training gives sorted labels their outputs
            fields = [replace(field, has_order=field.target) for field in fields]
        options = replace(options, rows_per_example=self._rows_each)
        rows = open_data(data, fields, options, self._model, asked, self.part)
        if isinstance(rows, Rows) and rows.rows_each < self._rows_each:
            return rows.in_groups(self._rows_each)
        return rows

    def batches(
        self,
        data: Dataset,
        batch_size: int | None,
        group: ProcessGroup,
        by_length: bool = False,
        batch_tokens: int | None = None,
    ) -> Iterator[dict[str, Any]]:
        """`batch_tokens` holds only for data whose tokens can be counted."""
        if batch_tokens is not None:
            check_count("batch_tokens", batch_tokens)
        elif batch_size is None and self._example.causal_lm:
            batch_tokens = _EVALUATED_TOKENS * group.size
        size = self.batch_size(batch_size, group.size)
        sampler = Sampler(size, rank=group.rank, ranks=group.size)
        if batch_tokens and self.can_size_in_tokens(data):
            data, sampler = self.for_tokens(data), replace(sampler, batch_tokens=batch_tokens)
        shares = (
            (x for x, _ in data.batches_by_length(sampler)) if by_length else data.batches(sampler)
        )
        return (self.filled(share.arrays) for share in shares if share.rows)

    def input_batches(
        self, inputs: Any, batch_size: int | None, changes: Mapping[str, Any]
    ) -> Iterable[dict[str, Any]]:
        """Arrays stay one batch if they can, since they need not be rows at all."""
        are_arrays = isinstance(inputs, Mapping | tuple) or hasattr(inputs, "shape")
        fields = _unlabelled(self.batch_fields)
        if is_frame(inputs) or isinstance(inputs, Mapping):
            are_arrays = find_records(inputs, Request(fields, self.options, self.settings)) is None
        if are_arrays and batch_size is None and not changes:
            batch = BatchChecker(fields, options=self.options.copy())(inputs)
            if not self.fixed_size or row_count(batch, self.fields) <= self.fixed_size:
                return [self.filled(batch)]
        if are_arrays:  # a NaN here costs no other row
            changes = {"allow_nan": True, **changes}
        return self.batches(self.open(inputs, changes, labelled=False), batch_size, ProcessGroup())


def _on_host(value: Any, field: Field) -> np.ndarray:
    return value.numpy() if isinstance(value, Buffer) else as_array(value, field)


def _unlabelled(fields: list[Field]) -> list[Field]:
    return [replace(f, optional=True, valid=None) if f.target else f for f in fields]


def _field(name: str, x: Tensor, batch: dims.Dim | None, **details: Any) -> Field:
    if x.spec.kind != "tensor":
        raise OrtgradError(
            f"The input {x.label} is a {x.spec}, and a batch holds only tensors. "
            "Export the model with plain tensors as inputs."
        )
    shape = x.spec.shape
    sizes = None if shape is None else tuple(n if isinstance(n, int) else None for n in shape)
    field = Field(name, x.dtype.numpy(), sizes, **details)
    if not shape or shape[0] == batch:
        return field
    # A recurrent state, say, or a table that every batch shares.
    if not isinstance(batch, int) and batch in shape:
        return replace(field, per_row=False, row_axis=shape.index(batch))
    if not isinstance(shape[0], int):
        return field
    unnamed = [axis for axis, size in enumerate(shape) if _may_be(size, batch)]
    return replace(field, per_row=False, unnamed=tuple(unnamed))


def _may_be(size: dims.Dim, batch: dims.Dim | None) -> bool:
    if batch is None or isinstance(size, int) or isinstance(batch, int):
        return size == batch != 1
    return dims.is_vague(size) or dims.is_vague(batch)


def _target_field(name: str, target: TargetInput, batch: dims.Dim | None) -> Field:
    field = _field(name, target.tensor, batch, target=True, logits=target.logits)
    field = replace(field, defaults_to_tokens=target.defaults_to_tokens)
    return replace(field, valid=target.valid, ignore_index=target.ignore_index)


def _id_ranges(model: Graph) -> dict[Tensor, range]:
    """The ids that each input may hold, where it picks rows of a stored embedding."""
    sizes = table_sizes(model.nodes, stored_only=True)
    return {ids: range(size) for ids, size in sizes.items() if not ids.is_float}


def _with_positions(settings: Settings, model: Graph) -> Settings:
    """Where no file gives the longest text, a table of learned positions does."""
    tables = (x for name, x in model.weights.items() if _POSITIONS.search(name) and x.rank == 2)
    rows = [size for x in tables if isinstance(size := x.shape[0], int)]
    if settings.text.max_positions or not rows:
        return settings
    return replace(settings, text=replace(settings.text, max_positions=max(rows)))
