"""`ortgrad inspect`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradient_builders.errors import OrtgradError, plain
from ortgrad.cli import options
from ortgrad.cli.output import bytes_text, print_json, print_table

if TYPE_CHECKING:
    from ortgrad.graph.graph import Graph


def inspect(
    model: options.Model,
    rules: options.Rules = None,
    input_shape: options.InputShape = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs and parameters, and whatever blocks a gradient.

    \b
    Example:
      ortgrad inspect model.onnx
    """
    from ortgrad.autodiff.grad import gradient_node
    from ortgrad.graph.normalize import load

    facts = _describe(load(model, None, options.input_shapes(input_shape), gradient_node))
    if as_json:
        print_json(facts)
        return
    print_table("Inputs", facts["inputs"].items())
    print_table("Outputs", facts["outputs"].items())
    for title, key in (("Parameters", "parameters"), ("Other float constants", "constants")):
        weights = facts[key].values()
        size = bytes_text(sum(w["bytes"] for w in weights))
        print_table(
            f"{title} ({sum(w['elements'] for w in weights):,} numbers, {size})",
            ((name, w["type"], w["reason"]) for name, w in facts[key].items()),
        )
    print_table("Padding rows", ((name, str(row)) for name, row in facts["padding_idx"].items()))
    print_table("Notes", ([note] for note in facts["notes"]))
    print_table("Parameters that get no gradient", ([name] for name in facts["unreached"]))
    print_table("Nodes without a gradient rule", (n.values() for n in facts["missing_rules"]))
    print(plain(facts["blocked"] or "Nothing blocks the gradient."))


def _describe(graph: Graph) -> dict[str, Any]:
    from ortgrad.model.notes import exporter_notes, missing_option_notes
    from ortgrad.model.padding import padded_tables
    from ortgrad.model.parameters import decide

    facts: dict[str, Any] = {
        "inputs": {name: str(x.spec) for name, x in graph.inputs.items()},
        "outputs": {name: str(y.spec) for name, y in graph.outputs.items()},
        "parameters": {},
        "constants": {},
        "padding_idx": padded_tables(graph),
        "notes": [*exporter_notes(graph), *missing_option_notes(graph)],
    }
    for name, decision in decide(graph).items():
        weight = graph.tensors[name]
        assert weight.data is not None
        facts["parameters" if decision.is_parameter else "constants"][name] = {
            "type": str(weight.spec),
            "elements": weight.data.size,
            "bytes": weight.data.nbytes,
            "reason": decision.reason,
        }
    return facts | _obstacles(graph, list(facts["parameters"]))


def _obstacles(graph: Graph, parameters: list[str]) -> dict[str, Any]:
    """Of the gradient by the parameters or, where there are none, by the float inputs."""
    from gradient_builders.core import placeholder
    from ortgrad.autodiff.request import floats_among
    from ortgrad.autodiff.reverse import differentiate
    from ortgrad.autodiff.rule_call import MissingRules

    found: dict[str, Any] = {"unreached": [], "missing_rules": [], "blocked": None}
    ys = [graph.outputs[name] for name in floats_among(graph.outputs)]
    xs = [graph.tensors[name] for name in parameters or floats_among(graph.inputs)]
    if not ys or not xs:
        lacking = "parameter or float input" if ys else "float output"
        return found | {"blocked": f"The model has no {lacking}. Name inner tensors instead."}
    try:
        grads = differentiate(ys, [placeholder(y.spec) for y in ys], xs).grads
    except OrtgradError as error:
        nodes = error.nodes if isinstance(error, MissingRules) else []
        missing = [{"node": node.name, "operator": node.operator} for node in nodes]
        return found | {"missing_rules": missing, "blocked": str(error)}
    return found | {"unreached": [n for n, g in zip(parameters, grads, strict=False) if g is None]}
