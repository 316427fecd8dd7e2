"""Dividing a layout among ranks."""

from typing import NamedTuple

from gradient_builders.errors import OrtgradError
from ortgrad.step.layout import GRADIENTS, Layout
from ortgrad.step.transition import AVERAGE
from ortgrad.step.update import WEIGHT


class Span(NamedTuple):
    """Some elements of a flat buffer."""

    start: int
    size: int


class Shard:
    """The elements that one rank updates: an equal part of the dense gradients, wherever it falls.

    Every slot lies as the gradients do. A rank holds all of the weights and their moving averages,
    and of the other slots only what lies in its part. A single rank's shard is everything.

    Attributes:
        span: Of the dense gradients, whose buffer is lengthened to `ranks` times its size.
        starts: For each buffer that lies as the gradients do, where in them it begins.
        replicated: The buffers of each slot that is held whole.
        divided: The buffers of the other slots.
        sizes: The elements that this rank holds of each of the layout's buffers.
    """

    def __init__(self, layout: Layout, rank: int = 0, ranks: int = 1) -> None:
        self._whole, total = layout.sizes, layout.sizes[GRADIENTS]
        self.rank, self.ranks = (rank, ranks) if total else (0, 1)
        if self.ranks > 1 and not layout.step.transition.is_elementwise:
            raise OrtgradError(
                "Adafactor updates each matrix as a whole, and keeps too little state to be worth "
                "dividing. Leave out shard."
            )
        size = -(-total // (self.ranks * layout.unit)) * layout.unit
        self.span = Span(self.rank * size, size)
        dense = [(s.buffers, s.start) for s in layout.segments if s.start is not None]
        self.starts = {buffer: start for buffers, start in dense for buffer in buffers.values()}
        slots = (WEIGHT, AVERAGE) if layout.averages else (WEIGHT,)
        self.replicated = [[buffers[slot] for buffers, _ in dense] for slot in slots]
        whole = {buffer for buffers in self.replicated for buffer in buffers}
        self.divided = [name for name in self.starts if self.ranks > 1 and name not in whole]
        self.sizes = layout.sizes | {name: self.of(name).size for name in self.divided}
        self.sizes[GRADIENTS] = size * self.ranks

    def of(self, buffer: str) -> Span:
        """This rank's elements of one of `starts`, counted in the whole of that buffer."""
        first, whole = self.span.start - self.starts[buffer], self._whole[buffer]
        start, stop = (min(max(x, 0), whole) for x in (first, first + self.span.size))
        return Span(start, stop - start)
