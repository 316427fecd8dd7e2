"""Blocks whose result becomes the output of a whole model."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any, TypeVar

import onnx
import onnx_ir as ir

from gradient_builders.errors import OrtgradError
from ortgrad.compat.onnxblock.blocks import Block
from ortgrad.compat.onnxblock.checkpoint import Initializers
from ortgrad.compat.onnxblock.context import description
from ortgrad.compat.training_model import add_accumulators, differentiated
from ortgrad.graph.names import listing, select
from ortgrad.graph.read import read
from ortgrad.graph.save import inline
from ortgrad.graph.serde import from_proto
from ortgrad.graph.traversal import all_nodes, is_standard
from ortgrad.model.export import to_inference_mode

T = TypeVar("T")


class ForwardBlock(Block):
    """What `build` returns takes the place of the model's outputs."""

    _model: onnx.ModelProto | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        set_outputs(self.base, result)
        self._model = deepcopy(self.base)
        return result

    def to_model_proto(self) -> onnx.ModelProto:
        return _built(self._model, "model")


class TrainingBlock(Block):
    """Differentiates the first tensor that `build` returns, by whatever `requires_grad`."""

    def __init__(self) -> None:
        self._requires_grad: dict[str, bool] = {}
        self._parameters: Initializers | None = None
        self._models: tuple[onnx.ModelProto, onnx.ModelProto] | None = None

    def requires_grad(self, argument_name: str, value: bool = True) -> None:
        """Of an initializer or an input. With False, an initializer is a frozen parameter."""
        self._requires_grad[argument_name] = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        forward, choice = deepcopy(self.base), self._requires_grad
        set_outputs(forward, result)
        wrt, frozen = [n for n in choice if choice[n]], [n for n in choice if not choice[n]]
        self._parameters = lift_weights(forward.graph, wrt, frozen)
        in_order = [value.name for value in forward.graph.input if value.name in wrt]
        training = differentiated(read(forward), in_order)
        add_accumulators(training)
        self._models = inline(training), inline(evaluation_model(forward))
        self.base.CopyFrom(self._models[0])
        return result

    def parameters(self) -> Initializers:
        """The trained ones and the frozen ones."""
        return _built(self._parameters, "parameters")

    def to_model_proto(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The training model and the evaluation model."""
        return _built(self._models, "models")


def set_outputs(model: onnx.ModelProto, result: str | Sequence[str]) -> None:
    names = [result] if isinstance(result, str) else result
    outputs = [description(model, name) for name in dict.fromkeys(names)]
    model.graph.value_info.extend(model.graph.output)  # their types, for a later export
    del model.graph.output[:]
    model.graph.output.extend(outputs)


def lift_weights(
    graph: onnx.GraphProto, trained: Collection[str], frozen: Collection[str]
) -> Initializers:
    """The initializers among those names become the graph's last inputs."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in stored}
    named = [name for name in (*trained, *frozen) if name not in inputs]
    chosen = set(select(named, stored, "initializer of the model", globs_over=()))
    if both := sorted({*trained} & {*frozen}):
        raise OrtgradError(f"requires_grad and frozen_params both have {listing(both)}. Choose.")
    lifted = [x for name, x in stored.items() if name in chosen]
    described = [onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in lifted]
    for values, kept in (
        (graph.input, [*inputs.values(), *described]),
        (graph.initializer, [x for name, x in stored.items() if name not in chosen]),
    ):
        del values[:]
        values.extend(kept)
    return [x for x in lifted if x.name in trained], [x for x in lifted if x.name in frozen]


def evaluation_model(forward: onnx.ModelProto) -> ir.Model:
    """As in onnxruntime-training, Dropout's `training_mode` is left empty rather than cut off."""
    model = from_proto(forward)
    switched = [n for n in all_nodes(model) if is_standard(n, "Dropout") and len(n.inputs) > 2]
    to_inference_mode(model)
    for node in switched:
        node.resize_inputs(3)
    return model


def _built(part: T | None, what: str) -> T:
    if part is None:
        raise OrtgradError(
            f"The block has no {what} yet. Call it first, within `with onnxblock.base(model)`."
        )
    return part
