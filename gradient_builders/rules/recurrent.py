"""The loop over time of the usual LSTM and GRU as one step, for a native kernel."""

from collections.abc import Callable, Sequence

from gradient_builders.core import COMPOSITE, Context, Tensor, composite, full, gradient, replay

Loop = Callable[..., list[Tensor]]


def recurrence(loop: Loop, *inputs: Tensor, gates: int, reverse: int) -> Sequence[Tensor]:
    """`loop(*inputs)` as one node: the hidden state at each time, then the last states.

    The inputs are the projected input [time, batch, gates × hidden], the recurrent weights, a
    GRU's inner bias, each row's length, and the first states [batch, hidden].
    """

    def definition(projected: Tensor, weight: Tensor, *rest: Tensor) -> list[Tensor]:
        # The kernel saves the gates and the states in the last output, for the backward pass.
        saved = full([*projected.sizes[:2], (gates + 2) * weight.size(1)], 0, projected.dtype)
        return [*loop(projected, weight, *rest), saved]

    return composite("Recurrence", definition, *inputs, gates=gates, reverse=reverse)[:-1]


@gradient("Recurrence", domain=COMPOSITE)
def recurrence_gradient(ctx: Context, *seeds: Tensor) -> list[Tensor | None]:
    body, count, wants_weight = ctx.node.definition, len(ctx.inputs), ctx.needs_input_grad[1]
    assert body is not None

    def definition(*inputs: Tensor) -> list[Tensor]:
        primals, cotangents = inputs[:count], inputs[count + 1 :]
        _, grads = ctx.vjp(lambda *x: replay(body, x)[:-1], primals, cotangents)
        whole = [0 * x if g is None else g for g, x in zip(grads, primals, strict=True)]
        d_projected, d_weight, d_bias, _, *d_states = whole
        return [d_projected, *d_states, d_bias] + [d_weight] * wants_weight

    inputs = *ctx.inputs, ctx.outputs[-1], *seeds[:-1]
    d_projected, *rest = composite("RecurrenceGradient", definition, *inputs, **ctx.node.attrs)
    d_weight = rest.pop() if wants_weight else None
    return [d_projected, d_weight, rest.pop(), None, *rest]
