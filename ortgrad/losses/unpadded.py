"""Running a language model's linear layers on only the tokens that a loss needs.

Nearly all of a decoder's work treats each token alone. Those nodes get the needed tokens as one
row, [1, tokens, features]. Any other node, such as an attention, still sees [rows, length,
features], so this needs no mask for packing and knows nothing of how a model mixes its tokens.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any

from gradient_builders import traits
from gradient_builders.core import (
    DataType,
    Node,
    Rewriter,
    Spec,
    Tensor,
    arange,
    emitting,
    op,
    vector,
)
from gradient_builders.core.dims import Shape
from gradient_builders.core.node import site
from gradient_builders.core.ops import emit
from gradient_builders.core.schemas import MICROSOFT

_NORMS = "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"
_ACTIVATIONS = "Gelu", "BiasGelu", "FastGelu", "QuickGelu"
_PER_TOKEN = traits.ELEMENTWISE | {f"{MICROSOFT}::{name}" for name in (*_NORMS, *_ACTIVATIONS)}


def without_repeated_tokens(
    logits: Sequence[Tensor], inputs: Sequence[Tensor], labelled: Tensor
) -> list[Tensor]:
    """The same logits at the `labelled` positions, of causal models that read `inputs`.

    What follows a row's last labelled position is not computed, and a beginning that several rows
    share is computed once. The last layer is left whole, for its kernel to take.
    """
    size, classes = inputs[0].sizes, logits[0].shape[-1]
    labelled = labelled.assume(inputs[0].shape)
    needed = op.CumSum(labelled.cast(DataType.INT64), 1, reverse=1) > 0
    same = reduce(and_, (x.unsqueeze(1).equal(x.unsqueeze(0)) for x in inputs))
    shared = op.CumSum((~same).cast(DataType.INT32), 2).equal(0)  # [row, other row, position]
    # Each token is taken from the first row that has it, or from row 0 if no row needs it.
    owner = op.ArgMax((shared & needed.unsqueeze(0)).cast(DataType.INT32), axis=1, keepdims=0)
    is_kept = needed & owner.equal(arange(size[0]).unsqueeze(1))
    place = arange(size[1]).unsqueeze(0)
    is_kept = (is_kept | (place + arange(size[0]).unsqueeze(1)).equal(0)).flatten()  # never none
    number = is_kept.cast(DataType.INT64).cumsum(0) - 1
    origin = op.Gather(number, owner * size[1] + place).assume(inputs[0].shape)
    tokens = _Tokens(inputs[0].shape, op.NonZero(is_kept).flatten())

    def visit(node: Node, _original: Node) -> list[Tensor] | None:
        if site().body is not None:
            return None
        if node.operator == "Shape" and node.input() in tokens.compact:
            sizes = [*size, *node.input().sizes[2:]]
            return [vector(sizes[node.attr("start") : node.attr("end")])]
        if not tokens.is_per_token(node) or node.outputs[0].shape[-1] == classes:
            return None
        if not (_is_layer(node) or any(x in tokens.compact for x in node.inputs)):
            return None
        with emitting(name=node.name, internal=True):
            results = tokens.remade(node, tokens.picked)
            spread = [op.Gather(y.squeeze(0), origin) for y in results]
        tokens.compact |= zip(spread, results, strict=True)
        return spread

    return Rewriter(visit=visit, exact=True)(logits)


def at_positions(logits: Tensor, places: Tensor) -> Tensor:
    """[places, vocabulary], where the last layer runs only at these places of the flat batch."""
    tokens = _Tokens(logits.shape[:2], places)

    def picked(y: Tensor) -> Tensor:
        is_wide = y.shape[-1] == logits.shape[-1]
        if y not in tokens.compact and is_wide and y.node and tokens.is_per_token(y.node):
            tokens.compact |= zip(y.node.outputs, tokens.remade(y.node, picked), strict=True)
        return tokens.picked(y)

    return picked(logits).squeeze(0)


class _Tokens:
    """Some tokens of a batch of the size `batch`, and their values in each tensor so far."""

    def __init__(self, batch: Shape, places: Tensor) -> None:
        self._batch, self._places = batch, places
        self.compact: dict[Tensor, Tensor] = {}

    def picked(self, x: Tensor) -> Tensor:
        if x not in self.compact:
            rows = op.Gather(op.Flatten(x, axis=2), self._places)
            self.compact[x] = rows.assume((*self._places.shape, x.shape[2])).unsqueeze(0)
        return self.compact[x]

    def remade(self, node: Node, picked: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        inputs = [picked(x) if x is not None and self._has_tokens(x) else x for x in node.inputs]
        front = (1, *self._places.shape)
        specs = [Spec(y.dtype, (*front, y.shape[2])) for y in node.outputs]
        identity: dict[str, Any] = {"domain": node.domain, "version": node.version}
        identity |= {"name": node.name, "internal": node.internal}
        return emit(node.op_type, inputs, node.attrs, specs, **identity).outputs

    def is_per_token(self, node: Node) -> bool:
        """Whether the node treats each token alone, and shapes prove it."""
        if node.definition or not all(y.is_float and self._has_tokens(y) for y in node.outputs):
            return False
        first, *rest = (x for x in node.inputs if x is not None)
        if _is_layer(node):
            return self._has_tokens(first)
        if node.operator == "ReduceMean":
            axes = rest[0].value if rest else None
            return axes is not None and axes.tolist() in ([-1], [2]) and self._has_tokens(first)
        if node.operator in ("LayerNormalization", "Split", "Concat"):
            return node.attr("axis") in (-1, 2) and self._has_tokens(first)
        return node.operator in _PER_TOKEN and all(
            self._has_tokens(x) or (x.has_rank and all(size == 1 for size in x.shape[:-1]))
            for x in (first, *rest)
        )

    def _has_tokens(self, x: Tensor) -> bool:
        shape = x.spec.shape or ()
        return len(shape) == 3 and shape[:2] == self._batch and isinstance(shape[2], int)


def _is_layer(node: Node) -> bool:
    if node.operator == "MatMul":
        return len(node.input(1).spec.shape or ()) == 2
    return node.operator == f"{MICROSOFT}::MatMulNBits"
