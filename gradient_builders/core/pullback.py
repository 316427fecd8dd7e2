"""A subgraph's derivative, cut into a forward and a backward half.

The forward half replaces the subgraph, and hands over the tensors that the backward half reads.
What cannot be handed over is computed again from what can.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar

from gradient_builders import traits
from gradient_builders.core import dims
from gradient_builders.core.context import Context
from gradient_builders.core.fixpoint import Search
from gradient_builders.core.node import Body, Node, now, random_nodes, topological
from gradient_builders.core.ops import constant, placeholder
from gradient_builders.core.rewrite import Rewriter, Visit, replay
from gradient_builders.core.sequences import zero
from gradient_builders.core.spec import Kind, Spec
from gradient_builders.core.tensor import Tensor, carries_gradient
from gradient_builders.errors import OrtgradError

_seeding: ContextVar[Search[set[int]] | None] = ContextVar("seeding", default=None)


class Pullback:
    """`body`, differentiated with respect to those of its inputs and captures that are `varied`.

    Attributes:
        outputs: The body's outputs.
        seeds: A placeholder for the gradient of each output whose position is `seeded`.
        grads: The gradient of each input and capture that one reaches.
    """

    def __init__(
        self, ctx: Context, body: Body, varied: Collection[Tensor], seeded: Iterable[int]
    ) -> None:
        self._inputs, self._since = body.inputs, now()
        self._outer_sizes = outer_sizes(ctx.node)
        self.seeds = {i: _seed_for(body.outputs[i]) for i in sorted(seeded)}
        wrt = [x for x in (*body.inputs, *body.captures) if x in varied]

        def function(*primals: Tensor) -> list[Tensor]:
            given = dict(zip(wrt, primals, strict=True))
            return replay(body, [given.get(x, x) for x in body.inputs], given, exact=True)

        seeds = [self.seeds.get(i) for i in range(len(body.outputs))]
        self.outputs, grads = ctx.vjp(function, wrt, seeds)
        self.grads = {x: grad for x, grad in zip(wrt, grads, strict=True) if grad is not None}

    @classmethod
    def repeated(
        cls, ctx: Context, body: Body, seeded: Iterable[int], state: Mapping[Tensor, int]
    ) -> "Pullback":
        """For a loop, whose `state` maps inputs to the positions of the outputs that feed them."""
        formals = (*body.inputs[: len(ctx.node.inputs)], *ctx.node.captures)
        varied = {x for x, needed in zip(formals, ctx.needs_input_grad, strict=False) if needed}
        while True:
            reached = _downstream(body.nodes, varied, carries_gradient)
            if not (more := {x for x, i in state.items() if body.outputs[i] in reached} - varied):
                break
            varied |= more
        search = Search.begin(_seeding, ctx.node.name)
        earlier = (i for x, i in state.items() if x in varied and i in (search.found or ()))
        search.found = positions = {*seeded, *earlier}
        while True:
            with search.attempt():
                pullback = cls(ctx, body, varied, positions)
            carried = {i for x, i in state.items() if x in pullback.grads}
            if carried <= positions:
                return pullback
            positions |= carried

    def gradient(self, x: Tensor) -> Tensor:
        return self.grads[x] if x in self.grads else zero(x)

    def regroup(self, visit: Visit) -> None:
        """Rewrite the backward half."""
        forward = {y: y for node in self.nodes(self.outputs) for y in node.outputs}
        rewrite = Rewriter(forward, visit, exact=True, since=self._since)
        self.grads = dict(zip(self.grads, rewrite(self.grads.values()), strict=True))

    def nodes(self, tensors: Iterable[Tensor], stop: Collection[Tensor] = ()) -> list[Node]:
        return topological(tensors, since=self._since, stop=stop)

    def is_steady(self, x: Tensor) -> bool:
        """Whether `x` is proved to have one shape in all iterations, so that it can be stacked."""
        if x.spec.kind != "tensor" or not x.has_rank:
            return False
        return all(dims.follows_from(size, self._outer_sizes) for size in x.shape)

    def changing(self, wanted: Iterable[Tensor], sources: Iterable[Tensor] = ()) -> set[Tensor]:
        """Of the tensors that lead to `wanted`, those that may differ between iterations."""
        nodes = self.nodes(wanted)
        drawn = [y for node in nodes if random_nodes([node]) for y in node.outputs]
        given = {*self._inputs, *self.seeds.values(), *drawn, *sources}
        return _downstream(nodes, given, lambda _: True)

    def available(self, can_keep: Callable[[Tensor], bool]) -> set[Tensor]:
        """What the forward half can hand over: the body's inputs, and results worth keeping."""
        nodes = (node for node in self.nodes(self.outputs) if node.op_type not in traits.VIEW)
        results = (y for node in nodes for y in node.outputs)
        return {*self._inputs, *(y for y in results if y.value is None and can_keep(y))}

    def residuals(
        self, wanted: Sequence[Tensor], can_keep: Callable[[Tensor], bool]
    ) -> list[Tensor]:
        """What computing `wanted` reads of the forward half. A size stands in for its tensor."""
        known = {*self._inputs, *(y for node in self.nodes(self.outputs) for y in node.outputs)}
        measures = (node for node in self.nodes(wanted) if node.op_type in traits.SHAPE_ONLY)
        sizes = (node.outputs[0] for node in measures if node.inputs[0] in known)
        kept = {*self.available(can_keep), *filter(can_keep, sizes)}
        if drawn := random_nodes(self.nodes(wanted, stop={*kept, *self._constants(wanted)})):
            raise OrtgradError(
                f"What {drawn[0]} draws cannot be kept for the backward pass, because its shape "
                "may change, and drawing again would give a wrong gradient. Give the shapes of the "
                "model's inputs with input_shapes (--input-shape), or draw outside of the subgraph."
            )
        return self.reads(wanted, kept)

    def reads(self, wanted: Sequence[Tensor], available: Collection[Tensor]) -> list[Tensor]:
        """Those of `available` at which computing `wanted` would start."""
        constants = self._constants(wanted)
        nodes = self.nodes(wanted, stop={*available, *constants})
        read = dict.fromkeys([*(x for node in nodes for x in node.operands), *wanted])
        return [x for x in read if x is not None and x in available and x not in constants]

    def compute(
        self, wanted: Sequence[Tensor], given: Mapping[Tensor, Tensor], visit: Visit | None = None
    ) -> list[Tensor]:
        """Make `wanted` again, here, from stand-ins for inputs, seeds and residuals."""
        shaped = {old: new.assume(old.spec.shape) for old, new in given.items()}
        replace = self._constants(wanted) | shaped
        return Rewriter(replace, visit, exact=True, copy=True, since=self._since)(wanted)

    def _constants(self, wanted: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        made = (y for node in self.nodes(wanted) for y in node.outputs)
        return {y: constant(y.value) for y in made if y.value is not None}


def outer_sizes(node: Node) -> set[dims.Dim]:
    """The sizes of the tensors that `node` reads, which no iteration of its body changes."""
    tensors = (x for x in node.operands if x is not None and x.spec.kind == "tensor")
    return {size for x in tensors for size in x.spec.shape or ()}


def _seed_for(y: Tensor) -> Tensor:
    """The gradient of an optional value is that of the tensor in it."""
    kind: Kind = "sequence" if y.spec.kind == "sequence" else "tensor"
    return placeholder(Spec(y.dtype, y.spec.shape, kind=kind))


def _downstream(
    nodes: Iterable[Node], sources: Iterable[Tensor], passes: Callable[[Tensor], bool]
) -> set[Tensor]:
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.operands):
            reached.update(filter(passes, node.outputs))
    return reached
