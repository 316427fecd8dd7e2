"""`record`, which measures a model and its tolerances for a baseline."""

import logging
import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import onnx

from gradient_builders.core.node import random_nodes
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.autodiff.request import float_tensors
from ortgrad.files import StrPath, check_destination
from ortgrad.graph.read import ModelLike
from ortgrad.guard import guarding
from ortgrad.runtime import diagnose
from ortgrad.sessions import compile_options
from ortgrad.testing import baseline as baselines
from ortgrad.testing import point, tolerance
from ortgrad.testing.baseline import Baseline
from ortgrad.testing.options import Inputs, Options, Recipe, by_name, split
from ortgrad.testing.subject import ModelUnderTest
from ortgrad.testing.summary import NamedArrays, Summaries, TensorKind, is_float, summarize_all
from ortgrad.testing.training import record_training
from ortgrad.version import __version__

logger = logging.getLogger("ortgrad")

_DRAWS = 3
_LOOSE = 1000  # jitters. A gradient whose tolerance is wider has most likely met a kink


@guarding()
def record(
    model: ModelLike,
    path: StrPath,
    inputs: Inputs = None,
    **options: Unpack[Options],
) -> None:
    """Write a baseline of what the model computes, for `compare` to hold later models against.

    Args:
        path: The safetensors file to write.
        inputs: One batch, by name or in an .npz file. Inputs and targets left out are made up.
        wrt: The gradients to record. By default, those of the float inputs and the parameters.
        gradients: With False there are none, for a model that cannot be differentiated.
        loss: As for `Trainer`. With it, the baseline has `steps` steps (3) of `optimizer` ("sgd").
        output, target: As for `Trainer`.
        trainer: Any further options of `Trainer`, as a dict.
        random_seed: For all that is made up.

    The other options are those of `Function`: stop, rules, node_rules, input_shapes, padding_idx,
    tie, untie, detach, batch_norm, custom_ops, device, threads and kernels. The padding rows that
    a file records count only with `padding_idx=None`.
    """
    recipe, setup = split(record, options)
    check_destination(path)
    baselines.save(observe(ModelUnderTest(model, setup), Recipe(**recipe), by_name(inputs)), path)


@dataclass(frozen=True)
class _Draw:
    inputs: NamedArrays
    outputs: NamedArrays
    seeds: NamedArrays
    summaries: Summaries
    looseness: float


def observe(subject: ModelUnderTest, recipe: Recipe, given: Mapping[str, Any]) -> Baseline:
    point.check_keys(subject, given, recipe)
    for node in random_nodes(subject.graph.nodes):
        raise OrtgradError(
            f"{node} draws random numbers, so no two runs agree. Export the model in inference "
            "mode, or make the numbers an input."
        )
    rng = np.random.default_rng(recipe.random_seed)
    wrt = subject.request.wrt if recipe.wrt is None else float_tensors(subject.graph, recipe.wrt)
    observer = _Observer(subject, list(wrt) if recipe.gradients else [], rng)
    draw = min(observer.draws(given), key=lambda draw: draw.looseness)
    if draw.looseness > max(0.01, _LOOSE * subject.jitter):
        logger.warning(
            "Rounding alone moves some gradients so far that their tolerance is %.0f %%, probably "
            "by flipping a ReLU or its like. Smaller inputs would give a stricter test.",
            100 * draw.looseness,
        )
    summaries: Summaries = {
        "weight": {name: tolerance.of_stored(x) for name, x in observer.weights.items()},
        **draw.summaries,
    }
    targets: NamedArrays = {}
    if recipe.loss is not None:
        targets = point.make_targets(subject, recipe, given, draw.outputs, rng)
        summaries |= record_training(subject, recipe, draw.inputs | targets, rng)
    plain, objects = baselines.remembered(recipe)
    how = plain, objects, made_with(subject), subject.setup.repairs
    return Baseline(draw.inputs, targets, draw.seeds, summaries, *how)


def made_with(subject: ModelUnderTest) -> dict[str, str]:
    return {
        "ortgrad": __version__,
        "onnxruntime": diagnose().version,
        "onnx": onnx.__version__,
        "numpy": np.__version__,
        "machine": f"{platform.system()} {platform.machine()}",
        "device": str(subject.options.device),
        "threads": str(subject.setup.threads or "default"),
        "kernels": "native" if compile_options(subject.options).target.has_kernels else "portable",
        "producer": f"{subject.model.producer_name or ''} {subject.model.producer_version or ''}",
    }


class _Observer:
    def __init__(self, subject: ModelUnderTest, wrt: list[str], rng: np.random.Generator) -> None:
        self._subject, self._wrt, self._rng = subject, wrt, rng
        self.weights = subject.weights(wrt)
        self._probe = subject.probe(subject.request.of, wrt)

    def draws(self, given: Mapping[str, Any]) -> Iterator[_Draw]:
        """Inputs that are made up are drawn again if they lie on a kink, or outside a domain."""
        subject, positive, is_defined = self._subject, False, False
        for _ in range(1 if subject.graph.inputs.keys() <= given.keys() else _DRAWS):
            inputs = point.make_inputs(subject, given, self._rng, positive=positive)
            outputs = self._outputs(inputs)
            if undefined := [n for n, y in outputs.items() if is_float(y) and np.isnan(y).any()]:
                positive = True
                continue
            is_defined = True
            yield (draw := self._measured(inputs, outputs))
            if draw.looseness <= max(3e-3, _LOOSE * subject.jitter):
                return
        if not is_defined:
            raise OrtgradError(
                f"{quoted(undefined[0])} has NaN. Give inputs for which it has none."
            )

    def _outputs(self, inputs: NamedArrays) -> NamedArrays:
        try:
            return self._subject.outputs(inputs)
        except OrtgradError as error:
            advice = "Give inputs that suit it (--inputs), or their shapes (--input-shape)."
            raise OrtgradError(f"{error} {advice}") from error

    def _measured(self, inputs: NamedArrays, outputs: NamedArrays) -> _Draw:
        subject, jitter = self._subject, self._subject.jitter
        seeds = point.make_seeds(subject, outputs, self._rng) if self._wrt else {}
        centre = summarize_all(self._probe(inputs | self.weights, seeds), tolerance.of_computed)
        # Whole numbers, such as a mask's, are exact.
        inexact = {n: x for n, x in inputs.items() if is_float(x) and (x % 1).any()} | self.weights
        moved = tolerance.jittered(inexact, jitter, self._rng)
        runs = [summarize_all(self._probe(inputs | values, seeds)) for values in moved]

        # The probe lends its sensitivities to the values that users get.
        as_used: dict[TensorKind, NamedArrays] = {"output": outputs}
        if self._wrt:
            as_used["gradient"] = subject.gradients(inputs, seeds, self._wrt)
        summaries = centre | summarize_all(as_used, tolerance.of_computed)
        summaries = tolerance.widened(summaries, centre, runs, jitter)
        looseness = tolerance.looseness(summaries.get("gradient", {}))
        return _Draw(inputs, outputs, seeds, summaries, looseness)
