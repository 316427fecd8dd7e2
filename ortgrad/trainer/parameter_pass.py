"""An update that takes means over each parameter, and so cannot run on flat buffers."""

import math
from collections.abc import Mapping

from gradient_builders.core import Rewriter, Tensor, placeholder, topological
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Binding, Buffer
from ortgrad.step.update import Formula, rewritten
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.state import State


class ParameterPass:
    """Two runs for each parameter, since a write in place is not ordered after other reads.

    The first changes nothing, and computes whatever is smaller than the parameter. That leaves the
    second elementwise, so it can write in place.

    Attributes:
        bytes: Those that the writing runs read and write.
    """

    def __init__(
        self,
        backend: Backend,
        state: State,
        formula: Formula,
        following: Mapping[str, Tensor],
        scalars: Mapping[Tensor, Buffer],
    ) -> None:
        """`following` are the slots' next values, whose scalars are inputs held in `scalars`."""
        step, whole = state.step, formula.gradient.shape
        small = {f"small{i}": y for i, y in enumerate(_smaller_parts(following, formula.gradient))}
        staged = {name: placeholder(y.spec) for name, y in small.items()}
        written = rewritten(following, Rewriter({small[name]: x for name, x in staged.items()}))
        shared = {f"scalar{i}": x for i, x in enumerate(scalars) if not x.rank}
        inputs = {"gradient": formula.gradient, **formula.slots.now, **shared, **staged}
        weights = [state.buffers[name] for name in formula.parameters]
        runs = [
            (backend.in_place(Graph(inputs, {f"next {n}": y for n, y in ys.items()}), weights), ys)
            for ys in (small, written)
            if ys
        ]

        self.bytes = 0
        self._bindings: list[Binding] = []
        for name in formula.parameters:
            shape = _with_rank(step.task.shapes[name], len(whole))
            sizes = dict(zip(whole, shape, strict=True)) | {1: 1}
            buffers = {"gradient": state.gradients[name].view(shape)}
            buffers |= {key: scalars[x] for key, x in shared.items()}
            for slot in formula.slots.now:
                held = state.buffers[step.state_name(name, slot)]
                buffers[slot] = held.view(formula.slots.shape(slot, shape))
            for key, y in small.items():
                buffers[key] = Buffer.zeros([sizes[n] for n in y.shape], state.dtype, state.device)
            for session, results in runs:
                read = {key: buffers[key] for key in session.inputs}
                self._bindings.append(
                    session.bind(read, {f"next {n}": buffers[n] for n in results})
                )
            self.bytes += sum(b.nbytes for b in (*read.values(), *map(buffers.get, results)) if b)

    def run(self) -> None:
        for binding in self._bindings:
            binding.run()


def _smaller_parts(following: Mapping[str, Tensor], whole: Tensor) -> list[Tensor]:
    """The computed tensors smaller than `whole` that are results, or operands of whole ones."""
    nodes = (n for n in topological(following.values()) if n.outputs[0].shape == whole.shape)
    read = [*following.values(), *(x for node in nodes for x in node.inputs if x is not None)]
    return [x for x in dict.fromkeys(read) if x.node and x.rank and x.shape != whole.shape]


def _with_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """The leading axes become one."""
    kept = shape[len(shape) - rank + 1 :]
    return math.prod(shape[: len(shape) - len(kept)]), *kept
