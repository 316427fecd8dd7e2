"""Which positions of a model's output are real, and which only pad a sequence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

from gradient_builders import traits
from gradient_builders.core import DataType, Size, Tensor, arange, dims, op, topological
from gradient_builders.errors import OrtgradError
from gradient_builders.windows.window import Window
from ortgrad.graph.axes import computed_inputs, layer_axis
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import attention_masks, listing
from ortgrad.losses.fitting import fitted


@dataclass(frozen=True)
class Padding:
    """Where an output has a value for each token, or each frame, of a padded input.

    Attributes:
        mask: True at real positions. It has the output's rank, and broadcasts to its shape. None
            if no input of the model marks them.
    """

    mask: Tensor | None


def padding_of(y: Tensor, graph: Graph) -> Padding | None:
    """None if no axis of `y` is a sequence's."""
    if not y.has_rank:
        return None
    rows = int(y.shape[1:2] == (graph.batch_size,) != y.shape[:1])
    found = [(s, axes) for s in _sequences(y, graph) if (axes := s.axes_of(y, rows))]
    if len(found) > 1:
        raise OrtgradError(
            f"The model has the masks {listing(attention_masks(graph.inputs))}, and it is unclear "
            f"which marks the tokens of {y.label}. Give the loss one with mask, or name a pooled "
            "tensor with output."
        )
    if not found:
        return None
    [(sequence, axes)] = found
    if sequence.mask is None:
        return Padding(None)
    return Padding(reduce(and_, (sequence.marks(y, rows, axis) for axis in axes)))


def along(mask: Tensor, y: Tensor, axes: Sequence[int]) -> Tensor:
    """A mask for these axes of `y`, in increasing order, as one that broadcasts to `y`."""
    mask = fitted(mask if mask.dtype == DataType.BOOL else ~mask.equal(0), [*map(y.size, axes)])
    others = [axis for axis in range(y.rank) if axis not in axes]
    return mask.unsqueeze(others) if others else mask


def real_frames(y: Tensor, axis: int, mask: Tensor, inputs: Iterable[Tensor]) -> Tensor:
    """How many frames each row of `y` would have without its padding."""
    samples, frames, real = mask.size(1), y.size(axis), mask.cast(DataType.INT64).sum(1)
    share = (real * frames + samples - 1) // samples
    windows = _convolutions([x for x in inputs if x.is_float and x is not mask], y)
    made, whole = (_frames(windows, n) for n in (real, real * 0 + samples))
    # Where something else shortens the sequence, the convolutions miss the padded row's length.
    return op.Where(op.Equal(whole, frames), op.Max(made, 0), share)


@dataclass(frozen=True)
class _Sequence:
    """The inputs that hold one text or one recording for each row, and their mask."""

    inputs: Sequence[Tensor]
    mask: Tensor | None

    @property
    def lengths(self) -> set[dims.Dim]:
        """The names of its length. A decoder's mask has one of its own, for the cache's sake."""
        if self.mask is None:
            seconds = ((x, x.shape[1]) for x in self.inputs)
            return {n for x, n in seconds if not (x.is_float and isinstance(n, int))}
        own = self.mask.shape[1]
        others = (x.shape[1] for x in self.inputs if own not in x.shape)
        return {own, *(n for n in others if not isinstance(n, int))}

    @property
    def signals(self) -> list[Tensor]:
        """Samples, which a model may turn into fewer frames. Token ids keep their number."""
        return [] if any(not x.is_float for x in self.inputs) else list(self.inputs)

    def axes_of(self, y: Tensor, rows: int) -> list[int]:
        lengths, others = self.lengths, [axis for axis in range(y.rank) if axis != rows]
        named = {n for n in lengths if not isinstance(n, int)}
        if proved := [axis for axis in others if y.shape[axis] in named]:
            return proved
        if self.mask is not None and y.rank and y.shape[0] == dims.product(self.mask.shape):
            return [0]  # the tokens of all rows, one after another
        windows = _convolutions(self.signals, y)
        fixed = {_frames(windows, n) for n in lengths if isinstance(n, int)}
        for axis in others:
            size = y.shape[axis]
            if (size in fixed or (named and dims.is_vague(size))) and not _are_features(y, axis):
                return [axis]
        return []

    def marks(self, y: Tensor, rows: int, axis: int) -> Tensor:
        mask = self.mask
        assert mask is not None
        if axis == rows:
            return along(mask.flatten(), y, [axis])
        if self.signals and y.shape[axis] not in self.lengths:
            mask = arange(y.size(axis)) < real_frames(y, axis, mask, self.signals)[:, None]
        return along(mask if rows < axis else mask.T, y, sorted([rows, axis]))


