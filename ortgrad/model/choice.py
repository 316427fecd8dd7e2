"""Which weights `train` and `freeze` leave to be trained."""

import logging
from fnmatch import fnmatchcase

from gradient_builders.core import nested
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Patterns, as_patterns, listing, select
from ortgrad.model.edits import added_weights
from ortgrad.model.parameters import find_parameters

logger = logging.getLogger("ortgrad")


def choose_parameters(
    model: Graph, train: Patterns | None, freeze: Patterns | None
) -> tuple[list[str], list[str]]:
    """The weights to train, and those of them that `train` only implies.

    A new adapter does nothing until it is trained, so a `train` that names none adds to them.
    Inputs that were made weights are trained whatever `train` says.
    """
    floats = [name for name, x in model.weights.items() if x.is_float]
    found, added = find_parameters(model), added_weights(model)
    named = set(found if train is None else _matches(model, train, found, floats))
    frozen = _matches(model, freeze or (), found, floats)
    implied: set[str] = set()
    if named.isdisjoint(added.adapters) and not {*added.drawn}.isdisjoint(added.adapters):
        implied = {*added.drawn} - named - frozen
    if not (picked := (named | implied | {*added.inputs}) - frozen):
        reason = "train and freeze leave none" if found else "the model has no parameters"
        raise OrtgradError(
            f"There is nothing to train: {reason}. `ortgrad inspect` lists the model's weights, "
            "and train (--train) can name any of them."
        )
    new_head = [name for name in added.head if name in added.drawn]
    for what, names in (("the adapters", added.adapters), ("the new head", new_head)):
        if names and (picked | frozen).isdisjoint(names):
            logger.warning(
                "train leaves out %s (%s). Name them in train, or in freeze if that is meant.",
                what,
                listing(names, most=2),
            )
    return [name for name in floats if name in picked], sorted(implied)


def _matches(
    model: Graph, patterns: Patterns, parameters: list[str], floats: list[str]
) -> set[str]:
    """A glob tries the parameters, then the nodes that read them, and then the other weights."""
    what, chosen, missed = "float weight of the model", set[str](), set[str]()
    given = as_patterns(patterns, what)
    readers = _readers(model, parameters) if given else []
    for pattern in given:
        by_node = {name for node, name in readers if "/" in pattern and fnmatchcase(node, pattern)}
        by_name = any(fnmatchcase(name, pattern) for name in parameters)
        if by_node and not by_name:
            chosen |= by_node
            continue
        chosen.update(select(pattern, floats, what, globs_over=parameters if by_name else floats))
        modules = ((node.strip("/").replace("/", "."), name) for node, name in readers)
        missed |= {
            name for path, name in modules if "onnx::" in name and fnmatchcase(path, pattern)
        }
    if unnamed := {name: node for node, name in readers if name in missed - chosen}:
        logger.warning(
            "The exporter renamed %s, which %s therefore leaves out. To pick them, give a glob of "
            "the nodes that read them, such as %s.",
            listing(unnamed, most=3),
            listing(given),
            quoted(f"{next(iter(unnamed.values())).rpartition('/')[0]}/*"),
        )
    return chosen


def _readers(model: Graph, weights: list[str]) -> list[tuple[str, str]]:
    """The names of a node and of a weight that it reads."""
    names = {model.tensors[name]: name for name in weights}
    return [
        (node.name, names[x]) for node in nested(model.nodes) for x in node.inputs if x in names
    ]
