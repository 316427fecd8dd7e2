"""The backward pass of DP-SGD: each example's gradient clipped, and noise on their sum.

The graph draws nothing itself, since a runtime's generators can be predicted. Its caller feeds it
random bits, of which it makes the noise and dropout's masks.
"""

import math
from collections.abc import Mapping
from itertools import accumulate, pairwise

from gradient_builders.core import (
    DataType,
    DeviceTarget,
    Rewriter,
    Spec,
    Tensor,
    constant,
    emitting,
    full,
    loop,
    op,
    placeholder,
    scalar,
    vector,
    zeros_like,
)
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.optim.privacy import Privacy
from ortgrad.step.backward import BackwardPass
from ortgrad.step.clipping import clipped_sums, gradients_of, held_elements, is_worth_factoring
from ortgrad.step.examples import Examples, open_axes, row_axes
from ortgrad.step.factored import Factored, factored
from ortgrad.step.noise import standard_normal
from ortgrad.step.task import Task

RANDOM_BITS, NOISE_MULTIPLIER, BATCH_SIZE = "random_bits", "noise_multiplier", "expected_batch_size"
SIZES = "example_sizes"
"""The input [examples, open axes] with each example's size before padding. Equal ones adjoin."""

_CHUNK = 1 << 24  # elements in the gradients of a chunk of examples, unless the weights have more
_ACTIVATIONS = 1 << 26  # elements that a chunk computes, of which few are alive at once
_FEWEST_EXAMPLES = 8  # in a chunk, however large their activations are
_MOST_EXAMPLES = 64  # where that size is not known


def private_pass(task: Task, privacy: Privacy) -> BackwardPass:
    """The gradients are private and always finite. A batch may be empty."""
    examples = Examples(task, padded=True)
    sizes = {name: math.prod(task.shapes[name]) for name in examples.grads}
    total = sum(sizes.values())
    bits = placeholder(Spec(DataType.INT32, (2, 1 + (total + 1) // 2)))
    multiplier, expected = (placeholder(Spec(task.dtype, ())) for _ in range(2))

    with emitting(name="privacy", internal=True):
        forms = list(cheapest_forms(examples, task.target).values())
        own = [x for y in forms for x in ([y] if isinstance(y, Tensor) else y.tensors)]
        activations = examples.activation_elements(own)
        most = max(_ACTIVATIONS // activations, _FEWEST_EXAMPLES) if activations else _MOST_EXAMPLES
        # Masks that could be foreseen would tell where in the batch an example was.
        key = bits[0, 0].cast(DataType.INT64) * 2**32 + bits[1, 0].cast(DataType.INT64)

        def add_chunk(
            _number: Tensor, _going: Tensor, start: Tensor, loss: Tensor, *sums: Tensor
        ) -> list[Tensor]:
            length = examples.length(start)
            held = sum(held_elements(y, length) for y in forms)
            fitting = op.Min(op.Div(max(_CHUNK, 2 * total), scalar(held + 1)) + 1, most)
            stop, inputs = examples.chunk(start, privacy.chunk_size or fitting)
            draws = op.Range(start, stop, 1) + key
            stacks = iter(examples.stacked([examples.loss, *own], inputs, draws))
            loss += next(stacks).sum()
            grads = [
                next(stacks) if isinstance(y, Tensor) else y.with_tensors(stacks) for y in forms
            ]
            totals = clipped_sums([*map(gradients_of, grads)], sums, privacy.max_grad_norm)
            return [stop < examples.count, stop, loss, *totals]

        zeros = [full(task.shapes[name], 0, task.dtype) for name in sizes]
        state = [constant(0), zeros_like(expected), *zeros]
        _, loss, *sums = loop(add_chunk, examples.count, constant(True), state)
        noise, deviation = standard_normal(bits, skipped=1), multiplier * privacy.max_grad_norm
        ends = pairwise(accumulate(sizes.values(), initial=0))
        # The batch's own size would give away whether an example is in it.
        grads = {
            name: (y + noise[a:b].reshape_like(y).cast(y.dtype) * deviation) / expected
            for name, y, (a, b) in zip(sizes, sums, ends, strict=True)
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
        "batch_tokens": "One example's length would change the others' batches. Give batch_size",
        "GRPO": "Its answers and rewards are not covered by the guarantee. Train on given answers",
        "detect_anomaly": "It would give away a row. Look for the cause in a run without privacy",
    }
    for name in filter(options.get, remedies):
        raise OrtgradError(f"Private training does not work with {name}. {remedies[name]}.")


def cheapest_forms(examples: Examples, target: DeviceTarget) -> dict[str, Tensor | Factored]:
    """One example's gradients, each whole or factored."""
    # The bound on cancellation is for float32 matmuls, and other providers may use fewer bits.
    may_cancel = target.has_kernels and target.kind == "cpu"
    chosen = {
        name: found
        for name, y in examples.grads.items()
        if (found := factored(y)) and is_worth_factoring(found, may_cancel=may_cancel)
    }
    ragged = examples.ragged([x for found in chosen.values() for x in found.tensors])
    return {**examples.grads, **{n: y for n, y in chosen.items() if ragged.isdisjoint(y.tensors)}}
