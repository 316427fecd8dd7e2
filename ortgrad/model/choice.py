"""Which weights `train` and `freeze` leave to be trained."""

import logging
from collections.abc import Iterable
from fnmatch import fnmatchcase

from gradient_builders.errors import OrtgradError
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
    named = set(found if train is None else _matches(train, found, floats))
    frozen = set(_matches(freeze or (), found, floats))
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


def _matches(patterns: Patterns, parameters: list[str], floats: list[str]) -> Iterable[str]:
    """A glob reaches other weights only if it matches no parameter."""
    what = "float weight of the model"
    for pattern in as_patterns(patterns, what):
        among = parameters if any(fnmatchcase(name, pattern) for name in parameters) else floats
        yield from select(pattern, floats, what, globs_over=among)
