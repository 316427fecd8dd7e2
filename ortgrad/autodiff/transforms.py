"""Transformations that give a model: `vmap`, `jvp`, `hvp`, `jacobian` and `hessian`.

Their `**options` are those of `gradient_graph`, but for `order` and `seed_with_ones`.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

from gradient_builders.core import Tensor, dims, ones_like, placeholder, zeros_like
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_count, check_keywords, require
from ortgrad.autodiff.batching import batch, stacked_spec
from ortgrad.autodiff.forward import linearize
from ortgrad.autodiff.grad import enclosing, pull_back
from ortgrad.autodiff.gradient_graph import GradientGraph, labelled
from ortgrad.autodiff.interaction import refuse_interacting_rows
from ortgrad.autodiff.jacobians import Mode, jacobians
from ortgrad.autodiff.options import GradientOptions
from ortgrad.autodiff.prepare import prepare, runnable
from ortgrad.autodiff.request import Request, lifted
from ortgrad.autodiff.rows import one_row, row_inputs
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.graph.collector import collector_paused
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer, Patterns, listing, select
from ortgrad.graph.read import ModelLike
from ortgrad.guard import guarding


@collector_paused()
@guarding()
def vmap(model: ModelLike, inputs: Patterns, **options: Any) -> GradientGraph:
    """The model for many examples at once. A gradient graph keeps its `seeds` and `grads`.

    Args:
        inputs: Names or globs of inputs, or of weights, which become inputs. These gain a first
            axis, and so do the outputs that depend on them or on a random operator.
        options: `input_shapes`, which are those of one example, `rules`, `node_rules`, `tie`,
            `untie`, `batch_norm` and `target`.
    """
    known = "input_shapes", "rules", "node_rules", "tie", "untie", "batch_norm", "target"
    check_keywords(vmap, options, known)
    how = GradientOptions(**options)
    graph = how.load(model).graph
    names = select(inputs, {**graph.inputs, **graph.weights}, "input or weight of the model")
    graph = lifted(runnable(graph, how.book), names)
    mapped = vectorized(graph, names)
    gained = {name: name for name, y in graph.outputs.items() if mapped.outputs[name] is not y}
    maps = (json.loads(graph.metadata.get(f"ortgrad.{key}", "{}")) for key in ("seeds", "grads"))
    mapped = compile(mapped, CompileOptions(how.book.target, keep_named=True)).graph
    return GradientGraph(next(maps), next(maps), _with_declared_ranks(mapped, gained, 1))


def vectorized(graph: Graph, names: Sequence[str], *, keep_shared: bool = True) -> Graph:
    """`graph` with a first axis on the inputs `names`."""
    if not names or any(graph.inputs[name].spec.kind != "tensor" for name in names):
        raise OrtgradError(f"vmap needs one or more tensors to map over, not {listing(names)}.")
    taken = (repr(size) for x in graph.inputs.values() for size in x.spec.shape or ())
    count = dims.named(Namer(taken)("examples"))
    stacks = {
        name: placeholder(stacked_spec(graph.inputs[name].spec, count), name) for name in names
    }
    examples = {graph.inputs[name]: stack for name, stack in stacks.items()}
    results = batch(list(graph.outputs.values()), examples, keep_shared=keep_shared)
    outputs = dict(zip(graph.outputs, results, strict=True))
    return replace(graph, inputs={**graph.inputs, **stacks}, outputs=outputs, tensors={})


@collector_paused()
@guarding()
def jvp(
    model: ModelLike, of: Patterns | None = None, wrt: Patterns | None = None, **options: Any
) -> GradientGraph:
    """How `of` changes as `wrt` moves along tangents: the Jacobian times a vector.

    `seeds` names the tangent input of each of `wrt`, and `grads` that output of each of `of`.
    """
    request, how = _resolve(jvp, model, of, wrt, options)
    graph, seeds = _with_vector(request)
    ys, xs = request.tensors(request.of), request.tensors(request.wrt)
    vector = [graph.inputs[name] for name in seeds.values()]
    found = linearize(ys, xs, vector, request.scope, keep=graph.outputs.values())
    outputs = {name: found.forward[y] for name, y in graph.outputs.items()}
    tangents = {
        name: zeros_like(found.forward[y]) if tangent is None else tangent
        for name, y, tangent in zip(request.of, ys, found.tangents, strict=True)
    }
    return _finished(request, how, replace(graph, outputs=outputs), seeds, tangents, "tangent")


@collector_paused()
@guarding()
def hvp(
    model: ModelLike, of: Patterns | None = None, wrt: Patterns | None = None, **options: Any
) -> GradientGraph:
    """The Hessian of the sum of `of`, times a vector.

    For each of `wrt`, `seeds` names its part of the vector and `grads` its part of the product.
    """
    request, how = _resolve(hvp, model, of, wrt, options)
    graph, seeds = _with_vector(request)
    ys, xs = request.tensors(request.of), request.tensors(request.wrt)
    with enclosing(request.scope):
        vector = [graph.inputs[name] for name in seeds.values()]
        products = dict(zip(request.wrt, pull_back(_gradients(ys, xs), vector, xs), strict=True))
    return _finished(request, how, graph, seeds, products, "hvp")


@collector_paused()
@guarding()
def jacobian(
    model: ModelLike,
    of: Patterns | None = None,
    wrt: Patterns | None = None,
    mode: Mode = "auto",
    per_example: bool = False,
    *,
    chunk_size: int | None = None,
    **options: Any,
) -> GradientGraph:
    """The derivative of each element of one tensor `of` by each element of `wrt`.

    For each of `wrt`, `grads` names an output with the axes of `of` followed by its own.

    Args:
        mode: "forward" takes a pass for each element of `wrt`, and "reverse" one for each of `of`.
            "auto" takes the fewer.
        per_example: Differentiate each row of the batch alone. A result then has the batch axis
            once, in front, and is the only block of the whole Jacobian that is not zero.
        chunk_size: How many passes run as one batch. By default, what fits in some megabytes.
    """
    request, how = _resolve(jacobian, model, of, wrt, options)
    if len(request.of) > 1:
        raise OrtgradError(f"A Jacobian is of one tensor. Choose among {listing(request.of)}.")
    (row,) = _blocks(request, mode, per_example, chunk_size, lambda ys, _: ys)
    blocks = dict(zip(request.wrt, row, strict=True))
    return _finished(request, how, request.graph, {}, blocks, "jacobian")


@collector_paused()
@guarding()
def hessian(
    model: ModelLike,
    of: Patterns | None = None,
    wrt: Patterns | None = None,
    mode: Mode = "auto",
    per_example: bool = False,
    *,
    chunk_size: int | None = None,
    **options: Any,
) -> GradientGraph:
    """The second derivatives of the sum of `of`: the `jacobian` of its gradient.

    `grads["a"]` names the output with the axes of `a` twice. With several `wrt`, `grads["a,b"]`
    names the one with the axes of `a` followed by those of `b`.
    """
    request, how = _resolve(hessian, model, of, wrt, options)
    rows = _blocks(request, mode, per_example, chunk_size, _gradients)
    blocks = {
        a if a == b else f"{a},{b}": block
        for a, row in zip(request.wrt, rows, strict=True)
        for b, block in zip(request.wrt, row, strict=True)
    }
    return _finished(request, how, request.graph, {}, blocks, "hessian")


def _gradients(ys: Sequence[Tensor], xs: Sequence[Tensor]) -> Sequence[Tensor]:
    return pull_back(ys, [ones_like(y) for y in ys], xs)


def _blocks(
    request: Request,
    mode: Mode,
    per_example: bool,
    chunk_size: int | None,
    function: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
) -> list[list[Tensor]]:
    """The Jacobian of each of `function(of, wrt)` by each of `wrt`."""
    require(mode in get_args(Mode), "mode", mode, '"auto", "forward" or "reverse"')
    if chunk_size is not None:
        check_count("chunk_size", chunk_size)
    ys, xs, scope = request.tensors(request.of), request.tensors(request.wrt), request.scope
    if not per_example:
        with enclosing(scope):
            return jacobians(function(ys, xs), xs, mode, chunk_size, scope.rules)

    inputs = row_inputs(request.graph.inputs.values())
    refuse_interacting_rows(ys, dict.fromkeys(inputs, 0))
    own = {x: placeholder(replace(x.spec, shape=(1, *x.shape[1:]))) for x in inputs}
    alone, examples = one_row(own), {row: x.unsqueeze(1) for x, row in own.items()}
    own_ys, own_xs = alone(ys), alone(xs)
    with enclosing(replace(scope, stop=alone(scope.stop))):
        results = function(own_ys, own_xs)
        rows = jacobians(results, own_xs, mode, chunk_size, scope.rules)
    # What follows from the row has its batch axis, and so has the gradient of that.
    has_rows = [new is not x for new, x in zip(own_xs, xs, strict=True)]
    leads = [True] if results is own_ys else has_rows
    blocks = [
        block.squeeze([axis for axis, is_row in ((0, lead), (y.rank, has_row)) if is_row])
        for y, lead, row in zip(results, leads, rows, strict=True)
        for has_row, block in zip(has_rows, row, strict=True)
    ]
    stacks = iter(batch(blocks, examples))
    return [[next(stacks) for _ in row] for row in rows]


def _with_vector(request: Request) -> tuple[Graph, dict[str, str]]:
    """The graph with a further input in the shape of each of `wrt`, and their names."""
    graph, new_name = request.graph, Namer(request.graph.tensors)
    names = {name: new_name(f"{name}_tangent") for name in request.wrt}
    parts = {new: placeholder(graph.tensors[name].spec, new) for name, new in names.items()}
    return replace(graph, inputs={**graph.inputs, **parts}), names


def _with_declared_ranks(graph: Graph, like: Mapping[str, str], extra: int = 0) -> Graph:
    """A valid file declares each output's rank. Where none is known, that of the model's serves."""
    declared = {y.name: y.shape for y in graph.source.graph.outputs} if graph.source else {}
    ranked = {
        name: y.assume(dims.unknown(len(shape) + extra))
        for name, own in like.items()
        if not (y := graph.outputs[name]).has_rank and (shape := declared.get(own)) is not None
    }
    return replace(graph, outputs={**graph.outputs, **ranked})


@dataclass(frozen=True)
class _Options(GradientOptions):
    materialize_grads: bool = True
    weights_as_inputs: bool = False


def _resolve(
    caller: Callable[..., object],
    model: ModelLike,
    of: Patterns | None,
    wrt: Patterns | None,
    options: Mapping[str, Any],
) -> tuple[Request, _Options]:
    check_keywords(caller, options, [f.name for f in fields(_Options)])
    how = _Options(**options)
    return Request.resolve(model, of, wrt, how), how


def _finished(
    request: Request,
    how: _Options,
    graph: Graph,
    seeds: dict[str, str],
    results: Mapping[str, Tensor],
    suffix: str,
) -> GradientGraph:
    new_name = Namer([*graph.tensors, *graph.inputs])
    zero = set() if how.materialize_grads else _unconnected(request)
    names = {name: None if name in zero else new_name(f"{name}_{suffix}") for name in results}
    outputs = {new: results[name] for name, new in names.items() if new is not None}
    graph = replace(graph, outputs={**graph.outputs, **outputs}, tensors=graph.weights)
    graph = request.compiled(runnable(graph, request.rules))
    if suffix == "tangent":
        graph = _with_declared_ranks(graph, {new: n for n, new in names.items() if new})
    if how.weights_as_inputs:
        graph = lifted(graph, [*request.parameters, *request.wrt])
    return labelled(graph, request.parameters, seeds, names)


def _unconnected(request: Request) -> set[str]:
    """Those of `wrt` that reach none of `of`, and those of `of` that none reaches."""
    ys, xs = request.tensors(request.of), request.tensors(request.wrt)
    current, activity = prepare(ys, xs, (), request.scope, since=-1)
    read = {*map(current.get, ys), *(x for node in activity.path for x in node.operands)}
    connected = read & activity.varied
    named = zip((*request.of, *request.wrt), (*ys, *xs), strict=True)
    return {name for name, x in named if current[x] not in connected}
