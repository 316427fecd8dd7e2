"""`check_gradients` and `check_loadable`."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from gradient_builders.catalogue import Rules
from gradient_builders.core import Array, DataType, Node, Rewriter, Tensor, emitting, placeholder
from gradient_builders.core.spec import type_name
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_count
from ortgrad.autodiff.gradient_graph import check_order, extend
from ortgrad.autodiff.options import GradientOptions
from ortgrad.autodiff.request import Request
from ortgrad.check.differences import Projection
from ortgrad.check.inputs import completed
from ortgrad.check.judge import Judge, Status
from ortgrad.check.report import Finding, GradientCheck, GradientCheckError
from ortgrad.check.subject import CheckedModel, computing
from ortgrad.data.arrays import load_npz
from ortgrad.files import StrPath, as_path, as_paths
from ortgrad.function.feeds import conformed
from ortgrad.graph.names import Namer, Patterns
from ortgrad.graph.normalize import InputShapes
from ortgrad.graph.read import ModelLike
from ortgrad.graph.write import to_ir
from ortgrad.model.folder import read_model
from ortgrad.model.repairs import BatchNormMode
from ortgrad.runtime import Buffer, Session, session_options

logger = logging.getLogger("ortgrad")

# By the type in which the check runs. Even in float64, a rule's constants are only float32.
_TOLERANCES = {DataType.DOUBLE: 1e-5, DataType.FLOAT: 5e-4}
_HALF_TOLERANCE = 1e-2
_EPSILONS = {
    DataType.DOUBLE: 2**-52,
    DataType.FLOAT: 2**-23,
    DataType.FLOAT16: 2**-10,
    DataType.BFLOAT16: 2**-7,
}


def check_gradients(
    model: ModelLike,
    inputs: Mapping[str, Any] | StrPath | None = None,
    order: int = 1,
    *,
    of: Patterns | None = None,
    wrt: Patterns | None = None,
    tolerance: float | None = None,
    raise_on_failure: bool = True,
    rules: Rules | None = None,
    node_rules: Rules | None = None,
    input_shapes: InputShapes | None = None,
    tie: bool | Patterns | None = None,
    untie: bool | Patterns | None = None,
    batch_norm: BatchNormMode = "auto",
    custom_ops: Iterable[StrPath] = (),
    device: str = "auto",
    threads: int | None = None,
    random_seed: int = 0,
) -> GradientCheck:
    """Compare the model's derivatives, up to `order`, with finite differences.

    Args:
        inputs: Where to check, by name or in an .npz file. Any that are left out are made up.
        wrt: By default, the float inputs and the parameters.
        tolerance: The relative error allowed. By default 1e-5 where the runtime can run the model
            in float64, 5e-4 in float32, and 1e-2 for a model of half precision.
        raise_on_failure: Whether a check that fails or is inconclusive raises `GradientCheckError`.

    The other arguments are those of `gradient_graph` and `Function`.
    """
    check_order(order)
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < 1):
        raise OrtgradError(f"The tolerance must lie between 0 and 1, not {tolerance}.")
    if isinstance(inputs, str | PathLike):
        inputs = load_npz(as_path(inputs))
    if not isinstance(inputs, Mapping | None):
        raise OrtgradError("Give the inputs as a dict by name, or none to have them made up.")
    check_count("random_seed", random_seed, least=0)
    options = session_options(device, tf32=False, threads=threads, custom_ops=custom_ops)
    how = GradientOptions(tie, untie, None, batch_norm, (), rules, node_rules, input_shapes)
    # Finite differences know of no padding row and of no detach.
    how = replace(how, padding_idx=False, detach=False, target=options.device.kind)
    request = Request.resolve(model, of, wrt, how, with_inputs=True)
    session = partial(
        Session, device=options.device, threads=threads, custom_ops=options.custom_ops
    )
    checker = _Checker(session, tolerance, np.random.default_rng(random_seed))
    report = GradientCheck(checker.run(request, inputs or {}, order))
    if raise_on_failure and not report:
        raise GradientCheckError(report)
    return report


def check_loadable(model: ModelLike, custom_ops: Iterable[StrPath] = ()) -> None:
    """Raise an `OrtgradError` unless ONNX Runtime loads the model, with these libraries."""
    Session(read_model(model), custom_ops=as_paths(custom_ops), optimize=False)


@dataclass
class _Checker:
    session: Callable[..., Session]
    tolerance: float | None
    rng: np.random.Generator

    def run(self, request: Request, given: Mapping[str, Any], order: int) -> list[Finding]:
        graph = request.graph
        feeds, values = self._starting_point(request, given)
        request, names = _with_wrt_as_inputs(request)
        for name, asked in names.items():
            if name != asked:
                feeds[name] = np.zeros_like(values[asked])
            elif (stored := graph.tensors[name].data) is not None:
                feeds[name] = stored.numpy()

        findings: list[Finding] = []
        for level in range(1, order + 1):
            following, seeds, grads = extend(request)
            for name, verdict in self._compare(request, following, feeds, seeds, grads).items():
                findings.append(Finding(level, names.get(name, name), *verdict))
                logger.debug("%s", findings[-1])
            if any(finding.status == "failed" for finding in findings):
                break
            request = replace(following, wrt=[*request.wrt, *seeds.values()])
        return findings

    def _starting_point(
        self, request: Request, given: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Array]]:
        """All the inputs, and the values of `of` and of the inner tensors among `wrt`."""
        graph = request.graph
        inner = [name for name in request.wrt if graph.tensors[name].node]
        session = self.session(to_ir(computing(request, [*request.of, *inner])), optimize=False)
        for positive in (False, True):
            inputs = conformed(completed(graph, given, self.rng, positive=positive), graph.inputs)
            feeds = {n: x.numpy() if isinstance(x, Buffer) else x for n, x in inputs.items()}
            try:
                values = session.run(feeds)
            except OrtgradError as error:
                advice = "Give inputs that suit it (--inputs), or their shapes (--input-shape)."
                raise OrtgradError(f"{error} {advice}") from error
            if not (bad := [name for name in request.of if not np.isfinite(values[name]).all()]):
                break
        else:
            raise OrtgradError(f"{quoted(bad[0])} is not finite. Give inputs for which it is.")
        again = session.run(feeds)
        for name in request.of:
            if not np.allclose(again[name], values[name], rtol=1e-3, atol=1e-5):
                raise OrtgradError(
                    f"{quoted(name)} differs from run to run, so it has no finite differences. "
                    "Export the model without its random operators, such as Dropout."
                )
        return feeds, values

    def _compare(
        self,
        request: Request,
        following: Request,
        feeds: dict[str, Any],
        seed_names: Mapping[str, str],
        grad_names: Mapping[str, str | None],
    ) -> dict[str, tuple[str, Status, float, float]]:
        """The verdict on each of `wrt`. This adds random seeds to `feeds`."""
        subject = CheckedModel(request, following, self.session)
        point = {name: subject.typed(name, value) for name, value in feeds.items()}
        seeds = {
            name: subject.typed(seed_names[name], self.rng.normal(size=y.shape))
            for name, y in subject.forward(point).items()
        }
        feeds |= {seed_names[name]: seed for name, seed in seeds.items()}

        def backward(seeds: Mapping[str, Array]) -> dict[str, Array]:
            results = subject.backward(point | {seed_names[n]: seed for n, seed in seeds.items()})
            return {name: results[grad_names[name] or ""] for name in request.wrt}

        projection = Projection(subject.near(point), backward, point, seeds)
        types = {x.dtype for x in following.graph.inputs.values() if x.is_float}
        narrowest = max(types, key=_EPSILONS.__getitem__)
        dtype = subject.widened or narrowest
        tolerance = _HALF_TOLERANCE if narrowest.bitwidth == 16 else _TOLERANCES[dtype]
        with np.errstate(all="ignore"):  # long steps may leave the function's domain
            judge = Judge(projection, self.tolerance or tolerance, _EPSILONS[dtype], self.rng)
            return {name: (type_name(dtype), *judge(name)) for name in request.wrt}


def _with_wrt_as_inputs(request: Request) -> tuple[Request, dict[str, str]]:
    """An inner tensor is moved by adding an input to it. Also, which input stands for what."""
    graph = request.lifted(request.wrt).graph
    new_name = Namer(graph.tensors)
    names = {new_name(f"{n}_shift") if graph.tensors[n].node else n: n for n in request.wrt}
    shifts = {n: placeholder(graph.tensors[of].spec, n) for n, of in names.items() if n != of}
    shift_of = {graph.tensors[names[name]]: shift for name, shift in shifts.items()}

    def visit(node: Node, original: Node) -> list[Tensor]:
        pairs = zip(node.outputs, original.outputs, strict=True)
        with emitting(internal=True):
            return [y + shift_of[old] if old in shift_of else y for y, old in pairs]

    graph = graph.rewritten(Rewriter(visit=visit, exact=True))
    graph = replace(graph, inputs={**graph.inputs, **shifts}, tensors={**graph.tensors, **shifts})
    return replace(request, graph=graph, wrt=list(names)), names
