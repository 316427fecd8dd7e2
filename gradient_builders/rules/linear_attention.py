"""Linear attention as one step, which takes the sequence a chunk at a time.

Each head has a state S [key size, value size]. Token t multiplies it by exp(decay), adds k uᵀ, and
gives qᵀ S. What it writes, u, is its value v, or by the delta rule beta (v - Sᵀ k).

Within a chunk that is a few matmuls, so only the state passes through a loop (Yang et al., "Gated
Delta Networks", 2024). Nothing is divided by a decay, and no two sums of decays are subtracted, so
a decay may be of any strength.
"""

from gradient_builders.core import (
    COMPOSITE,
    Context,
    Tensor,
    arange,
    composite,
    gradient,
    op,
    scan,
    zeros_like,
)
from gradient_builders.formulas import eye

_CHUNK = 32
_CHUNK_WITH_DECAYS_PER_KEY = 8  # each pair of its tokens holds as many decays as a key has features


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, decay: Tensor, beta: Tensor | None
) -> tuple[Tensor, ...]:
    """The outputs and the last state.

    The state is [batch, heads, key size, value size], and all else [batch, length, heads, size].
    The size of `beta` is 1, and that of `decay` is 1 or a key's.
    """
    inputs = q, k, v, state, decay, *([] if beta is None else [beta])
    return composite("LinearAttention", _in_chunks, *inputs)


@gradient("LinearAttention", domain=COMPOSITE)
def linear_attention_gradient(ctx: Context, dy: Tensor, d_state: Tensor) -> tuple[Tensor, ...]:
    """The states are computed again, so that only the inputs are kept between the passes."""

    def definition(*inputs: Tensor) -> list[Tensor]:
        primals = inputs[:-2]
        _, grads = ctx.vjp(_in_chunks, primals, inputs[-2:])
        pairs = zip(grads, primals, strict=True)
        return [zeros_like(x) if g is None else g.assume(x.shape) for g, x in pairs]

    return composite("LinearAttentionGradient", definition, *ctx.inputs, dy, d_state)


def _in_chunks(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, decay: Tensor, beta: Tensor | None = None
) -> list[Tensor]:
    (batch, length, heads, value_size), shape = v.sizes, v.shape
    is_per_head = decay.shape[3] == 1
    most = _CHUNK if is_per_head else _CHUNK_WITH_DECAYS_PER_KEY
    size = max(min(length, most), 1) if isinstance(length, int) else op.Clip(length, 1, most)
    count = (length + size - 1) // size

    def chunked(x: Tensor) -> Tensor:
        """[chunks, batch, heads, tokens, size]. A token of zeros leaves the state as it is."""
        padded = op.Pad(x, [0, 0, 0, 0, 0, count * size - length, 0, 0])
        return padded.reshape([batch, count, size, heads, x.size(3)]).transpose(1, 0, 3, 2, 4)

    q, k, v, decay = map(chunked, (q, k, v, decay))
    position = arange(size)
    is_after = position.unsqueeze(1) > position
    # What is left of token j's write at token i, as [..., i, j, decays].
    between = op.Exp(op.Where(is_after.unsqueeze(2), decay.unsqueeze(4), 0).cumsum(3))
    since_start, until_end = op.Exp(decay.cumsum(3)), op.Gather(between, -1, axis=3)

    def with_keys(x: Tensor, visible: Tensor) -> Tensor:
        if is_per_head:
            return x @ k.mT * between.squeeze(5) * visible.cast(x.dtype)
        return (x.unsqueeze(4) * k.unsqueeze(3) * between).sum(5) * visible.cast(x.dtype)

    # The writes of a chunk are v - w S, where S is the state at its start.
    erased = []
    if beta is not None:
        solver = _inverse(with_keys(k, is_after) * (beta := chunked(beta)), most) * beta.mT
        v, erased = solver @ v, [solver @ (k * since_start)]

    def step(s: Tensor, q: Tensor, k: Tensor, u: Tensor, kept: Tensor, *w: Tensor) -> list[Tensor]:
        u = u - w[0] @ s if w else u
        return [(s * kept + k.mT @ u).assume(s.shape), q @ s, u]

    kept = op.Gather(since_start, -1, axis=3).unsqueeze(4)
    state, recalled, writes = scan(
        step, [state], [q * since_start, k * until_end, v, kept, *erased]
    )
    y = (recalled + with_keys(q, ~is_after.T) @ writes).transpose(1, 0, 3, 2, 4)
    y = y.reshape([batch, count * size, heads, value_size]).slice(1, 0, length)
    return [y.assume(shape), state]


def _inverse(a: Tensor, most: int) -> Tensor:
    """Of I + a, where `a` is strictly lower triangular and has at most `most` rows.

    Each round joins the inverses of the diagonal blocks in pairs. The shorter way, by powers of
    `a`, cancels terms of 10⁸ when a token repeats.
    """
    position = arange(a.size(-1))

    def joining(width: int) -> Tensor:
        block = position // width
        return a * (block.unsqueeze(1).equal(block + 1) & (block % 2).equal(0)).cast(a.dtype)

    inverse = eye(a.size(-1)).cast(a.dtype) - joining(1)
    for level in range(1, (most - 1).bit_length()):
        inverse = inverse - inverse @ joining(2**level) @ inverse
    return inverse
