"""Running a decoder on a batch of sequences, and keeping their caches.

A prompt is never padded: it is read only with others of its length. Then the caches are joined for
the steps. So padding reaches no recurrent state, and the last position is every row's own.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from gradient_builders.core import Array, Tensor
from gradient_builders.errors import OrtgradError
from ortgrad.generation.compiling import compile_for_decoding
from ortgrad.generation.fused import GQA
from ortgrad.generation.graphs import IDS, LOGITS, MASK, POSITIONS, Cache, Graphs, graphs_of
from ortgrad.graph.collector import collector_paused
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Buffer, Session, SessionOptions
from ortgrad.sessions import compile_options, open_session
from ortgrad.step.task import Task

Source = Mapping[str, Array]
"""What a decoder reads beside its own tokens, for one row: an encoder's output, and its mask."""

_ROOM = 256  # tokens that a cache has slots for, before it is copied to a longer one


class Past(NamedTuple):
    """One row's caches after `length` tokens, without padding and without the axis of rows."""

    length: int
    caches: Mapping[str, Array]
    source: Source


class Decoder:
    """A task's model, ready to generate. It reads the trained weights from `state` at each run.

    Attributes:
        fixed_rows, fixed_length: The sizes that the model was exported for, if it was.
        in_place: The caches that a step writes into, where the others are made anew.
    """

    @collector_paused()
    def __init__(self, task: Task, options: SessionOptions, state: Mapping[str, Buffer]) -> None:
        self._options, self.state, self.device = options, state, options.device
        try:
            self._open(graphs_of(task.edited, task.options, task.state, fused=True))
        except OrtgradError:  # an older runtime lacks some of the operators, or of their options
            self._open(graphs_of(task.edited, task.options, task.state, fused=False))
        ids = self.graphs.prompt.inputs[self.graphs.roles[IDS]]
        self.fixed_rows, self.fixed_length = (n if isinstance(n, int) else None for n in ids.shape)

    def _open(self, graphs: Graphs) -> None:
        self.graphs, self.in_place = graphs, set[str]()
        self._encoder = graphs.encoder and self._session(graphs.encoder)
        self._prompt = self.step = self._session(graphs.prompt)
        if graphs.step and graphs.step is not graphs.prompt:
            self.step = self._session(graphs.step)

    def _session(self, graph: Graph) -> Session:
        compiled = compile_for_decoding(graph, compile_options(self._options))
        self.in_place = _written_in_place(compiled.graph, self.graphs.caches)
        return open_session(compiled, self._options, spin=True)

    def encode(self, inputs: Mapping[str, Array]) -> list[Source]:
        """For a batch of an encoder's inputs."""
        arrays = {**inputs, **(self._run(self._encoder, inputs) if self._encoder else {})}
        read = [name for name in arrays if name in {*self._prompt.inputs, *self.step.inputs}]
        rows = len(next(iter(inputs.values())))
        return [{name: arrays[name][row] for name in read} for row in range(rows)]

    def read(
        self, sequences: Sequence[Sequence[int]], sources: Sequence[Source]
    ) -> tuple[list[Array], list[Past]]:
        """The logits of the token after each sequence. Equal prompts are read once."""
        keys = [(len(x), tuple(x), id(y)) for x, y in zip(sequences, sources, strict=True)]
        distinct, found = dict(zip(keys, sources, strict=True)), {}
        for length, group in groupby(sorted(distinct), key=lambda key: key[0]):
            own = list(group)
            rows = [own[row % len(own)] for row in range(self.fixed_rows or len(own))]
            feeds = _stacked([distinct[key] for key in rows])
            feeds |= self.feeds(np.array([key[1] for key in rows]), np.full(len(rows), length))
            for name, cache in self.graphs.caches.items():
                shape = [*cache.shape]
                shape[cache.row_axis] = len(rows)
                feeds[name] = np.zeros(shape, self._prompt.inputs.get(name))
            results = self._run(self._prompt, feeds)
            logits = results[LOGITS]
            logits = logits[:, min(length, logits.shape[1]) - 1] if logits.ndim == 3 else logits
            caches = {name: results[cache.present] for name, cache in self.graphs.caches.items()}
            for row, key in enumerate(own):
                found[key] = logits[row], self.past(caches, row, length, distinct[key])
        return [found[key][0] for key in keys], [found[key][1] for key in keys]

    def past(self, caches: Mapping[str, Array], row: int, length: int, source: Source) -> Past:
        own = {}
        for name, cache in self.graphs.caches.items():
            own[name] = caches[name][_place(cache, row, length)]
        return Past(length, own, source)

    def feeds(self, ids: Array, lengths: Array, width: int | None = None) -> dict[str, Array]:
        """For tokens that make their rows so long, in a cache that is then `width` wide.

        The mask is padded on the left, as appended caches are. GroupQueryAttention only sums it.
        """
        count, width = ids.shape[1], width or int(lengths.max())
        mask = np.arange(width, 0, -1) <= lengths[:, None]
        if self.fixed_length:  # a causal model's logits do not depend on what follows
            ids, mask = (np.pad(x, [(0, 0), (0, self.fixed_length - count)]) for x in (ids, mask))
        positions = np.arange(ids.shape[1]) + (lengths[:, None] - count)
        values = {IDS: ids, MASK: mask, POSITIONS: positions, "cache_position": positions[0]}
        values |= {"token_type_ids": 0 * ids, "num_logits_to_keep": np.array(1)}
        feeds, inputs = {}, self.graphs.prompt.inputs
        for role, name in self.graphs.roles.items():
            x, value = inputs[name], values[role]
            dtype = self.step.inputs.get(name) or x.dtype.numpy()
            if x.has_rank and x.rank > value.ndim:
                value = _with_more_axes(role, value, x, ids.shape[1], dtype)
            feeds[name] = np.array(value, dtype, order="C")
        return feeds

    def _run(self, session: Session, feeds: Mapping[str, Array]) -> dict[str, Array]:
        given: dict[str, Any] = {n: x for n, x in self.state.items() if n in session.inputs}
        given |= {
            n: np.asarray(x, session.inputs[n]) for n, x in feeds.items() if n in session.inputs
        }
        return session.run(given)