def _sequences(y: Tensor, graph: Graph) -> list[_Sequence]:
    """Those that `y` may have its tokens from. An input and its mask start their names alike."""
    inputs = {name: x for name, x in graph.inputs.items() if x.has_rank and x.rank in (2, 3)}
    names = attention_masks(inputs)
    masks = {_prefix(name): inputs[name] for name in names if inputs[name].rank == 2}
    read = {y, *(x for node in topological([y]) for x in node.inputs)}
    groups: dict[str, list[Tensor]] = {}
    for name, x in inputs.items():
        if name not in names and x in read:
            prefix = max(filter(name.startswith, ["", "decoder_", *masks]), key=len)
            groups.setdefault(prefix, []).append(x)
    if "decoder_" in groups:  # it only attends to the encoder's tokens
        groups = {"decoder_": groups["decoder_"]}
    elif "" in groups:
        groups.pop("encoder_", None)
        unused = [p for p in masks if not any(n.startswith(p) for n in inputs.keys() - {*names})]
        if len(masks) == len(unused) == 1:
            masks[""] = masks[unused[0]]
    return [_Sequence(group, masks.get(prefix)) for prefix, group in groups.items()]


def _prefix(mask: str) -> str:
    return mask.removesuffix("attention_mask").removesuffix("input_mask")


def _are_features(y: Tensor, axis: int) -> bool:
    """Whether an axis that could be a sequence's, by its size, is a layer's width."""
    if y.rank > 2 and axis == (layer_axis(y) or y.rank - 1):
        return True
    while (node := y.node) and node.operator not in traits.MATMUL:
        read = [x for x in computed_inputs(node) if x.has_rank and x.rank > 1]
        if same := [x for x in read if x.shape[1:] == y.shape[1:]]:
            y = same[0]
        elif y.rank > 2:  # unless one vector for each row has been cut into parts
            is_view = node.operator in traits.VIEW
            return is_view and any(
                x.shape[:-1] == y.shape[:1] != (1,) and x.shape[1] != y.shape[axis] for x in read
            )
        elif node.operator == "Gather" and not read:  # a number for each id
            return False
        elif node.operator in traits.VIEW and read and read[0].shape[-1] == 1:
            return read[0].rank > 2 and layer_axis(read[0]) == 1
        else:  # [batch, tokens] remains where features are dropped, and not where tokens are
            return not any(x.rank > 2 and x.shape[1] == y.shape[1] != x.shape[2] for x in read)
    return node is not None and y.rank == 2


def _frames(windows: Iterable[Window], samples: Size) -> Size:
    for window in windows:
        (samples,) = window.counts([samples])
    return samples


def _convolutions(signals: Iterable[Tensor], y: Tensor) -> list[Window]:
    """The 1-D convolutions between a signal and `y` that no residual bypasses."""
    passed: dict[Tensor, list[Window]] = {x: [] for x in signals}
    for node in topological([y]) if passed else ():
        if not (ways := [passed[x] for x in node.inputs if x in passed]):
            continue
        way = min(ways, key=len)
        if node.operator == "Conv" and (kernel := node.input(1)).rank == 3:
            way = [*way, Window.given(node, kernel.sizes[2:])]
        passed |= {result: way for result in node.outputs if result.is_float}
    return passed.get(y, [])
