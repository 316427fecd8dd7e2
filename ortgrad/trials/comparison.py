"""Running a trial natively on the card, and portably in float32 on the CPU."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import (
    Array,
    DataType,
    DeviceTarget,
    Spec,
    Tensor,
    dims,
    emitting,
    nested,
    placeholder,
    targets,
)
from gradient_builders.core.targets import KernelKind
from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.prepare import Scope
from ortgrad.autodiff.reverse import differentiate
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import Compiled, compile
from ortgrad.graph.graph import Graph
from ortgrad.runtime import CPU, Device, Session, SessionOptions
from ortgrad.trials.cases import TRIALS, Case, Input, Trial

# Of the largest error in a tensor, relative to its largest element. In half precision that is eight
# times the type's epsilon. A wrong stride, mask or sum is off by a tenth or more.
_TOLERANCES = {DataType.FLOAT: 1e-4, DataType.FLOAT16: 2**-7, DataType.BFLOAT16: 2**-4}
_FIRST_WITH_BFLOAT16 = 80
_RESULT, _SEED = "the result", "the result's gradient"


@dataclass(frozen=True)
class Card:
    """Where native kernels run: a device, what they are compiled for, and how they are loaded."""

    device: Device
    target: DeviceTarget
    open_session: Callable[[Compiled, SessionOptions], Session]

    @property
    def gpu(self) -> targets.Gpu:
        assert self.target.gpu
        return self.target.gpu

    def types(self, trial: Trial) -> list[DataType]:
        has_bfloat16 = self.gpu.architecture >= _FIRST_WITH_BFLOAT16
        return [dtype for dtype in trial.types if has_bfloat16 or dtype != DataType.BFLOAT16]


def first_mismatch(kind: KernelKind, card: Card) -> str | None:
    """Where this kind of kernel disagrees with its definition, if it does. Its error is raised."""
    trial = TRIALS[kind]
    for dtype in card.types(trial):
        tolerance = _TOLERANCES[dtype]
        if trial.uses_tf32 and card.gpu.tf32:  # TF32 has the digits of float16
            tolerance = max(tolerance, _TOLERANCES[DataType.FLOAT16])
        for name, error in relative_errors(kind, dtype, card):
            if not error <= tolerance:
                return (
                    f"{name} in {dtype.numpy()} has a relative error of {error:.1e}, "
                    f"and the tolerance is {tolerance:.1e}"
                )
    return None


def relative_errors(kind: KernelKind, dtype: DataType, card: Card) -> Iterator[tuple[str, float]]:
    trial, native = TRIALS[kind], compiled(kind, dtype, card)
    portable = compile(_graph(trial, DataType.FLOAT, targets.CPU), CompileOptions())
    all_feeds = [_drawn(trial, portable.graph, sizes) for sizes in trial.sizes]
    with card.device.current():  # for the session's destructor too
        all_found = _run(card, native, card.device, all_feeds)
    all_feeds = [feeds | found for feeds, found in zip(all_feeds, all_found, strict=True)]
    for found, expected in zip(all_found, _run(card, portable, CPU, all_feeds), strict=True):
        for name, y in zip(found, expected.values(), strict=True):
            yield name, _relative_error(found[name], y)


def compiled(kind: KernelKind, dtype: DataType, card: Card) -> Compiled:
    """All cases as one graph, with no kernels but this kind and the loops, tried before it."""
    gpu = replace(card.gpu, allows=lambda other: other in (kind, "loops"))
    trial, target = TRIALS[kind], replace(card.target, gpu=gpu)
    half = None if dtype == DataType.FLOAT else dtype
    made = compile(_graph(trial, dtype, target), CompileOptions(target, half=half))
    if left := {node.op_type for node in nested(made.graph.nodes)} & {*trial.replaces}:
        raise OrtgradError(f"The kernel did not take the trial's {min(left)} in {dtype.numpy()}.")
    return made


@emitting(name="trial", internal=True)  # no rule of a user's applies
def _graph(trial: Trial, dtype: DataType, target: DeviceTarget) -> Graph:
    """Both passes of each case. Floats enter and leave as `dtype`, as they do between layers."""
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}

    def read(name: str, spec: Spec) -> Tensor:
        is_float = spec.dtype == DataType.FLOAT
        inputs[name] = placeholder(Spec(dtype if is_float else spec.dtype, spec.shape), name)
        return inputs[name].cast(spec.dtype)

    def both_passes(title: str, case: Case) -> dict[str, Tensor]:
        given = {name: read(_label(name, title), _spec(x)) for name, x in case.inputs.items()}
        y = case.function(**given)
        if case.reference and not target.has_kernels:
            y = case.reference(read(_label(_RESULT, title), y.spec), **given)
        wrt = {name: given[name] for name, x in case.inputs.items() if x.has_gradient}
        if not wrt:
            return {_RESULT: y}
        seed = read(_label(_SEED, title), Spec(y.dtype, y.shape))
        found = differentiate([y], [seed], [*wrt.values()], Scope(RuleBook(target=target)))
        grads = zip(wrt, found.grads, strict=True)
        named = {f"the gradient of {name}": grad for name, grad in grads if grad is not None}
        return {_RESULT: found.forward[y], **named}

    for title, case in trial.cases.items():
        for name, y in both_passes(title, case).items():
            # The portable graph may read the native result, which has the plain name.
            outputs[_label(name, title) + "'" * (not target.has_kernels)] = y.cast(dtype)
    return Graph(inputs, outputs)


def _drawn(trial: Trial, graph: Graph, sizes: Mapping[str, int]) -> dict[str, Array]:
    """The same in every process. Floats are exact in every type."""
    rng, feeds = np.random.default_rng(0), {}
    values: dict[dims.Dim, int] = {dims.named(name): size for name, size in sizes.items()}
    for title, case in trial.cases.items():
        for name, x in (*case.inputs.items(), (_SEED, Input(()))):
            if (tensor := graph.inputs.get(label := _label(name, title))) is not None:
                shape = tuple(n if isinstance(n, int) else values[n] for n in tensor.shape)
                array = np.asarray(x.draw(rng, shape))
                if tensor.is_float:
                    array = array.astype(ml_dtypes.bfloat16).astype(np.float16)
                feeds[label] = array
    return feeds


def _run(
    card: Card, made: Compiled, device: Device, all_feeds: list[dict[str, Array]]
) -> list[dict[str, Array]]:
    session = card.open_session(made, SessionOptions(device, threads=1))
    types = {name: x.dtype.numpy() for name, x in made.graph.inputs.items()}
    return [
        session.run({name: feeds[name].astype(dtype) for name, dtype in types.items()})
        for feeds in all_feeds
    ]


def _relative_error(found: Array, expected: Array) -> float:
    if found.shape != expected.shape:
        return np.inf
    with np.errstate(all="ignore"):
        return float(np.abs(found.astype(np.float32) - expected).max() / np.abs(expected).max())


def _spec(x: Input) -> Spec:
    return Spec(x.dtype, tuple(dims.named(n) if isinstance(n, str) else n for n in x.shape))


def _label(name: str, title: str) -> str:
    return f'{name} of the case "{title}"'
