"""The backward pass of DP-SGD: each example's gradient clipped, and noise on their sum.

The graph draws nothing itself, since a runtime's generators can be predicted. Its caller feeds it
random bits, of which it makes the noise and dropout's masks.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise

from gradient_builders.core import (
    DataType,
    Rewriter,
    Spec,
    Tensor,
    cond,
    constant,
    emitting,
    loop,
    op,
    placeholder,
    vector,
    zeros_like,
)
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.optim.privacy import Privacy
from ortgrad.step.backward import BackwardPass
from ortgrad.step.examples import Examples, open_axes, row_axes
from ortgrad.step.task import Task

RANDOM_BITS, NOISE_MULTIPLIER, BATCH_SIZE = "random_bits", "noise_multiplier", "expected_batch_size"
SIZES = "example_sizes"
"""The input [examples, open axes] with each example's size before padding. Equal ones adjoin."""

_CHUNK = 1 << 23  # elements in the gradients of a chunk of examples
_MOST_EXAMPLES = 64  # in one, since their activations take memory too


def private_pass(task: Task, privacy: Privacy) -> BackwardPass:
    """The gradients are private and always finite. A batch may be empty."""
    examples = Examples(task, padded=True)
    sizes = {name: math.prod(task.shapes[name]) for name in examples.reached}
    total = sum(sizes.values())
    bits = placeholder(Spec(DataType.INT32, (2, 1 + (total + 1) // 2)))
    multiplier, expected = (placeholder(Spec(task.dtype, ())) for _ in range(2))
    chunk = privacy.chunk_size or min(max(_CHUNK // max(total, 1), 1), _MOST_EXAMPLES)

    with emitting(name="privacy", internal=True):
        # Masks that could be foreseen would tell where in the batch an example was.
        key = bits[0, 0].cast(DataType.INT64) * 2**32 + bits[1, 0].cast(DataType.INT64)

        def add_chunk(
            _number: Tensor, _going: Tensor, start: Tensor, *sums: Tensor
        ) -> list[Tensor]:
            stop, inputs = examples.chunk(start, chunk)
            losses, grads = examples.of(inputs, op.Range(start, stop, 1) + key)
            parts = [losses.sum(), *_clipped_sums(grads, sizes, privacy.max_grad_norm)]
            return [stop < examples.count, stop, *(a + b for a, b in zip(sums, parts, strict=True))]

        noise = _normal(bits[:, 1:]).cast(task.dtype) * (multiplier * privacy.max_grad_norm)
        first = [noise[a:b] for a, b in pairwise(accumulate(sizes.values(), initial=0))]
        state = [constant(0), zeros_like(expected), *first]
        _, loss, *sums = loop(add_chunk, examples.count, constant(True), state)
        # The batch's own size would give away whether an example is in it.
        grads = {
            n: (y / expected).reshape(task.shapes[n]) for n, y in zip(sizes, sums, strict=True)
        }
        weight = examples.count.cast(task.dtype) if privacy.report_loss else op.Identity(expected)
        loss = loss / op.Max(weight, 1.0) if privacy.report_loss else weight * math.nan
    settings = {RANDOM_BITS: bits, NOISE_MULTIPLIER: multiplier, BATCH_SIZE: expected}
    settings |= {SIZES: examples.sizes} if examples.sizes is not None else {}
    inputs = {**examples.inputs, **task.state, **task.counters}
    inputs |= {task.unique(name): x for name, x in settings.items()}
    return BackwardPass(inputs, loss, weight, grads, {}, {})


def fixed_settings(task: Task, privacy: Privacy, given: Mapping[str, Tensor]) -> Rewriter:
    """What stands in a converted step for the inputs of `private_pass` that a trainer feeds."""
    settings = zip((NOISE_MULTIPLIER, BATCH_SIZE), privacy.fixed(), strict=True)
    fixed = {given[task.unique(name)]: constant(x, task.dtype) for name, x in settings}
    axes = open_axes(task)
    for name, axis in (pair for pair in axes if pair[0] in task.model.inputs):
        raise OrtgradError(
            f"Axis {axis} of {quoted(name)} has no fixed size. If a batch were padded to its "
            "longest example, that one would change all others' gradients, which no noise covers. "
            "Fix the size with input_shapes (--input-shape), and pad every example to it."
        )
    if axes:  # of targets, whose padding is the label that does not count
        name, axis = next(iter(row_axes(task).items()))
        count = op.Div(given[name].size(axis), task.objective.example.rows)
        whole = vector([given[name].size(axis) for name, axis in axes])
        fixed[given[task.unique(SIZES)]] = op.Expand(whole, [count, len(axes)])
    return Rewriter(fixed, exact=True)


def refuse_with_privacy(**options: object) -> None:
    """Each keyword is an option of `Trainer`, and true if it was given."""
    remedies = {
        "accumulate": "Give the whole batch: it is worked through in chunks",
        "recompute": "To save memory, give Privacy a smaller chunk_size",
        "precision": "Rounding to half precision would break the bound on a gradient's norm",
        "distributed": "Train in one process",
        "detect_anomaly": "It would give away a row. Look for the cause in a run without privacy",
    }
    for name in filter(options.get, remedies):
        raise OrtgradError(f"Private training does not work with {name}. {remedies[name]}.")


def _clipped_sums(
    grads: Mapping[str, Tensor], sizes: Mapping[str, int], limit: float
) -> Sequence[Tensor]:
    """An example whose norm is not finite adds nothing."""
    rows = [y.reshape([y.size(0), sizes[name]]) for name, y in grads.items()]
    squares = (op.ReduceSumSquare(y, [1], keepdims=0) for y in rows)
    norms = op.Sqrt(reduce(Tensor.__add__, squares))
    factors = op.Min(limit / (norms + 1e-6), 1.0)

    def of_finite_rows() -> list[Tensor]:
        is_finite = norms < math.inf
        kept = op.Where(is_finite, factors, 0.0)
        return [kept @ op.Where(is_finite.unsqueeze(1), y, 0.0) for y in rows]

    # Selecting takes several times as long as the product, so it is done only where it must be.
    return cond(norms.sum() < math.inf, lambda: [factors @ y for y in rows], of_finite_rows)


def _normal(bits: Tensor) -> Tensor:
    """A standard normal number for each int32 in two rows, by the Box-Muller transform."""
    signed = (bits.cast(DataType.FLOAT) + 0.5) * 2.0**-31  # from -1 to 1, and never 0
    radius, angle = op.Sqrt(-2 * op.Log(abs(signed[0]))), signed[1] * math.pi
    return op.Concat(radius * op.Cos(angle), radius * op.Sin(angle), axis=0)
