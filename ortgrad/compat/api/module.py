"""`Module`, as an `ortgrad.Function` of the batch and the checkpoint's weights."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

import ortgrad
from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.compat.api.state import CheckpointState, Parameter
from ortgrad.files import StrPath
from ortgrad.graph.names import listing, select
from ortgrad.graph.read import read
from ortgrad.graph.save import inline, save
from ortgrad.graph.serde import from_proto
from ortgrad.graph.surgery import is_standard
from ortgrad.guard import guarding
from ortgrad.ort_training.models import ACCUMULATOR


class Module:
    """Call it with the model's inputs and then the targets. Gradients add up from call to call.

    Of `session_options`, only `intra_op_num_threads` is read.
    """

    def __init__(
        self,
        train_model_uri: StrPath,
        state: CheckpointState,
        eval_model_uri: StrPath | None = None,
        device: str = "cpu",
        session_options: Any = None,
    ) -> None:
        self.training, self.state, self._resets = True, state, False
        threads = getattr(session_options, "intra_op_num_threads", 0) or None
        self._options: dict[str, Any] = {"device": device, "threads": threads}
        self._train = _Model(train_model_uri, state, self._options)
        self._eval_model_uri = eval_model_uri
        self._trained = [parameter for _, parameter in state.parameters if parameter.requires_grad]
        for parameter in self._trained:
            parameter.grad = np.zeros_like(parameter.data)

    def __call__(self, *user_inputs: Any) -> Array | tuple[Array, ...]:
        model, weights = self._model, self.state.checkpoint.weights
        if len(user_inputs) != len(model.inputs):
            raise OrtgradError(
                f"The module was given {len(user_inputs)} inputs. Give {listing(model.inputs)}."
            )
        feeds = dict(zip(model.inputs, user_inputs, strict=True)) | weights
        if self.training:
            outputs, backward = model.function.vjp(feeds)
            loss = model.outputs[0]
            self._accumulate(backward({loss: np.ones_like(outputs[loss])}))
            for name, following in model.statistics.items():
                weights[name][...] = outputs[following]
        else:
            outputs = model.function(feeds)
        results = tuple(outputs[name] for name in model.outputs)
        return results[0] if len(results) == 1 else results

    def train(self, mode: bool = True) -> Module:
        self.training = mode
        return self

    def eval(self) -> Module:
        return self.train(False)

    def lazy_reset_grad(self) -> None:
        """The next gradients take the place of the present ones."""
        self._resets = True

    def input_names(self) -> list[str]:
        return list(self._model.inputs)

    def output_names(self) -> list[str]:
        return list(self._model.outputs)

    def get_parameters_size(self, trainable_only: bool = True) -> int:
        return sum(parameter.data.size for parameter in self._parameters(trainable_only))

    def get_contiguous_parameters(self, trainable_only: bool = False) -> Flat:
        parts = [parameter.data.ravel() for parameter in self._parameters(trainable_only)]
        return np.concatenate(parts, dtype=np.float32).view(Flat)

    def copy_buffer_to_parameters(self, buffer: Any, trainable_only: bool = True) -> None:
        flat = np.ravel(buffer.numpy() if hasattr(buffer, "numpy") else buffer)
        if flat.size != (size := self.get_parameters_size(trainable_only)):
            raise OrtgradError(
                f"The buffer has {flat.size} elements, not {size}. Check trainable_only."
            )
        for parameter in self._parameters(trainable_only):
            part, flat = np.split(flat, [parameter.data.size])
            parameter.data = part.reshape(parameter.data.shape)

    def export_model_for_inferencing(
        self, inference_model_uri: StrPath, graph_output_names: Sequence[str]
    ) -> None:
        """Write the evaluation model up to those tensors, with the present weights inside."""
        model = from_proto(onnx.shape_inference.infer_shapes(inline(read(self._eval.path))))
        graph, weights = model.graph, self.state.checkpoint.weights
        values = {value.name or "": value for node in graph for value in node.outputs}
        names = select(graph_output_names, values, "tensor of the model", globs_over=())
        graph.outputs.clear()
        graph.outputs.extend(values[name] for name in names)
        RemoveUnusedNodesPass()(model)
        for value in list(graph.inputs):
            if value.name in weights or not value.uses():
                graph.inputs.remove(value)
            if value.name in weights and value.uses():
                value.const_value = ir.tensor(weights[value.name], name=value.name)
                graph.register_initializer(value)
        with guarding(self.state.guard):
            save(model, inference_model_uri)

    @property
    def _model(self) -> _Model:
        return self._train if self.training else self._eval

    @cached_property
    def _eval(self) -> _Model:
        if self._eval_model_uri is None:
            raise OrtgradError("This module has no evaluation model. Give it eval_model_uri.")
        return _Model(self._eval_model_uri, self.state, self._options)

    def _parameters(self, trainable_only: bool) -> list[Parameter]:
        parameters = (self.state.parameters[name] for name in self._train.weights)
        return [p for p in parameters if p.requires_grad or not trainable_only]

    def _accumulate(self, gradients: dict[str, Array | None]) -> None:
        for parameter in self._trained:
            assert parameter.grad is not None
            if self._resets:
                parameter.grad[...] = 0
            if (gradient := gradients[parameter.name]) is not None:
                parameter.grad += gradient
        self._resets = False


class Flat(np.ndarray[Any, Any]):
    """An array that also answers as the runtime's `OrtValue` does."""

    def numpy(self) -> Array:
        return np.asarray(self)


class _Model:
    """`statistics` names, for each running statistic, the hidden output of its next value."""

    def __init__(self, path: StrPath, state: CheckpointState, options: dict[str, Any]) -> None:
        with guarding(state.guard):
            self.path, model = path, read(path)
        graph, names = model.graph, [value.name or "" for value in model.graph.inputs]
        if any(node.op_type == ACCUMULATOR for node in graph):
            raise OrtgradError(
                f"{quoted(path)} runs only in onnxruntime-training. Make it again with "
                "ortgrad.compat.artifacts. The checkpoint can stay."
            )
        if missing := [name for name, _ in state.parameters if name not in names]:
            raise OrtgradError(
                f"The checkpoint has {listing(missing)}, which {quoted(path)} does not take. "
                "Use files that were generated together."
            )
        self.weights = [name for name in names if name in state.parameters]
        self.inputs = [name for name in names if name not in state.parameters]
        self.outputs = [value.name or "" for value in graph.outputs]
        self.statistics: dict[str, str] = {}
        for node in graph:
            if is_standard(node, "BatchNormalization"):
                for now, following in zip(node.inputs[3:], node.outputs[1:], strict=False):
                    if now and now.name in self.weights and following.name:
                        self.statistics[now.name] = following.name
                        graph.outputs.append(following)
        trained = list(state.checkpoint.trained)
        self.function = ortgrad.Function(model, trained, materialize_grads=False, **options)