class Batch:
    """Rows that take their steps together, on one binding.

    Attributes:
        width: The length of the longest row.
        capacity: How long that can become.
    """

    def __init__(self, decoder: Decoder, pasts: Sequence[Past], most: int) -> None:
        """No row will be longer than `most`."""
        self._decoder, self._sources = decoder, [past.source for past in pasts]
        self._lengths = np.array([past.length for past in pasts])
        self.width = int(self._lengths.max())
        self.capacity = min(most, self.width + _ROOM)
        self._caches = {name: self._joined(name, pasts) for name in decoder.graphs.caches}
        session, outputs = decoder.step, dict[str, Buffer | None]({LOGITS: None})
        self._renewed = {}
        for name, cache in decoder.graphs.caches.items():
            if name in decoder.in_place:
                outputs[cache.present] = self._caches[name]
            elif cache.kind != "constant":
                outputs[cache.present], self._renewed[name] = None, cache.present
        self._binding = session.bind({}, outputs)
        self._bind({**decoder.state, **_stacked(self._sources), **self._caches})

    def advance(self, tokens: Sequence[int]) -> Array:
        """Add a token to each row. Returns the logits of the next ones."""
        self._lengths, self.width = self._lengths + 1, self.width + 1
        self._bind(self._decoder.feeds(np.array(tokens)[:, None], self._lengths, self.width))
        results = self._binding.run()
        renewed = {name: results[present] for name, present in self._renewed.items()}
        self._caches |= renewed
        self._bind(renewed)
        return results[LOGITS].numpy(copy=False).reshape(len(tokens), -1)

    def pasts(self, rows: Sequence[int]) -> list[Past]:
        caches = {name: buffer.numpy(copy=False) for name, buffer in self._caches.items()}
        past = self._decoder.past
        return [past(caches, row, int(self._lengths[row]), self._sources[row]) for row in rows]

    def _bind(self, inputs: Mapping[str, Any]) -> None:
        read = self._decoder.step.inputs
        self._binding.bind_inputs({name: x for name, x in inputs.items() if name in read})

    def _joined(self, name: str, pasts: Sequence[Past]) -> Buffer:
        cache, device = self._decoder.graphs.caches[name], self._decoder.device
        rows = [past.caches[name] for past in pasts]
        shape = np.max([row.shape for row in rows], axis=0).tolist()
        shape[cache.row_axis] = len(rows)
        if name in self._decoder.in_place:
            shape[cache.time_axis] = self.capacity
        buffer = Buffer.zeros(shape, rows[0].dtype)
        for row, entries in enumerate(rows):
            length = entries.shape[cache.time_axis or 0]
            buffer.numpy(copy=False)[_place(cache, row, length)] = entries
        return (
            buffer if device.kind == "cpu" else Buffer.from_numpy(buffer.numpy(copy=False), device)
        )


def _place(cache: Cache, row: int, length: int) -> tuple[slice, ...]:
    """Where in a batch's cache the entries of one row are."""
    place = [slice(None)] * len(cache.shape)
    place[cache.row_axis] = slice(row, row + 1)
    if cache.time_axis is not None:
        place[cache.time_axis] = slice(length) if cache.kind == "slots" else slice(-length, None)
    return tuple(place)


def _stacked(sources: Sequence[Source]) -> dict[str, Array]:
    return {name: np.stack([source[name] for source in sources]) for name in sources[0]}


def _with_more_axes(role: str, value: Array, x: Tensor, queries: int, dtype: Any) -> Array:
    """A mask for each query, or the same positions for each of a rotary embedding's axes."""
    sizes = [size if isinstance(size, int) else 1 for size in x.shape]
    if role != MASK:
        return np.broadcast_to(value, (*sizes[: x.rank - value.ndim], *value.shape))
    keys = value.shape[1]
    attends = np.tril(value[:, None].repeat(queries, axis=1), keys - queries)
    if x.rank == 3:
        return attends
    attends = attends[:, None].repeat(sizes[1], axis=1)
    return np.where(attends, 0, np.finfo(dtype).min) if x.is_float else attends


def _written_in_place(graph: Graph, caches: Mapping[str, Cache]) -> set[str]:
    """GroupQueryAttention adds only the new entries, if its past and present share a buffer."""
    written: dict[Tensor | None, Tensor] = {}
    for node in graph.nodes:
        if node.operator == GQA:
            written |= zip(node.inputs[3:5], node.outputs[1:3], strict=False)
    return {
        name
        for name, cache in caches.items()
        if cache.present in graph.outputs
        and written.get(graph.inputs.get(name)) is graph.outputs[cache.present]
    }
