"""Telling a model's parameters from its other constants."""

import json
from dataclasses import dataclass

from ortgrad.graph.graph import Graph

PARAMETERS_KEY = "ortgrad.parameters"
"""Metadata of a graph that ortgrad wrote: the parameters of the model that it came from."""


@dataclass(frozen=True)
class Decision:
    is_parameter: bool
    reason: str


def decide(graph: Graph) -> dict[str, Decision]:
    """A decision for each float weight."""
    floats = {name: x for name, x in graph.weights.items() if x.is_float}
    if PARAMETERS_KEY in graph.metadata:
        listed = set(json.loads(graph.metadata[PARAMETERS_KEY]))
        return {name: Decision(name in listed, "as in the original model") for name in floats}
    return {
        name: Decision(True, "a float weight") if x.rank else Decision(False, "a scalar")
        for name, x in floats.items()
    }


def find_parameters(graph: Graph) -> list[str]:
    return [name for name, decision in decide(graph).items() if decision.is_parameter]
