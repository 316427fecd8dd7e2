"""The training and evaluation models, as onnxruntime-training's `Module` expects them.

Both take the batch and then each tensor of the checkpoint, in one order, and give the loss.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from gradient_builders.core import (
    DataType,
    Rewriter,
    Spec,
    Tensor,
    constant,
    emitting,
    placeholder,
    schemas,
    topological,
    zeros_like,
)
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.artifacts.ort_training.checkpoint import Checkpoint
from ortgrad.artifacts.ort_training.optimizer import DOMAIN
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer
from ortgrad.model.weights import stored
from ortgrad.step.step import Step

ACCUMULATOR = "InPlaceAccumulatorV2"
RESET = "lazy_reset_grad"
# The API keeps to itself the inputs and outputs whose names end so.
_GRADIENT, BUFFER, DONE = "_grad", "_grad.accumulation.buffer", "_grad.accumulation.out"
_MOST_DRAWS = 2**24  # they are counted in float32, the only type that the API copies


class Models:
    """Running statistics and dropout's counter are frozen parameters that each step overwrites."""

    def __init__(self, step: Step) -> None:
        self._task = task = step.task
        backward = step.backward
        self._check()
        self.loss = task.unique("loss")
        self._loss, self._state, self._next = backward.loss, dict(task.state), backward.statistics
        arrays = {name: stored(task.model, name).astype(np.float32) for name in task.state}
        self._draws: dict[Tensor, Tensor] = {}
        with emitting(name="accumulate", internal=True):
            self._grads = {
                name: backward.grads[name] if name in backward.grads else zeros_like(x)
                for name, x in task.state.items()
                if name in task.parameters and name not in step.unreached
            }
            if any(task.draw in node.operands for node in topological([backward.loss])):
                arrays[task.draw_name] = np.zeros((), np.float32)
                self._count_draws()
        trained = {name: arrays.pop(name) for name in self._grads}
        self.checkpoint = Checkpoint(trained, arrays)

    def training(self) -> ir.Model:
        task = self._task
        gradients = {name: task.unique(name + _GRADIENT) for name in self._grads}
        following = {name: task.unique(f"{name}.next") for name in self._next}
        outputs = {self.loss: self._loss}
        outputs |= {gradients[name]: y for name, y in self._grads.items()}
        outputs |= {following[name]: y for name, y in self._next.items()}
        model, results = self._model(task.batch_inputs, outputs)

        graph = model.graph
        graph.opset_imports.setdefault(DOMAIN, 1)
        reset = _flag(RESET)
        for name, gradient in gradients.items():
            buffer = ir.val(name + BUFFER, DataType.FLOAT, task.shapes[name])
            graph.inputs.append(buffer)
            _accumulate(graph, name, buffer, results[gradient], reset)
        graph.inputs.append(reset)
        if following:
            inputs = {value.name or "": value for value in graph.inputs}
            always = _flag(Namer([*inputs, *results])("ortgrad_overwrite"))
            always.const_value = ir.tensor(np.array([True]), name=always.name)
            graph.register_initializer(always)
            for name, result in following.items():
                _accumulate(graph, name, inputs[name], results[result], always)
        return model

    def evaluation(self) -> ir.Model:
        """The model's own outputs stay inside it by name, for `export_model_for_inferencing`."""
        graph, _ = self._task.evaluation()
        predictions = self._task.prediction().outputs
        return self._model(graph.inputs, {**predictions, self.loss: graph.outputs[self.loss]})[0]

    def _model(
        self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> tuple[ir.Model, dict[str, ir.Value]]:
        """A model that computes all of `outputs` but gives only the loss, and their values."""
        task = self._task
        graph = Graph({name: inputs[name] for name in task.batch_inputs} | self._state, outputs)
        graph = replace(graph.rewritten(Rewriter(self._draws)), source=task.model.source)
        model = compile(graph, CompileOptions(task.target)).to_ir()
        if (opset := model.opset_imports[""]) > schemas.OPSET:
            raise OrtgradError(
                f"The model holds something that needs opset {opset}, and onnxruntime-training "
                f"stops at {schemas.OPSET}. Convert to the default format."
            )
        results = {value.name or "": value for value in model.graph.outputs}
        model.graph.outputs.clear()
        model.graph.outputs.append(results[self.loss])
        return model, results

    def _count_draws(self) -> None:
        """The cast is the counter's only reader, so it is read before it is overwritten."""
        task = self._task
        self._state[task.draw_name] = counter = placeholder(Spec(DataType.FLOAT, ()))
        draw = counter.cast(DataType.INT64)
        self._draws = {task.draw: draw, task.seed: constant(task.random_seed, DataType.INT64)}
        following = ((draw + 1) % _MOST_DRAWS).cast(DataType.FLOAT)
        self._next = {**self._next, task.draw_name: following}

    def _check(self) -> None:
        task = self._task
        if task.dtype != DataType.FLOAT:
            raise OrtgradError(
                "onnxruntime-training trains only float32 weights, and this model's are float64. "
                "Convert to the default format."
            )
        if task.half or task.loss_scale:
            raise OrtgradError(
                "onnxruntime-training's files cannot hold a step in mixed precision. Leave out "
                "precision, or convert to the default format."
            )
        for name in task.batch_inputs:
            if name.endswith((_GRADIENT, BUFFER, DONE)):
                raise OrtgradError(
                    f"onnxruntime-training would take the input {quoted(name)} for a gradient. "
                    "Give it another name."
                )


def _flag(name: str) -> ir.Value:
    return ir.val(name, DataType.BOOL, [1])


def _accumulate(
    graph: ir.Graph, name: str, buffer: ir.Value, value: ir.Value, overwrite: ir.Value
) -> None:
    """Add `value` into `buffer` or put it there, as soon as it is made, so that it dies early."""
    done = _flag(name + DONE)
    node = ir.Node(DOMAIN, ACCUMULATOR, [buffer, value, overwrite], outputs=[done], name=done.name)
    graph.insert_after(value.producer() or graph[-1], node)
    graph.outputs.append(done)
