"""`compare`, which holds a model against a baseline or a second model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Unpack

import numpy as np

from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.request import floats_among
from ortgrad.graph.names import listing
from ortgrad.graph.read import ModelLike
from ortgrad.guard import guarding
from ortgrad.model.parameters import rotary_tables
from ortgrad.testing.baseline import Baseline
from ortgrad.testing.findings import Difference, Pass, Unmatched, difference
from ortgrad.testing.locating import Trace
from ortgrad.testing.matching import have_spare_copies, match, paired
from ortgrad.testing.options import Inputs, Options, Recipe, by_name, split
from ortgrad.testing.recording import made_with
from ortgrad.testing.reference import reference_for, with_tolerance
from ortgrad.testing.report import Comparison, RegressionError
from ortgrad.testing.subject import ModelUnderTest
from ortgrad.testing.summary import NamedArrays, TensorKind, summarize
from ortgrad.testing.training import train, trainer_for


@guarding()
def compare(
    model: ModelLike,
    reference: ModelLike,
    inputs: Inputs = None,
    *,
    tolerance: float | Mapping[str, float] | None = None,
    raise_on_failure: bool = True,
    **options: Unpack[Options],
) -> Comparison:
    """Compare a model's weights, outputs, gradients and training with a reference's.

    Args:
        reference: A baseline that `record` wrote, or a second model. That runs on the CPU with
            portable kernels, and without `rules` and `node_rules`.
        tolerance: The relative error allowed, in place of the measured one. A dict gives it by
            name or glob, perhaps after a kind: {"gradient:encoder.*": 1e-2}. Later entries win.
        raise_on_failure: Whether a difference raises `RegressionError`.

    The other arguments are those of `record`. A baseline remembers the inputs and what to compute,
    but for a loss or an optimizer that is not a name, and for `trainer`.
    """
    given, setup = split(compare, options)
    baseline, recipe = reference_for(reference, by_name(inputs), given, setup)
    subject = ModelUnderTest(model, setup.following(baseline.repairs))
    if tolerance is not None:
        baseline = with_tolerance(baseline, tolerance)
    report = _Comparer(subject, baseline, recipe).run()
    if raise_on_failure and not report:
        raise RegressionError(report)
    return report


class _Comparer:
    def __init__(self, subject: ModelUnderTest, baseline: Baseline, recipe: Recipe) -> None:
        self._subject, self._baseline, self._recipe = subject, baseline, recipe
        self._tensors: list[Difference] = []
        self._problems: list[str] = []
        self._unmatched: list[Unmatched] = []
        graph, expected = subject.graph, baseline.summaries

        inputs = paired(graph.inputs, baseline.inputs)
        if unknown := [name for name in graph.inputs if name not in inputs]:
            raise OrtgradError(
                f"The model reads {listing(unknown)}, and the reference {listing(baseline.inputs)}."
                " Give both the same inputs, or record the baseline again."
            )
        self._inputs = subject.feeds({name: baseline.inputs[was] for name, was in inputs.items()})
        self._weights = subject.weights([n for n in expected["weight"] if n in graph.weights])
        # For the tensors that have a gradient or an update: their names in the reference.
        self._counterparts = {name: name for name in floats_among(graph.tensors)}
        self._transposed: set[str] = set()
        self._split: list[str] = []
        self._counterparts |= inputs

    def run(self) -> Comparison:
        subject, baseline = self._subject, self._baseline
        outputs = subject.outputs(self._inputs)
        names = self._compare_outputs(outputs)
        self._compare_weights()

        expected = baseline.summaries.get("gradient", {})
        wrt = [name for name, was in self._counterparts.items() if was in expected]
        seeds = {
            name: np.resize(baseline.output_gradients[was], y.shape).astype(y.dtype)
            for name, was in names.items()
            if was in baseline.output_gradients and name in subject.request.of
            for y in [outputs[name]]
        }
        gradients: NamedArrays = {}
        if wrt and seeds:
            with self._noting("The model can no longer be differentiated."):
                gradients = subject.gradients(self._inputs, seeds, wrt)
        self._compare("gradient", gradients)
        if self._recipe.loss is not None:
            with self._noting("The model no longer trains."):
                self._compare_training({was: name for name, was in names.items()})

        forward, backward = self._traces(seeds, list(gradients))
        sides = {"model": made_with(subject), "reference": baseline.made_with}
        inner = list(forward.differences.values()), list(backward.differences.values())
        report = Comparison(self._tensors, self._problems, self._unmatched, None, *inner, {}, sides)
        changed = {tensor.name for tensor in report.worst if tensor.kind == "weight"}
        for trace in () if report else (forward, backward):
            if parting := trace.parting(changed):
                growth = sorted(trace.growth().items(), key=lambda entry: -entry[1])
                return replace(report, parting=parting, growth=dict(growth))
        return report

    @contextmanager
    def _noting(self, problem: str) -> Iterator[None]:
        """What the reference could do and the model cannot is a difference, and not bad input."""
        try:
            yield
        except OrtgradError as error:
            self._problems.append(f"{problem} {error}")

    def _compare_outputs(self, outputs: NamedArrays) -> dict[str, str]:
        expected = self._baseline.summaries["output"]
        names = paired(outputs, expected)
        self._tensors += [
            difference("output", name, was, summarize(outputs[name]), expected[was])
            for name, was in names.items()
        ]
        if lost := [name for name in expected if name not in names.values()]:
            self._problems.append(f"The model lacks the reference's output {listing(lost)}.")
        self._unmatched += [
            Unmatched(
                "output", name, "only in the model" if name in outputs else "of no tensor type"
            )
            for name in self._subject.graph.outputs
            if name not in names
        ]
        return names

    def _compare_weights(self) -> None:
        weights, expected = self._weights, self._baseline.summaries["weight"]
        found = {name: summarize(x) for name, x in weights.items()}
        matches = match(
            found, expected, lambda n: summarize(weights[n].T) if weights[n].ndim == 2 else None
        )
        self._transposed = {name for name, m in matches.items() if m.transposed}
        self._split = have_spare_copies(found, expected, matches)
        others = {n: was for n, was in self._counterparts.items() if n not in weights}
        self._counterparts = {n: was for n, was in others.items() if was not in expected}
        self._counterparts |= {name: m.reference for name, m in matches.items()}
        self._compare("weight", weights)

    def _compare_training(self, outputs: Mapping[str, str]) -> None:
        recipe = self._recipe
        recipe = replace(recipe, output=recipe.output and outputs.get(recipe.output, recipe.output))
        # Rotary tables are frozen by default, but a baseline may have trained them.
        tables = rotary_tables(self._subject.graph) & self._baseline.summaries["update"].keys()
        if tables:
            recipe = replace(recipe, trainer={"train": ["*", *sorted(tables)], **recipe.trainer})
        with trainer_for(self._subject, recipe) as trainer:
            results = train(trainer, self._inputs | self._baseline.targets, recipe.steps)
        for kind, tensors in results.items():
            self._compare(kind, tensors)

    def _compare(self, kind: TensorKind, tensors: NamedArrays) -> None:
        """Judge those that have a counterpart, and note what has none on either side."""
        expected, seen = self._baseline.summaries.get(kind, {}), set()
        for name, x in tensors.items():
            was = self._counterparts.get(name, None if name in self._weights else name)
            seen.add(was)
            if was is None or was not in expected:
                self._unmatched.append(Unmatched(kind, name, "only in the model"))
            elif name in self._split and kind != "weight":
                self._unmatched.append(Unmatched(kind, name, "of weights tied in only one file"))
            else:
                found = summarize(x.T if name in self._transposed else x)
                self._tensors.append(difference(kind, name, was, found, expected[was]))
        self._unmatched += [
            Unmatched(kind, name, "only in the reference") for name in expected if name not in seen
        ]

    def _traces(self, seeds: NamedArrays, wrt: list[str]) -> tuple[Trace, Trace]:
        probe = self._subject.probe(list(seeds), wrt)
        results = probe(self._inputs | self._weights, seeds)

        def trace(kind: Pass) -> Trace:
            places = probe.places[kind]
            found = {
                name: summarize(x.T if places[name].wrt in self._transposed else x)
                for name, x in results.get(kind, {}).items()
            }
            return Trace.of(kind, places, found, self._baseline.summaries.get(kind, {}))

        return trace("forward"), trace("backward")
