"""The backward pass of DP-SGD: each example's gradient clipped, and noise on their sum.

The graph draws nothing itself, since a runtime's generators can be predicted. Its caller feeds it
random bits, of which it makes the noise and dropout's masks.
"""

import math
from collections.abc import Mapping
from functools import reduce
from itertools import accumulate, pairwise

from gradient_builders.core import (
    DataType,
    Spec,
    Tensor,
    constant,
    emitting,
    loop,
    op,
    placeholder,
    zeros_like,
)
from gradient_builders.errors import OrtgradError
from ortgrad.optim.privacy import Privacy
from ortgrad.step.backward import BackwardPass
from ortgrad.step.examples import Examples
from ortgrad.step.task import Task

RANDOM_BITS, NOISE_MULTIPLIER, BATCH_SIZE = "random_bits", "noise_multiplier", "expected_batch_size"

_CHUNK = 1 << 23  # elements in the gradients of a chunk of examples
_MOST_EXAMPLES = 64  # in one, since their activations take memory too


def private_pass(task: Task, privacy: Privacy) -> BackwardPass:
    """The gradients are private, but the loss is not. A batch may be empty."""
    examples = Examples(task)
    sizes = {name: math.prod(task.shapes[name]) for name in examples.reached}
    total = sum(sizes.values())
    bits = placeholder(Spec(DataType.INT32, (2, 1 + (total + 1) // 2)))
    multiplier, expected = (placeholder(Spec(task.dtype, ())) for _ in range(2))
    chunk = privacy.chunk_size or min(max(_CHUNK // max(total, 1), 1), _MOST_EXAMPLES)

    with emitting(name="privacy", internal=True):
        # Masks that could be foreseen would tell where in the batch an example was.
        key = bits[0, 0].cast(DataType.INT64) * 2**32 + bits[1, 0].cast(DataType.INT64)

        def add_chunk(number: Tensor, going: Tensor, *sums: Tensor) -> list[Tensor]:
            start = number * chunk
            stop = op.Min(start + chunk, examples.count)
            losses, grads = examples.of(
                examples.between(start, stop), op.Range(start, stop, 1) + key
            )
            parts = [losses.sum(), *_clipped_sums(grads, sizes, privacy.max_grad_norm)]
            return [going, *(a + b for a, b in zip(sums, parts, strict=True))]

        noise = _normal(bits[:, 1:]).cast(task.dtype) * (multiplier * privacy.max_grad_norm)
        first = [noise[a:b] for a, b in pairwise(accumulate(sizes.values(), initial=0))]
        chunks = op.Div(examples.count + (chunk - 1), chunk)
        loss, *sums = loop(add_chunk, chunks, constant(True), [zeros_like(expected), *first])
        # The batch's own size would give away whether an example is in it.
        grads = {
            n: (y / expected).reshape(task.shapes[n]) for n, y in zip(sizes, sums, strict=True)
        }
        weight = examples.count.cast(task.dtype)
        loss = loss / op.Max(weight, 1.0)
    settings = {RANDOM_BITS: bits, NOISE_MULTIPLIER: multiplier, BATCH_SIZE: expected}
    inputs = {**examples.inputs, **task.state, **task.counters}
    inputs |= {task.unique(name): x for name, x in settings.items()}
    return BackwardPass(inputs, loss, weight, grads, {}, {})


def refuse_with_privacy(**options: object) -> None:
    """Each keyword is an option of `Trainer`, and true if it was given."""
    remedies = {
        "accumulate": "Give the whole batch: it is worked through in chunks",
        "recompute": "To save memory, give Privacy a smaller chunk_size",
        "precision": "Rounding to half precision would break the bound on a gradient's norm",
        "distributed": "Train in one process",
    }
    for name in filter(options.get, remedies):
        raise OrtgradError(f"Private training does not work with {name}. {remedies[name]}.")


def _clipped_sums(
    grads: Mapping[str, Tensor], sizes: Mapping[str, int], limit: float
) -> list[Tensor]:
    rows = [y.reshape([y.size(0), sizes[name]]) for name, y in grads.items()]
    squares = (op.ReduceSumSquare(y, [1], keepdims=0) for y in rows)
    factors = op.Min(limit / (op.Sqrt(reduce(Tensor.__add__, squares)) + 1e-6), 1.0)
    return [factors @ y for y in rows]


def _normal(bits: Tensor) -> Tensor:
    """A standard normal number for each int32 in two rows, by the Box-Muller transform."""
    signed = (bits.cast(DataType.FLOAT) + 0.5) * 2.0**-31  # from -1 to 1, and never 0
    radius, angle = op.Sqrt(-2 * op.Log(abs(signed[0]))), signed[1] * math.pi
    return op.Concat(radius * op.Cos(angle), radius * op.Sin(angle), axis=0)
