"""Scan. A second Scan runs the other way, and does only what has to be done step by step."""

from collections.abc import Sequence

from gradient_builders.core import (
    Body,
    Context,
    Rewriter,
    Spec,
    Tensor,
    gradient,
    placeholder,
    scan,
    zeros_like,
)
from gradient_builders.core.pullback import Pullback
from gradient_builders.errors import OrtgradError
from gradient_builders.rules.control import hoisting
from gradient_builders.rules.control.hoisting import Iteration, Slice


@gradient("Scan", materialize_grads=False)
def scan_(
    ctx: Context,
    *dys: Tensor | None,
    body: Body,
    num_scan_inputs: int,
    scan_input_directions: Sequence[int] | None,
    scan_output_directions: Sequence[int] | None,
) -> list[Tensor | None]:
    """It scans first axes: a lowering has moved any others there."""
    count = len(body.inputs) - num_scan_inputs
    state, slices = body.inputs[:count], body.inputs[count:]
    reads = dict(zip(slices, scan_input_directions or [0] * len(slices), strict=True))
    writes = scan_output_directions or [0] * (len(dys) - count)
    way = reads[slices[0]]  # of all the stacks that are made here

    seeds = {i: dy for i, dy in enumerate(dys) if dy is not None}
    step = Pullback.repeated(ctx, body, seeds, {x: i for i, x in enumerate(state)})
    if not step.grads:
        return [None] * len(ctx.inputs)
    if any(x.spec.kind != "tensor" for x in step.grads):
        raise OrtgradError("Its body reads a sequence or an optional value. Export it as a Loop.")
    changing = step.changing([*step.outputs, *step.grads.values()])

    def can_stack(x: Tensor) -> bool:
        return x in changing and step.is_steady(x)

    aligned = {x for x in step.available(can_stack) if reads.get(x, way) == way}
    coefficients = hoisting.gather_coefficients(step, aligned)
    changing |= step.changing(step.grads.values())

    # A gradient is carried for the state, stacked for a scanned input, and summed for a capture.
    carried = {i: step.gradient(x) for i, x in enumerate(state) if i in step.seeds}
    spread = {x: (step.grads[x], reads[x]) for x in slices if x in step.grads}
    summed = {x: step.grads[x] for x in body.captures if x in step.grads}
    products = {
        x: hoisting.Product(gemm, way, spread.values())
        for x, dx in summed.items()
        if (gemm := hoisting.plain_gemm(dx, can_stack))
    }
    sums = {x: placeholder(Spec(x.dtype, x.shape)) for x in summed if x not in products}
    updates = [*carried.values(), *(total + summed[x] for x, total in sums.items())]
    needed = dict.fromkeys([*spread.values(), *(s for p in products.values() for s in p.slices)])

    # Forward again, keeping what the backward pass reads.
    residuals = step.residuals([*updates, *(x for x, _ in needed)], can_stack)
    stacks = dict(zip(reads.items(), ctx.inputs[count:], strict=False))
    outputs = list(zip(step.outputs[count:], writes, strict=True))
    kept = ((x, way) for x in residuals if x not in reads)
    written = [*outputs, *(piece for piece in kept if piece not in outputs)]
    forward = hoisting.without_invariants(step, [*step.outputs[:count], *(x for x, _ in written)])
    results = _scan(forward, dict(zip(state, ctx.inputs, strict=False)), stacks, written)
    ctx.replace_outputs(results[: len(dys)])
    stacks |= zip(written, results[count:], strict=True)

    made = [piece for piece in needed if piece not in stacks]
    wanted = [*updates, *(x for x, _ in made)]
    read = step.reads(wanted, {*residuals, *coefficients})
    bulk = Rewriter({x: stacks[x, reads.get(x, way)] for x in residuals})(read)
    scanned = {(x, reads.get(x, way)): stack for x, stack in zip(read, bulk, strict=True)}
    scanned |= {(step.seeds[i], writes[i - count]): dy for i, dy in seeds.items() if i >= count}
    scanned = scanned or {(slices[0], way): ctx.inputs[count]}  # only for its length
    totals = {step.seeds[i]: seeds[i] if i in seeds else zeros_like(results[i]) for i in carried}
    totals |= {total: zeros_like(x) for x, total in sums.items()}
    backward = hoisting.without_invariants(step, wanted, sums.values())
    results = _scan(backward, totals, scanned, made, reverse=True)
    stacks |= zip(made, results[len(totals) :], strict=True)

    grads = dict(zip([*(state[i] for i in carried), *sums], results, strict=False))
    grads |= {x: stacks[piece] for x, piece in spread.items()}
    grads |= {x: product.total(stacks) for x, product in products.items()}
    return [grads.get(x) for x in (*body.inputs, *ctx.node.captures)]


def _scan(
    iteration: Iteration,
    state: dict[Tensor, Tensor],
    scanned: dict[Slice, Tensor],
    written: list[Slice],
    *,
    reverse: bool = False,
) -> tuple[Tensor, ...]:
    """A Scan whose `iteration` is given a stand-in for each key of `state` and `scanned`."""
    formals = [*state, *(x for x, _ in scanned)]
    return scan(
        lambda *inputs: iteration(dict(zip(formals, inputs, strict=True))),
        list(state.values()),
        list(scanned.values()),
        scan_input_directions=[direction ^ reverse for _, direction in scanned],
        scan_output_directions=[direction ^ reverse for _, direction in written],
    )
