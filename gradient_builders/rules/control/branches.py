"""If. The forward pass hands over what the branch that it took has computed."""

from collections.abc import Callable
from functools import partial

from gradient_builders.core import Body, Context, Tensor, cond, gradient
from gradient_builders.core.pullback import Pullback
from gradient_builders.core.sequences import filler


@gradient("If", materialize_grads=False)
def if_(
    ctx: Context, *seeds: Tensor | None, then_branch: Body, else_branch: Body
) -> list[Tensor | None]:
    condition, *captures = ctx.inputs
    given = {i: seed for i, seed in enumerate(seeds) if seed is not None}
    varied = {x for x, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=True) if needed}
    branches = [Pullback(ctx, body, varied, given) for body in (then_branch, else_branch)]
    reached = [x for x in captures if any(x in branch.grads for branch in branches)]
    if not reached:
        return [None] * len(ctx.inputs)
    wanted = {b: [b.gradient(x) for x in reached] for b in branches}
    residuals = {b: b.residuals(wanted[b], lambda x: x.spec.kind != "other") for b in branches}
    handed_over = [x for branch in branches for x in residuals[branch]]

    def either(function: Callable[[Pullback], list[Tensor]]) -> tuple[Tensor, ...]:
        return cond(condition, *(partial(function, branch) for branch in branches))

    def forward(branch: Pullback) -> list[Tensor]:
        own = set(residuals[branch])
        extras = [x if x in own else filler(x) for x in handed_over]
        return branch.compute([*branch.outputs, *extras], {})

    results = either(forward)
    ctx.replace_outputs(results[: len(seeds)])
    kept = dict(zip(handed_over, results[len(seeds) :], strict=True))

    def backward(branch: Pullback) -> list[Tensor]:
        known = {x: kept[x] for x in residuals[branch]}
        return branch.compute(wanted[branch], known | {branch.seeds[i]: given[i] for i in given})

    grads = dict(zip(reached, either(backward), strict=True))
    return [None, *map(grads.get, captures)]
