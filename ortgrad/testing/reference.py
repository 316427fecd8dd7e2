"""The baseline that a comparison is held against, as the caller's options make it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import require
from ortgrad.graph.names import listing, select
from ortgrad.graph.read import ModelLike
from ortgrad.testing import baseline as baselines
from ortgrad.testing.baseline import Baseline
from ortgrad.testing.options import Recipe, Setup
from ortgrad.testing.recording import observe
from ortgrad.testing.subject import ModelUnderTest


def reference_for(
    reference: ModelLike, inputs: Mapping[str, Any], given: Mapping[str, Any], setup: Setup
) -> tuple[Baseline, Recipe]:
    """`given` are the fields of the recipe that the caller has set."""
    if not baselines.is_baseline(reference):
        recipe = Recipe(**given)
        plain = replace(setup, rules=None, node_rules=None, device="cpu", kernels="portable")
        return observe(ModelUnderTest(reference, plain), recipe, inputs), recipe
    assert isinstance(reference, str | os.PathLike)
    baseline = baselines.load(reference)
    if missing := [name for name in baseline.given_as_objects if name not in given]:
        raise OrtgradError(
            f"{quoted(reference)} was recorded with {listing(missing)}, which a file cannot hold. "
            "Give that to ortgrad.testing.compare too."
        )
    recipe = Recipe(**{**baseline.recipe, **given})
    if stale := [*_other_options(baseline, recipe), *_other_inputs(baseline, inputs)]:
        raise OrtgradError(
            f"{quoted(reference)} was recorded with another {listing(stale)}. Record it again, or "
            "leave that out."
        )
    return baseline, recipe


def _other_options(baseline: Baseline, recipe: Recipe) -> list[str]:
    """Another loss or optimizer is a change to be tested. These would compare unlike things."""
    fixed = ("wrt", "gradients", "steps", "random_seed")
    other = [name for name in fixed if getattr(recipe, name) != baseline.recipe.get(name)]
    return other if (recipe.loss is None) != ("loss" in baseline.summaries) else [*other, "loss"]


def _other_inputs(baseline: Baseline, inputs: Mapping[str, Any]) -> list[str]:
    stored = baseline.inputs | baseline.targets

    def is_same(given: Any, x: Any) -> bool:  # the code that makes them may round another way
        rounded = np.asarray(given).astype(x.dtype).astype(float)
        return rounded.shape == x.shape and np.allclose(rounded, x.astype(float), equal_nan=True)

    if not baseline.inputs.keys() <= inputs.keys():
        select(inputs, stored, "input of the baseline", globs_over=())
    return [name for name, x in stored.items() if name in inputs and not is_same(inputs[name], x)]


def with_tolerance(baseline: Baseline, tolerance: float | Mapping[str, float]) -> Baseline:
    """With relative tolerances by "name" or "kind:name", in place of the measured ones."""
    summaries = {kind: dict(named) for kind, named in baseline.summaries.items()}
    keys = {f"{kind}:{name}": (kind, name) for kind, named in summaries.items() for name in named}
    for pattern, value in (
        tolerance if isinstance(tolerance, Mapping) else {"*": tolerance}
    ).items():
        require(isinstance(value, Real) and value >= 0, "tolerance", value, "a number from 0 up")
        chosen = [key for key, (_, name) in keys.items() if name == pattern]
        is_qualified = str(pattern).partition(":")[0] in summaries
        for key in chosen or select(pattern if is_qualified else f"*:{pattern}", keys, "tensor"):
            kind, name = keys[key]
            measured = baseline.summaries[kind][name]
            # What is rounding alone has no size of its own for a fraction to be taken of.
            least = measured.tolerance if measured.tolerance >= measured.norm else 0.0
            allowed = value if np.isinf(value) else max(least, value * measured.norm)
            summaries[kind][name] = replace(measured, tolerance=allowed)
    return replace(baseline, summaries=summaries)
