"""Making up the point at which a model is tested: inputs, targets and output gradients."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradient_builders.core import dims
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.check.inputs import completed
from ortgrad.function.feeds import is_numeric
from ortgrad.graph.names import select
from ortgrad.losses.attach import attach
from ortgrad.losses.objective import LossContext
from ortgrad.testing.baseline import PERIOD
from ortgrad.testing.options import Recipe
from ortgrad.testing.subject import ModelUnderTest
from ortgrad.testing.summary import NamedArrays


def make_inputs(
    subject: ModelUnderTest, given: Mapping[str, Any], rng: np.random.Generator, *, positive: bool
) -> NamedArrays:
    """Those of `given` that the model reads, and random ones for the rest."""
    declared = subject.graph.inputs
    for y in (y for y in declared.values() if not is_numeric(y)):
        raise OrtgradError(f"The input {y.label} is {y.spec}, and a baseline holds only numbers.")
    inputs = completed(subject.graph, given, rng, positive=positive)
    for name in declared.keys() - given.keys():
        inputs[name] = x = np.resize(inputs[name].ravel()[:PERIOD], inputs[name].shape)
        if "mask" in name.lower() and x.ndim == 2 and min(x.shape) > 1:
            x[-1, x.shape[1] // 2 + 1 :] = 0  # an optimizer pass may mishandle padding alone
    return subject.feeds({name: inputs[name] for name in declared})


def check_keys(subject: ModelUnderTest, given: Mapping[str, Any], recipe: Recipe) -> None:
    """A batch may hold more than the model reads, but a misspelt input must not be made up."""
    if not subject.graph.inputs.keys() <= given.keys():
        names = [name for name in given if name != recipe.target]
        select(names, subject.graph.inputs, "input of the model", globs_over=())


def make_seeds(
    subject: ModelUnderTest, outputs: NamedArrays, rng: np.random.Generator
) -> NamedArrays:
    """A random output gradient for each float output."""
    return {
        name: np.resize(rng.standard_normal(PERIOD).astype(y.dtype), y.shape)
        for name, y in outputs.items()
        if name in subject.request.of
    }


def make_targets(
    subject: ModelUnderTest,
    recipe: Recipe,
    given: Mapping[str, Any],
    outputs: NamedArrays,
    rng: np.random.Generator,
) -> NamedArrays:
    """What `given` has beside the inputs, or else random targets that fit the loss's input."""
    graph, rules = subject.graph, subject.request.rules
    if targets := {name: np.asarray(x) for name, x in given.items() if name not in graph.inputs}:
        return targets
    assert recipe.loss is not None
    objective = attach(graph, recipe.loss, output=recipe.output, target=recipe.target, rules=rules)
    for name, target in objective.targets.items():
        x, judged = target.tensor, LossContext(graph, recipe.output, name, None).output()
        like = next((y.shape for n, y in outputs.items() if graph.outputs[n] is judged), ())
        if not x.has_rank or dims.static(x.shape[len(like) :]) is None:
            raise OrtgradError(f"Cannot make up {quoted(name)}. Give it with the inputs.")
        shape = [n if isinstance(n, int) else like[axis] for axis, n in enumerate(x.shape)]
        valid = target.valid or range(2)
        drawn = rng.random(PERIOD) if x.is_float else rng.integers(valid.start, valid.stop, PERIOD)
        targets[name] = np.resize(drawn.astype(x.dtype.numpy()), shape)
    return targets
