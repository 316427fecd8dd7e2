"""Losses that the user brings: a Python function, an ONNX model, or a tensor of the model."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradient_builders import traits
from gradient_builders.catalogue import RuleBook
from gradient_builders.core import Node, Rewriter, Tensor, constant, emitting, topological
from gradient_builders.core.node import now
from gradient_builders.errors import OrtgradError, quoted
from gradient_builders.formulas import widened
from ortgrad.graph.normalize import load
from ortgrad.graph.read import ModelLike
from ortgrad.losses.objective import LossContext, Objective, Predictions, Target, noting
from ortgrad.model.parameters import find_parameters

Arguments = dict[str, Any]


def of_function(function: Callable[..., Any], ctx: LossContext) -> Objective:
    """Each parameter is given the tensor of its name, or else becomes a target."""
    graph, arguments = ctx.graph, {}
    tensors = {**graph.tensors, **graph.outputs}
    by_identifier = {re.sub(r"\W", "_", name): x for name, x in tensors.items()} | tensors
    extras: dict[str, Callable[[], Any]] = {
        "output": ctx.output,
        "tensors": lambda: tensors,
        "parameters": lambda: {name: graph.tensors[name] for name in find_parameters(graph)},
    }
    parameters = inspect.signature(function).parameters
    if ctx.teacher and "teacher" in parameters:  # the target is then the data's
        by_identifier["teacher"] = ctx.taught(Target())
    for name, parameter in parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            continue
        key = ctx.target_name if name == "target" else name
        if isinstance(parameter.default, Target):
            arguments[name] = ctx.target(parameter.default, key)
        elif key in by_identifier:
            arguments[name] = by_identifier[key]
        elif name in extras:
            arguments[name] = extras[name]()
        elif parameter.default is parameter.empty:
            arguments[name] = ctx.target(Target(), key)
    label = quoted(getattr(function, "__name__", "loss"))
    if len(arguments) == len(ctx.targets):
        raise OrtgradError(
            f"No parameter of the loss function {label} names a tensor of the model. "
            f'Call one "output", or name it after an output such as {quoted(min(graph.outputs))}.'
        )

    def apply(given: Arguments) -> Any:
        with emitting(by_user=True):
            return function(**given)

    return _objective(apply, arguments, ctx, label)


def of_model(model: ModelLike, ctx: LossContext, rules: RuleBook | None) -> Objective:
    """Inputs are bound by name, or the first to the output. The first output is the loss."""
    loss = load(model, rules)
    tensors = {**ctx.graph.tensors, **ctx.graph.outputs}
    arguments = {name: tensors[name] for name in loss.inputs if name in tensors}
    if not loss.inputs or not loss.outputs:
        raise OrtgradError("The loss's model has no inputs or no outputs. Export it again.")
    if not arguments.keys() - ctx.graph.inputs.keys():
        arguments[next(iter(loss.inputs))] = ctx.output()
    for name, x in loss.inputs.items():
        if name not in arguments:
            shape = x.spec.shape and [n if isinstance(n, int) else None for n in x.shape]
            key = ctx.target_name if name == "target" else name
            arguments[name] = ctx.target(Target(x.dtype.numpy(), shape), key)
        elif x.has_rank and arguments[name].has_rank and x.rank != arguments[name].rank:
            raise OrtgradError(
                f"The loss takes {quoted(name)} as {x.spec}, but the model gives "
                f"{arguments[name].spec}. Export the loss for that shape."
            )

    def apply(given: Arguments) -> Tensor:
        bound = {x: given[name].cast(x.dtype) for name, x in loss.inputs.items()}
        fixed = {x: constant(x.data.numpy()) for x in loss.weights.values() if x.data is not None}
        return Rewriter(bound | fixed, copy=True)(loss.outputs.values())[0]

    return _objective(apply, arguments, ctx, "in the ONNX model")


def of_tensor(name: str, ctx: LossContext) -> Objective:
    return _objective(lambda _: ctx.tensor(name), {}, ctx, quoted(name))


def _objective(
    apply: Callable[[Arguments], Any], arguments: Arguments, ctx: LossContext, label: str
) -> Objective:
    start = now()
    result, predictions = _call(apply, arguments, label)
    made = topological([result], since=start)
    for node in made:
        _refuse_outer_product(node, label)
    is_masked = any(node.op_type in ("NonZero", "Compress") for node in made)  # as y[mask] is
    has_rows = result.spec.shape not in ((), (1,)) and not is_masked
    if has_rows or ctx.rows is None:
        result = ctx.real_rows(result)
        if predictions:
            scores, target = map(ctx.real_rows, (predictions.scores, predictions.target))
            predictions = replace(predictions, scores=scores, target=target)
    elif arguments and not any(node.internal for node in made):
        rows = {name: _real_rows(x, ctx) for name, x in arguments.items()}
        result, predictions = _call(apply, rows, label)
    else:  # the mean is already taken, inside the model or over a gradient of whole tensors
        raise OrtgradError(
            "The batch is shorter than the model's fixed batch size, and this loss cannot "
            "leave out the rows that would fill it. Give only whole batches."
        )
    if result.spec.shape in ((), (1,)):
        objective = Objective(widened(result).reshape([]), ctx.row_count(widened(result).dtype))
    else:
        objective = Objective.mean_of(widened(result))
    return replace(objective, predictions=predictions)


def _real_rows(x: Any, ctx: LossContext) -> Any:
    has_rows = isinstance(x, Tensor) and x.data is None and x.spec.shape
    return ctx.real_rows(x) if has_rows else x


def _call(
    apply: Callable[[Arguments], Any], arguments: Arguments, label: str
) -> tuple[Tensor, Predictions | None]:
    try:
        with noting() as noted:
            result = apply(arguments)
    except OrtgradError:
        raise
    except Exception as error:
        raise OrtgradError(
            f"The loss {label} raised {type(error).__name__}: {error}. It is given symbolic "
            "tensors: compute with their methods and ortgrad.op."
        ) from error
    if not isinstance(result, Tensor) or not result.is_float:
        kind = result.spec if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise OrtgradError(f"The loss {label} gives {kind}. It must give one float tensor.")
    return result, next(iter(noted), None)


def _refuse_outer_product(node: Node, label: str) -> None:
    """[N] with [N, 1] gives [N, N], which is almost never meant."""
    if node.internal or node.op_type not in traits.ARITHMETIC:
        return
    shapes = sorted((x.spec.shape or () for x in node.inputs if x is not None), key=len)
    vector, column = shapes
    if len(vector) != 1 or len(column) != 2 or column[1] != 1 or 1 in (vector[0], column[0]):
        return
    if vector[0] == column[0] or not (isinstance(vector[0], int) or isinstance(column[0], int)):
        specs = " with ".join(str(x.spec) for x in node.inputs if x is not None)
        raise OrtgradError(
            f"The loss {label} combines {specs}, which pairs every row with every other. Give both "
            "the same shape, or unsqueeze(0) the vector if all pairs are meant."
        )
