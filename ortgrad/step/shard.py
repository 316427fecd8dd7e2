"""Dividing a layout among ranks."""

from typing import NamedTuple

from ortgrad.step.layout import ACCUMULATED, GRADIENTS, Layout
from ortgrad.step.update import WEIGHT


class Span(NamedTuple):
    """Some elements of a flat buffer."""

    start: int
    size: int


class Shard:
    """The elements that one rank updates: an equal part of the dense gradients, wherever it falls.

    The weights, the optimizer's slots and the accumulated gradients all lie as the gradients do.
    A rank holds all of the weights, and of the others only what lies in its part. A single rank's
    shard is everything.

    Attributes:
        span: Of the dense gradients, whose buffer is lengthened to `ranks` times its size.
        starts: For each buffer that lies as the gradients do, where in them it begins.
        weights, divided: Those of the buffers that are held whole, and those that are not.
        sizes: The elements that this rank holds of each of the layout's buffers.
    """

    def __init__(self, layout: Layout, rank: int = 0, ranks: int = 1) -> None:
        self._whole, total = layout.sizes, layout.sizes[GRADIENTS]
        self.rank, self.ranks = (rank, ranks) if total else (0, 1)
        size = -(-total // (self.ranks * layout.unit)) * layout.unit
        self.span = Span(self.rank * size, size)
        self.starts = {ACCUMULATED: 0} if ACCUMULATED in layout.sizes else {}
        self.weights = []
        for segment in layout.segments:
            if segment.start is not None:
                self.starts |= dict.fromkeys(segment.buffers.values(), segment.start)
                self.weights.append(segment.buffers[WEIGHT])
        self.divided = [name for name in self.starts if self.ranks > 1 and name not in self.weights]
        self.sizes = layout.sizes | {name: self.of(name).size for name in self.divided}
        self.sizes[GRADIENTS] = size * self.ranks

    def of(self, buffer: str) -> Span:
        """This rank's elements of one of `starts`, counted in the whole of that buffer."""
        first, whole = self.span.start - self.starts[buffer], self._whole[buffer]
        start, stop = (min(max(x, 0), whole) for x in (first, first + self.span.size))
        return Span(start, stop - start)
