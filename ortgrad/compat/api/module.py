"""`Module`, which runs a model on a batch and the checkpoint's weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import Array, dims
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.artifacts.ort_training.models import ACCUMULATOR, DONE
from ortgrad.autodiff.grad import gradient_node
from ortgrad.autodiff.prepare import runnable
from ortgrad.compat.api.state import CheckpointState, Parameters, check_loaded
from ortgrad.compat.training_model import NEXT, differentiated, remove_accumulators
from ortgrad.files import StrPath, as_paths
from ortgrad.function import passes
from ortgrad.function.feeds import conformed
from ortgrad.graph.names import listing, select
from ortgrad.graph.normalize import load
from ortgrad.graph.read import read
from ortgrad.graph.save import inline, save
from ortgrad.graph.serde import from_proto
from ortgrad.guard import guarding
from ortgrad.runtime import Buffer, SessionOptions, choose_device
from ortgrad.runtime.ort_values import as_ort_value, is_ort_value


class Module:
    """Call it with the model's inputs and then the targets. Gradients add up from call to call.

    Of `session_options`, only `intra_op_num_threads` is read. Libraries that were registered
    there cannot be found, so name them in `custom_ops`.
    """

    def __init__(
        self,
        train_model_uri: StrPath,
        state: CheckpointState,
        eval_model_uri: StrPath | None = None,
        device: str = "cpu",
        session_options: Any = None,
        *,
        custom_ops: Iterable[StrPath] = (),
    ) -> None:
        self.training, self.state, self._resets = True, state, False
        threads = getattr(session_options, "intra_op_num_threads", 0) or None
        self._options = SessionOptions(choose_device(device), threads, as_paths(custom_ops))
        self._train = _Model(train_model_uri, state, self._options, training=True)
        self._eval_model_uri = eval_model_uri
        if state.checkpoint.is_nominal:
            self._allocate()
        else:
            self._zero_gradients()

    def __call__(self, *user_inputs: Any) -> Any:
        """Arrays give arrays, and `OrtValue`s give those."""
        check_loaded(self.state.checkpoint)
        model, weights = self._model, self.state.checkpoint.weights
        if len(user_inputs) != len(model.inputs):
            raise OrtgradError(
                f"The module was given {len(user_inputs)} inputs. Give {listing(model.inputs)}."
            )
        arrays = [x.numpy() if is_ort_value(x) else x for x in user_inputs]
        outputs = model.run(dict(zip(model.inputs, arrays, strict=True)) | weights)
        if self.training:
            self._accumulate(outputs)
            for name, weight in weights.items():
                if name + NEXT in outputs:
                    weight[...] = outputs[name + NEXT]
        results = [outputs[name] for name in model.outputs]
        if user_inputs and all(map(is_ort_value, user_inputs)):
            results = [as_ort_value(y, self._options.device) for y in results]
        return results[0] if len(results) == 1 else tuple(results)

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
        return sum(weight.size for weight in self._weights(trainable_only))

    def get_contiguous_parameters(self, trainable_only: bool = False) -> Flat:
        check_loaded(self.state.checkpoint)
        parts = [weight.ravel() for weight in self._weights(trainable_only)]
        return np.concatenate(parts or [np.empty(0)], dtype=np.float32).view(Flat)

    def copy_buffer_to_parameters(self, buffer: Any, trainable_only: bool = True) -> None:
        checkpoint = self.state.checkpoint
        if trainable_only and checkpoint.frozen:
            check_loaded(checkpoint)
        flat = np.ravel(buffer.numpy() if hasattr(buffer, "numpy") else buffer)
        if flat.size != (size := self.get_parameters_size(trainable_only)):
            raise OrtgradError(
                f"The buffer has {flat.size} elements, not {size}. Check trainable_only."
            )
        for weight in self._weights(trainable_only):
            part, flat = np.split(flat, [weight.size])
            weight[...] = part.reshape(weight.shape)
        if checkpoint.is_nominal:
            checkpoint.is_nominal = False
            self._zero_gradients()

    def export_model_for_inferencing(
        self, inference_model_uri: StrPath, graph_output_names: Sequence[str]
    ) -> None:
        """Write the evaluation model up to those tensors, with the present weights inside."""
        check_loaded(self.state.checkpoint)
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

    def _weights(self, trainable_only: bool) -> list[Array]:
        checkpoint = self.state.checkpoint
        weights = checkpoint.trained if trainable_only else checkpoint.weights
        return [weights[name] for name in self._train.weights if name in weights]

    def _allocate(self) -> None:
        """A nominal checkpoint does not know its weights' shapes, but the model does."""
        checkpoint, inputs = self.state.checkpoint, self._train.graph.inputs
        for weights in (checkpoint.trained, checkpoint.frozen):
            for name, weight in weights.items():
                weights[name] = np.zeros(dims.static(inputs[name].shape) or (), weight.dtype)
        self.state.parameters = Parameters(checkpoint)

    def _zero_gradients(self) -> None:
        for _, parameter in self.state.parameters:
            if parameter.requires_grad:
                parameter.grad = np.zeros_like(parameter.data)

    def _accumulate(self, outputs: dict[str, Array]) -> None:
        for name, parameter in self.state.parameters:
            if parameter.grad is not None:
                if self._resets:
                    parameter.grad[...] = 0
                parameter.grad += outputs[name + DONE]
        self._resets = False


class Flat(np.ndarray[Any, Any]):
    """An array that also answers as the runtime's `OrtValue` does."""

    def numpy(self) -> Array:
        return np.asarray(self)


class _Model:
    """A file's model. For `training`, it also gives the gradients and the next statistics."""

    def __init__(
        self,
        path: StrPath,
        state: CheckpointState,
        options: SessionOptions,
        training: bool = False,
    ) -> None:
        with guarding(state.guard):
            self.path, model = path, read(path)
        if any(node.op_type == ACCUMULATOR for node in model.graph):
            raise OrtgradError(
                f"{quoted(path)} runs only in onnxruntime-training. Make it again with "
                "ortgrad.compat.artifacts. The checkpoint can stay."
            )
        has_gradients = remove_accumulators(model)
        weights, trained = state.checkpoint.weights, state.checkpoint.trained
        names = [value.name or "" for value in model.graph.inputs]
        outputs = [value.name or "" for value in model.graph.outputs]
        missing = [name for name in weights if name not in names]
        missing += [name for name in trained if has_gradients and name + DONE not in outputs]
        if missing:
            raise OrtgradError(
                f"The checkpoint has {listing(missing)}, which {quoted(path)} does not take in "
                "the same way. Use files that were generated together."
            )
        self.weights = [name for name in names if name in weights]
        self.inputs = [name for name in names if name not in weights]
        self.outputs = [name for name in outputs if not name.endswith((DONE, NEXT))]
        if training and not has_gradients:
            model = differentiated(model, list(trained), options.device.kind)
        self.graph = load(model, differentiate=gradient_node)
        self._program = passes.LazySession(runnable(self.graph, RuleBook()), options)

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        outputs = self._program(conformed(feeds, self.graph.inputs))
        return {
            name: y.numpy(copy=name in feeds) if isinstance(y, Buffer) else y
            for name, y in outputs.items()
        }
