"""Where the windows of a convolution or a pool lie."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypedDict

from gradient_builders.core import Node, Size, Tensor, arange, op, scalar
from gradient_builders.core.sizes import at_least, fixed, product
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import pad


class Attributes(TypedDict):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[Size, ...]


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. Pads may be run-time sizes, and negative ones crop."""

    kernel: tuple[Size, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[Size, ...]
    after: tuple[Size, ...]

    @classmethod
    def given(cls, node: Node, kernel: Sequence[Size]) -> Self:
        """What the attributes of `node` say outright."""
        rank, attrs = len(kernel), node.attrs
        explicit = attrs.get("auto_pad", "NOTSET") == "NOTSET"
        pads = (explicit and attrs.get("pads")) or (0,) * 2 * rank
        strides, dilations = (attrs.get(name) or (1,) * rank for name in ("strides", "dilations"))
        return cls(tuple(kernel), strides, dilations, pads[:rank], pads[rank:])

    @classmethod
    def over(cls, x: Tensor, node: Node, kernel: Sequence[Size]) -> Self:
        """The windows of a Conv or a pool, with `auto_pad` worked out as the runtime does."""
        window, auto_pad = cls.given(node, kernel), node.attr("auto_pad")
        if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
            return window
        totals = []
        for size, length, stride, dilation in zip(
            x.sizes[2:], kernel, window.strides, window.dilations, strict=True
        ):
            total = length - 1 - ((size + (stride - 1)) % stride if stride > 1 else 0)
            # The runtime's kernels leave the dilation out, which its shape inference does not,
            # and its versions share out a negative total in different ways.
            if (dilation > 1 and length != 1) or fixed(total, fixed(length, 1) - stride) < -1:
                raise OrtgradError(
                    f"With auto_pad={auto_pad} and a dilation, or a stride much longer than the "
                    "kernel, ONNX Runtime and the specification disagree on where the windows "
                    "lie. Give the node explicit pads."
                )
            totals.append(at_least(total, 0))
        return window._shared_out(totals, auto_pad)

    @classmethod
    def of_transposed(cls, node: Node, x: Tensor, kernel: Sequence[Size]) -> Self:
        """The windows that a ConvTranspose writes, one for each position of its input `x`."""
        window, auto_pad = cls.given(node, kernel), node.attr("auto_pad")
        extra = node.attr("output_padding") or (0,) * window.rank
        if wanted := node.attr("output_shape"):
            natural, wanted = window.extents(x.sizes[2:]), wanted[-window.rank :]
        elif auto_pad.startswith("SAME"):
            natural, wanted = window.reach, window.strides
        else:
            return window
        totals = [at_least(n + e - w, 0) for n, e, w in zip(natural, extra, wanted, strict=True)]
        return window._shared_out(totals, auto_pad)

    def _shared_out(self, totals: Sequence[Size], auto_pad: str) -> Self:
        less = tuple(total // 2 for total in totals)
        more = tuple(total - half for total, half in zip(totals, less, strict=True))
        before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
        return replace(self, before=before, after=after)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def reach(self) -> list[Size]:
        """From a window's first element to its last."""
        return [
            k if d == 1 else (k - 1) * d + 1
            for k, d in zip(self.kernel, self.dilations, strict=True)
        ]

    def extents(self, counts: Sequence[Size]) -> list[Size]:
        """From the first element of the first window to the last of the last."""
        return [(n - 1) * s + r for n, s, r in zip(counts, self.strides, self.reach, strict=True)]

    def counts(self, sizes: Sequence[Size]) -> list[Size]:
        """How many windows fit."""
        axes = zip(sizes, self.before, self.after, self.reach, self.strides, strict=True)
        return [(size + before + after - reach) // s + 1 for size, before, after, reach, s in axes]

    def reversed(self, sizes: Sequence[Size]) -> Self:
        """The windows that read each input's gradient from an output spaced out by the strides."""
        axes = zip(sizes, self.counts(sizes), self.strides, self.before, strict=True)
        after = tuple(size + before - count * stride for size, count, stride, before in axes)
        before = tuple(r - 1 - pad for r, pad in zip(self.reach, self.before, strict=True))
        return replace(self, strides=(1,) * self.rank, before=before, after=after)

    def fitted(self, sizes: Sequence[Size], counts: Sequence[Size]) -> Self:
        """With the trailing pads at which `counts` windows end exactly at the edge."""
        ends = zip(self.extents(counts), sizes, self.before, strict=True)
        return replace(self, after=tuple(extent - size - pad for extent, size, pad in ends))

    def places(self, axis: int, counts: Sequence[Size]) -> Tensor:
        """Where along a padded axis each element of each window lies: [kernel, windows]."""

        def coordinates(sizes: Sequence[Size]) -> Tensor:
            along = arange(sizes[axis]).unsqueeze(range(1, self.rank - axis))
            return op.Expand(along, sizes).reshape([product(sizes)])

        within = coordinates(self.kernel) * self.dilations[axis]
        return within.unsqueeze(1) + coordinates(counts) * self.strides[axis]

    def positions(self, sizes: Sequence[Size], counts: Sequence[Size]) -> Tensor:
        """The same in a padded image of `sizes`, flattened."""
        positions = self.places(0, counts)
        for axis in range(1, self.rank):
            positions = positions * scalar(sizes[axis]) + self.places(axis, counts)
        return positions

    @property
    def is_pointwise(self) -> bool:
        return all(n == 1 for n in (*self.kernel, *self.strides)) and all(n == 0 for n in self.pads)

    @property
    def starts_in_padding(self) -> bool:
        """Whether the first window is known to read nothing else."""
        pairs = zip(self.before, self.reach, strict=True)
        return any(isinstance(n, int) and isinstance(r, int) and n >= r for n, r in pairs)

    @property
    def pads(self) -> tuple[Size, ...]:
        return self.before + self.after

    @property
    def is_plain(self) -> bool:
        """Whether attributes can say the pads."""
        return all(isinstance(pad, int) and pad >= 0 for pad in self.pads)

    @property
    def is_fixed(self) -> bool:
        return self.is_plain and all(isinstance(n, int) for n in self.kernel)

    @property
    def unpadded(self) -> Self:
        return replace(self, before=(0,) * self.rank, after=(0,) * self.rank)

    @property
    def attrs(self) -> Attributes:
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.pads}

    def made_plain(self, x: Tensor) -> tuple[Tensor, Self]:
        """The same windows over `x`, which is padded now if attributes cannot say how."""
        return (x, self) if self.is_plain else (pad(x, self.before, self.after), self.unpadded)
