"""Scan. A second Scan runs the other way, and does only what has to be done step by step.

Work that is the same in every iteration is done once, before it. The gradient of a weight that is
multiplied in every iteration is one large product, after it.
"""

from collections.abc import Callable, Iterable, Sequence

from gradient_builders.core import (
    Body,
    Context,
    Node,
    Tensor,
    gradient,
    op,
    placeholder,
    scan,
    zeros_like,
)
from gradient_builders.core.node import source
from gradient_builders.core.pullback import Pullback
from gradient_builders.errors import OrtgradError

Slice = tuple[Tensor, int]
"""A tensor of the body, and the direction in which a stack holds the forward iterations."""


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
    reads = list(zip(slices, scan_input_directions or [0] * len(slices), strict=True))
    writes = scan_output_directions or [0] * (len(dys) - count)
    way = reads[0][1]
    sources = dict(zip(reads, ctx.inputs[count:], strict=False))

    seeds = {i: dy for i, dy in enumerate(dys) if dy is not None}
    step = Pullback.repeated(ctx, body, seeds, {x: i for i, x in enumerate(state)})
    if not step.grads:
        return [None] * len(ctx.inputs)
    if any(x.spec.kind != "tensor" for x in step.grads):
        raise OrtgradError("Its body reads a sequence or an optional value. Export it as a Loop.")
    carried = {i: step.grads[x] if x in step.grads else zeros_like(x) for i, x in enumerate(state)}
    carried = {i: dx for i, dx in carried.items() if i in step.seeds}
    spread = {x: (step.grads[x], direction) for x, direction in reads if x in step.grads}
    changing = step.changing([*step.outputs, *step.grads.values(), *carried.values()])

    def can_stack(x: Tensor) -> bool:
        return x in changing and step.is_steady(x)

    shared = {x: step.grads[x] for x in body.captures if x in step.grads}
    products = {x: gemm for x, dx in shared.items() if (gemm := _product(dx, can_stack))}
    summed = {x: dx for x, dx in shared.items() if x not in products}
    factors = {x: _factors(gemm, way, list(spread.values())) for x, gemm in products.items()}
    needed = [*spread.values(), *(piece for pair in factors.values() for piece, _ in pair)]
    wanted = [*carried.values(), *summed.values(), *(x for x, _ in needed)]
    residuals = step.residuals(wanted, can_stack)

    outputs = list(zip(step.outputs[count:], writes, strict=True))
    kept = {x: (x, dict(reads).get(x, way)) for x in residuals}
    written = [*outputs, *(p for p in kept.values() if p not in sources and p not in outputs)]
    results = _scan(
        _hoisted(step, [*step.outputs[:count], *(x for x, _ in written)]),
        dict(zip(state, ctx.inputs, strict=False)),
        sources,
        [direction for _, direction in written],
    )
    ctx.replace_outputs(results[: len(dys)])
    stacks = sources | dict(zip(written, results[count:], strict=True))

    scanned = {piece: stacks[piece] for piece in kept.values()}
    scanned |= {(step.seeds[i], writes[i - count]): dy for i, dy in seeds.items() if i >= count}
    totals = {step.seeds[i]: seeds[i] if i in seeds else zeros_like(results[i]) for i in carried}
    sums = {x: placeholder(x.spec) for x in summed}
    totals |= {sums[x]: zeros_like(x) for x in summed}
    updates = [*carried.values(), *(sums[x] + dx for x, dx in summed.items())]
    fresh = [piece for piece in dict.fromkeys(needed) if piece not in stacks]
    results = _scan(
        _hoisted(step, [*updates, *(x for x, _ in fresh)], sums.values()),
        totals,
        {(x, 1 - direction): stack for (x, direction), stack in (scanned or sources).items()},
        [1 - direction for _, direction in fresh],
    )
    stacks |= dict(zip(fresh, results[len(totals) :], strict=True))

    grads = dict(zip([*(state[i] for i in carried), *summed], results, strict=False))
    grads |= {x: stacks[piece] for x, piece in spread.items()}
    for x, pair in factors.items():
        a, b = (op.Flatten(stacks[p].mT if turn else stacks[p], axis=2) for p, turn in pair)
        grads[x] = op.Gemm(a, b, alpha=products[x].attrs.get("alpha"), transA=1)
    return [grads.get(x) for x in (*body.inputs, *ctx.node.captures)]


Iteration = Callable[[dict[Tensor, Tensor]], list[Tensor]]


def _scan(
    iteration: Iteration,
    state: dict[Tensor, Tensor],
    scanned: dict[Slice, Tensor],
    directions: list[int],
) -> tuple[Tensor, ...]:
    """A Scan whose `iteration` is given a stand-in for each key of `state` and `scanned`."""
    formals = [*state, *(x for x, _ in scanned)]
    return scan(
        lambda *inputs: iteration(dict(zip(formals, inputs, strict=True))),
        list(state.values()),
        list(scanned.values()),
        scan_input_directions=[direction for _, direction in scanned],
        scan_output_directions=directions,
    )


def _hoisted(step: Pullback, wanted: list[Tensor], sums: Iterable[Tensor] = ()) -> Iteration:
    """Computes `wanted`, and leaves outside of the Scan whatever no iteration changes."""
    nodes, changing = step.nodes(wanted), step.changing(wanted, sums)
    outside = {
        y: y for node in nodes for y in node.outputs if y not in changing and y.value is None
    }
    # On the CPU, Gemm copies a transposed first factor on every call.
    gemms = (node for node in nodes if node.operator == "Gemm" and node.attr("transA"))
    turned = {n: a.mT for n in gemms if (a := n.inputs[0]) is not None and a not in changing}

    def visit(node: Node, original: Node) -> list[Tensor] | None:
        if original not in turned:
            return None
        return [op.Gemm(turned[original], *node.inputs[1:], **{**node.attrs, "transA": None})]

    return lambda given: step.compute(wanted, outside | given, visit)


def _product(dx: Tensor, can_stack: Callable[[Tensor], bool]) -> Node | None:
    """The Gemm that makes `dx`, if both its factors can be stacked."""
    node = source(dx).node
    if node is None or node.operator != "Gemm" or len(node.inputs) > 2:
        return None
    return node if all(x is not None and can_stack(x) for x in node.inputs) else None


def _factors(gemm: Node, way: int, stacked: list[Slice]) -> list[tuple[Slice, bool]]:
    """Each factor, and whether it must be transposed to have the summed axis first."""
    transposes = {
        source(node.inputs[0]): (x, direction)
        for x, direction in stacked
        if direction == way and (node := source(x).node) and node.operator == "Transpose"
        if node.inputs[0] is not None and node.attr("perm") == (1, 0)
    }
    known = {source(x): (x, direction) for x, direction in stacked if direction == way}
    factors = []
    for x, turn in zip(gemm.inputs, (not gemm.attr("transA"), gemm.attr("transB")), strict=True):
        assert x is not None
        x = source(x)
        if turn and x in transposes:
            factors.append((transposes[x], False))
        else:
            factors.append((known.get(x, (x, way)), bool(turn)))
    return factors
