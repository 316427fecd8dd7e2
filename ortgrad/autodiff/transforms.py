"""Forward-mode products, Hessian products and Jacobians, all made of reverse passes.

The arguments are those of `gradient_graph`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gradient_builders.core import (
    Rewriter,
    Tensor,
    constant,
    loop,
    ones_like,
    op,
    placeholder,
    zeros_like,
)
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_keywords
from ortgrad.autodiff.grad import enclosing, pull_back
from ortgrad.autodiff.gradient_graph import GradientGraph, labelled
from ortgrad.autodiff.options import GradientOptions
from ortgrad.autodiff.prepare import runnable
from ortgrad.autodiff.request import Request
from ortgrad.graph.names import Namer, Patterns, listing
from ortgrad.graph.read import ModelLike
from ortgrad.guard import guarding


@guarding()
def jvp(
    model: ModelLike, of: Patterns | None = None, wrt: Patterns | None = None, **options: Any
) -> GradientGraph:
    """How `of` changes as `wrt` moves along tangents: the Jacobian times a vector.

    `seeds` names the tangent input of each of `wrt`, and `grads` that output of each of `of`.
    """
    request = _request(jvp, model, of, wrt, options)
    return _transformed(request, push_forward, request.wrt, request.of, "tangent")


def push_forward(ys: list[Tensor], xs: list[Tensor], tangents: list[Tensor]) -> list[Tensor]:
    """The tangent of each of `ys`."""
    # A gradient is linear in its seeds, so its own gradient by them is the same at zero.
    seeds = [placeholder(y.spec) for y in ys]
    results = pull_back(pull_back(ys, seeds, xs), tangents, seeds)
    return Rewriter(dict(zip(seeds, map(zeros_like, ys), strict=True)), exact=True)(results)


@guarding()
def hvp(
    model: ModelLike, of: Patterns | None = None, wrt: Patterns | None = None, **options: Any
) -> GradientGraph:
    """The Hessian of the sum of `of`, times a vector.

    For each of `wrt`, `seeds` names its part of the vector and `grads` its part of the product.
    """

    def product(ys: list[Tensor], xs: list[Tensor], vector: list[Tensor]) -> list[Tensor]:
        return pull_back(pull_back(ys, [ones_like(y) for y in ys], xs), vector, xs)

    request = _request(hvp, model, of, wrt, options)
    return _transformed(request, product, request.wrt, request.wrt, "hvp")


@guarding()
def jacobian(
    model: ModelLike, of: Patterns | None = None, wrt: Patterns | None = None, **options: Any
) -> GradientGraph:
    """The derivative of each element of one tensor `of` by each element of `wrt`.

    For each of `wrt`, `grads` names an output with the axes of `of` followed by its own. The graph
    runs the forward pass once, and the backward pass in a loop over the elements of `of`.
    """

    def rows(ys: list[Tensor], xs: list[Tensor], _: list[Tensor]) -> list[Tensor]:
        (y,) = ys
        count = op.Size(y)
        positions = op.Range(0, count, 1).reshape_like(y)

        def row(index: Tensor, going: Tensor) -> list[Tensor]:
            return [going, *pull_back(ys, [positions.equal(index).cast(y.dtype)], xs)]

        stacks = zip(loop(row, count, constant(True), []), xs, strict=True)
        return [s.reshape(op.Concat(op.Shape(y), op.Shape(x), axis=0)) for s, x in stacks]

    request = _request(jacobian, model, of, wrt, options)
    if len(request.of) > 1:
        raise OrtgradError(f"A Jacobian is of one tensor. Choose among {listing(request.of)}.")
    return _transformed(request, rows, [], request.wrt, "jacobian")


def _request(
    caller: Callable[..., object],
    model: ModelLike,
    of: Patterns | None,
    wrt: Patterns | None,
    options: dict[str, Any],
) -> Request:
    check_keywords(caller, options, GradientOptions.__annotations__)
    return Request.resolve(model, of, wrt, GradientOptions(**options))


def _transformed(
    request: Request,
    transform: Callable[[list[Tensor], list[Tensor], list[Tensor]], list[Tensor]],
    seeded: Sequence[str],
    results: Sequence[str],
    suffix: str,
) -> GradientGraph:
    graph = request.graph
    new_name = Namer(graph.tensors)
    seed_names = {name: new_name(f"{name}_tangent") for name in seeded}
    seeds = {new: placeholder(graph.tensors[name].spec, new) for name, new in seed_names.items()}
    with enclosing(request.rules, request.tensors(request.stop), request.stored_parameters):
        values = transform(
            request.tensors(request.of), request.tensors(request.wrt), list(seeds.values())
        )
    names = {name: new_name(f"{name}_{suffix}") for name in results}
    outputs = {**graph.outputs, **dict(zip(names.values(), values, strict=True))}
    graph = replace(graph, inputs={**graph.inputs, **seeds}, outputs=outputs, tensors={})
    graph = request.compiled(runnable(graph, request.rules))
    return labelled(graph, request.parameters, seed_names, dict(names))
