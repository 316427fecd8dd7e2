"""Each example's own loss and gradients: the step for one example, under `vmap`."""

from collections.abc import Mapping
from dataclasses import replace

from gradient_builders.core import DataType, Spec, Tensor, arange, dims, op, placeholder
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.autodiff.batching import batch
from ortgrad.autodiff.interaction import refuse_interacting_rows
from ortgrad.autodiff.rows import one_row, row_inputs
from ortgrad.graph.graph import Graph
from ortgrad.step.backward import derivative_of
from ortgrad.step.task import Task

_DRAWS_PER_BATCH = 1 << 20


class Examples:
    """An example is a row or as many consecutive rows as the loss's `ExampleSpec` says.

    Attributes:
        rows_each: The number of rows in an example.
        axes: For each input that has rows, their axis.
        inputs: The batch's inputs. They take any number of rows, even if the model takes only one.
        count: The number of examples in `inputs`.
        sizes: With `padded`, an input with each example's own size along each of `open_axes`.
    """

    def __init__(self, task: Task, *, padded: bool = False) -> None:
        self._task, self.rows_each, self.axes = task, task.objective.example.rows, row_axes(task)
        _refuse_interaction(task, self.axes)

        self._own = {
            n: _resized(task.batch_inputs[n], a, self.rows_each) for n, a in self.axes.items()
        }
        alone = one_row({task.batch_inputs[n]: x for n, x in self._own.items()})
        value, *stop = alone(task.lifter()([_own_loss(task), *task.stopped]))
        derivative, (self._loss,) = derivative_of(task, [value], stop)
        pairs = zip(task.parameters, derivative.grads, strict=True)
        self._grads = {name: gradient for name, gradient in pairs if gradient is not None}
        self.reached = list(self._grads)

        first = row_inputs(task.model.inputs.values())[0]
        rows = dims.fresh() if isinstance(first.shape[0], int) else first.shape[0]
        self.inputs = dict(task.batch_inputs)
        self.inputs |= {n: _resized(self.inputs[n], axis, rows) for n, axis in self.axes.items()}
        self._open, self.sizes = open_axes(task) if padded else [], None
        for name, axis in self._open:  # the model's names for these sizes are left to the example
            self.inputs[name] = _resized(self.inputs[name], axis, dims.fresh())
        if self._open:
            self.sizes = placeholder(Spec(DataType.INT64, (dims.fresh(), len(self._open))))
        name, axis = next(iter(self.axes.items()))
        self.count = op.Div(op.Shape(self.inputs[name])[axis], self.rows_each)

    def chunk(self, start: Tensor, most: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Where the consecutive examples of one size end, and their inputs without the padding."""
        stop = op.Min(start + most, self.count)
        if self.sizes is not None:
            sizes = self.sizes.slice(0, start, stop)
            is_alike = abs(sizes - sizes[0]).sum(1).equal(0)
            stop = start + is_alike.cast(DataType.INT64).sum()
        ends = start * self.rows_each, stop * self.rows_each
        inputs = {name: self.inputs[name].slice(axis, *ends) for name, axis in self.axes.items()}
        for column, (name, axis) in enumerate(self._open):
            inputs[name] = inputs[name].slice(axis, 0, sizes[0, column])
        return stop, inputs

    def of(self, inputs: Mapping[str, Tensor], draws: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The losses and gradients, stacked. Each of `draws` decides one example's dropout."""
        stacks = {self._task.draw: draws}
        for name, axis in self.axes.items():
            x, sizes = inputs[name], inputs[name].sizes
            sizes[axis : axis + 1] = draws.size(0), self.rows_each
            stacks[self._own[name]] = x.reshape(sizes).moveaxis(axis, 0)
        losses, *grads = batch([self._loss, *self._grads.values()], stacks)
        return losses, dict(zip(self._grads, grads, strict=True))

    def graph(self) -> Graph:
        """From a batch and the state to the gradients, under their parameters' names + _grad."""
        task = self._task
        _, grads = self.of(self.inputs, arange(self.count) + task.draw * _DRAWS_PER_BATCH)
        outputs = {task.unique(f"{name}_grad"): y for name, y in grads.items()}
        return Graph({**self.inputs, **task.state, **task.counters}, outputs)


def row_axes(task: Task) -> dict[str, int]:
    """For each of a batch's inputs that has rows, their axis."""
    rows = row_inputs(task.model.inputs.values())[0].shape[0]
    found = {name: _row_axis(x, rows) for name, x in task.batch_inputs.items()}
    return {name: axis for name, axis in found.items() if axis is not None}


def open_axes(task: Task) -> list[tuple[str, int]]:
    """The inputs' axes along which examples may differ in size."""
    return [
        (name, axis)
        for name, rows in row_axes(task).items()
        for axis, size in enumerate(task.batch_inputs[name].shape)
        if axis != rows and not isinstance(size, int)
    ]


def _row_axis(x: Tensor, rows: dims.Dim) -> int | None:
    """The axis with the batch size, or else a dynamic first axis, as the feeder decides it."""
    if not (shape := x.spec.shape):
        return None
    if rows in (shape[:1] if isinstance(rows, int) else shape):
        return shape.index(rows)
    return None if isinstance(shape[0], int) else 0


def _resized(x: Tensor, axis: int, size: dims.Dim) -> Tensor:
    if x.shape[axis] == size and not isinstance(size, int):
        return x
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return placeholder(replace(x.spec, shape=shape), x.name)


def _own_loss(task: Task) -> Tensor:
    """The loss of a batch of one example. Class weights would cancel in its weighted mean."""
    loss, class_weight = task.objective.loss, task.objective.class_weight
    return loss if class_weight is None else loss * class_weight


def _refuse_interaction(task: Task, axes: Mapping[str, int]) -> None:
    if interacts := task.objective.example.interacts:
        raise OrtgradError(
            "The loss compares each row with the others in its batch, so no row has a gradient of "
            'its own. Use "triplet" or "cosine_similarity".'
        )
    if task.statistics:
        raise OrtgradError(
            "The rows of a batch interact in the BatchNorm that updates "
            f"{quoted(task.statistics[0])}, so no row has a gradient of its own. "
            'Use batch_norm="frozen" (--batch-norm frozen).'
        )
    # Dropout's masks are made from positions in the batch, and yet keep the rows apart.
    objective = task.attach(task.edited.inference(), padded=False)
    inputs = task.inputs(objective)
    rows = {inputs[name]: axis for name, axis in axes.items()}
    if interacts is not None:  # the loss has answered for itself, which leaves the model
        ctx = objective.ctx
        assert ctx is not None
        taught = [ctx.label] if ctx.teacher and ctx.label is not None else []
        refuse_interacting_rows([ctx.output(), *taught], rows)
    else:
        parameters = [task.model.tensors[name] for name in task.parameters]
        refuse_interacting_rows([objective.loss], rows, loss_of=parameters)
