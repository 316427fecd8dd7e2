"""Gradients as parts of an expression, so that a loss can contain one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import overload

from gradient_builders import traits
from gradient_builders.catalogue import RuleBook
from gradient_builders.core import Rewriter, Tensor, nested, ones_like, topological, zeros_like
from gradient_builders.core.node import now
from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.forward import linearize
from ortgrad.autodiff.prepare import Scope
from ortgrad.autodiff.reverse import differentiate

_enclosing: ContextVar[Scope | None] = ContextVar("enclosing", default=None)


@contextmanager
def enclosing(scope: Scope) -> Iterator[None]:
    """Have `grad` use the scope of the call that runs the user's code in this block."""
    token = _enclosing.set(scope)
    try:
        yield
    finally:
        _enclosing.reset(token)


@overload
def grad(y: Tensor, x: Tensor, seed: Tensor | None = None) -> Tensor: ...
@overload
def grad(y: Tensor, x: Sequence[Tensor], seed: Tensor | None = None) -> list[Tensor]: ...
def grad(
    y: Tensor, x: Tensor | Sequence[Tensor], seed: Tensor | None = None
) -> Tensor | list[Tensor]:
    """The gradient of the sum of `y`, or of `seed * y`, with respect to one or several tensors.

    All are symbolic, and the result can be differentiated in turn. It is zeros where `y` does not
    depend on `x`.
    """
    xs = list(x) if isinstance(x, Sequence) else [x]
    for tensor in (y, *xs):
        if not isinstance(tensor, Tensor) or not tensor.is_float:
            raise OrtgradError(
                f"ortgrad.grad takes symbolic float tensors, such as a loss gets, not {tensor!r}. "
                "For arrays, use ortgrad.Function."
            )
    seed = ones_like(y) if seed is None else seed.cast(y.dtype).expand_like(y)
    grads = pull_back([y], [seed], xs)
    return grads if isinstance(x, Sequence) else grads[0]


def gradient_node(
    y: Tensor, xs: Sequence[Tensor], rules: RuleBook, weights: Collection[Tensor]
) -> list[Tensor]:
    """The outputs of a Gradient node in a model's file. Any of `weights` may yet be trained."""
    with enclosing(Scope(rules, parameters=weights)):
        return pull_back([y], [ones_like(y)], xs)


def pull_back(ys: Sequence[Tensor], seeds: Sequence[Tensor], xs: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of each of `xs`, in terms of the forward pass just as the caller has it."""
    originals, start = _made_for(*ys, *seeds), now()
    found = differentiate(ys, seeds, xs, _enclosing.get(), keep=originals)
    return _restored(found.grads, xs, {t: found.forward[t] for t in originals}, start)


def push_forward(
    ys: Sequence[Tensor], xs: Sequence[Tensor], tangents: Sequence[Tensor]
) -> list[Tensor]:
    """The tangent of each of `ys`, in the same terms."""
    originals, start = _made_for(*ys, *tangents), now()
    found = linearize(ys, xs, tangents, _enclosing.get(), keep=originals)
    return _restored(found.tangents, ys, {t: found.forward[t] for t in originals}, start)


def _made_for(*tensors: Tensor) -> list[Tensor]:
    return [t for node in topological(tensors) for t in node.outputs]


def _restored(
    derivatives: Sequence[Tensor | None],
    likes: Sequence[Tensor],
    copies: Mapping[Tensor, Tensor],
    start: int,
) -> list[Tensor]:
    """Fusing and lowering made copies of the forward pass.

    An outer differentiation knows only the caller's tensors, and would miss a `stop` or a `wrt`
    among the copies.
    """
    made = ((copy, t) for t, copy in reversed(list(copies.items())))
    restore = Rewriter(
        {copy: t for copy, t in made if copy.node and copy.node.serial > start},
        exact=True,
        since=start,
    )
    pairs = zip(likes, derivatives, strict=True)
    results = restore(zeros_like(like) if d is None else d for like, d in pairs)
    for node in nested(topological(results, since=start)):
        if node.op_type in traits.RANDOM:
            raise OrtgradError(
                f"This derivative would have to draw the random numbers of {node} a second time. "
                "Make them an input of the model, or put it in inference mode."
            )
    return results
