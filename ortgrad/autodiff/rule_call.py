"""Calling one rule, and checking what it returns."""

from collections.abc import Sequence

from gradient_builders.catalogue import Rule
from gradient_builders.core import Context, Node, Partial, Tensor, dims, emitting, unbroadcast
from gradient_builders.core.node import now
from gradient_builders.core.registry import invoke, unknown_option
from gradient_builders.core.schemas import OPSET
from gradient_builders.core.spec import type_name
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.translate import settler
from ortgrad.graph.validate import node_errors


class MissingRules(OrtgradError):
    """No rule exists for some nodes that a gradient has to pass."""

    def __init__(self, nodes: Sequence[Node], between: str = "") -> None:
        self.nodes = list(nodes)
        first = self.nodes[:50]
        operators = {node.operator for node in first}
        named = first + list(
            {n.operator: n for n in self.nodes if n.operator not in operators}.values()
        )
        rest = f" and {more} more such nodes" if (more := len(self.nodes) - len(named)) else ""
        options = dict.fromkeys(
            f"{option} of {node.op_type}" for node in named if (option := unknown_option(node))
        )
        remedy = (
            f"ortgrad does not know {'; '.join(options)}. Export the model without that, upgrade "
            "ortgrad, register a rule"
            if options
            else "Register one"
        )
        super().__init__(
            f"No gradient rule for {', '.join(map(repr, named))}{rest}{between}. {remedy} with "
            "ortgrad.register_gradient (--rules), or freeze what comes before (--freeze, stop=)."
        )


def call_rule(
    rule: Rule, ctx: Context, seeds: Sequence[Tensor | None]
) -> list[Tensor | Partial | None]:
    """The contribution to the gradient of each operand, or None where none is needed."""
    node = ctx.node
    start = now()
    try:
        arguments = [*seeds, *[None] * (rule.required_seeds - len(seeds))]
        with emitting(by_user=not rule.is_built_in):
            returned = invoke(rule.function, ctx, arguments)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if rule.opset != OPSET:
            settle = settler(start)
            results = [settle([r])[0] if isinstance(r, Tensor) else r for r in results]
    except OrtgradError as error:
        raise _blame(rule, node, f"failed. {error}") from error
    except Exception as error:
        raise _blame(rule, node, f"raised {type(error).__name__}: {error}") from error

    operands = node.operands
    positions = range(len(ctx.needs_input_grad)) if rule.wrt is None else rule.wrt
    expected = sum(position < len(operands) for position in positions)
    if not expected <= len(results) <= len(positions):
        raise _blame(
            rule,
            node,
            f"returned {len(results)} results for {expected} inputs. Return one for each, "
            "with None for those that get no gradient.",
        )
    contributions: list[Tensor | Partial | None] = [None] * len(operands)
    for position, result in zip(positions, results, strict=False):
        if result is not None and ctx.needs_input_grad[position]:
            with node_errors(node.op_type, node.name):
                contributions[position] = _checked(rule, node, position, result)
    return contributions


def _checked(rule: Rule, node: Node, position: int, result: object) -> Tensor | Partial:
    x = node.operands[position]
    assert x is not None
    if isinstance(result, Partial):
        return result
    where = f"for input {position} ({x.label})"
    if not isinstance(result, Tensor):
        kind = type(result).__name__
        raise _blame(rule, node, f"returned a {kind} {where}. Return a symbolic tensor or None.")
    if result.dtype != x.dtype:
        raise _blame(
            rule,
            node,
            f"returned {result.spec} {where}, which is {x.spec}. Cast it to {type_name(x.dtype)}.",
        )
    if rule.broadcasts and not dims.differ(result.spec.shape, node.outputs[0].spec.shape):
        result = unbroadcast(result.assume(node.outputs[0].spec.shape), x)
    if x.spec.kind == "tensor" and dims.differ(result.spec.shape, x.spec.shape):
        if rule.is_built_in:
            raise OrtgradError(
                f"The shapes at {node} do not fit each other: {x.label} is {x.spec}, and its "
                f"gradient would be {result.spec}. If the model does not run in ONNX Runtime "
                "either, export it again."
            )
        raise _blame(
            rule,
            node,
            f"returned {result.spec} {where}, which is {x.spec}. Return the input's shape or, with "
            "broadcasts=True, the output's.",
        )
    return result


def _blame(rule: Rule, node: Node, problem: str) -> OrtgradError:
    return OrtgradError(f"The gradient rule {quoted(rule.name)} for {node} {problem}")
