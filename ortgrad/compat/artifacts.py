"""`generate_artifacts`. Its training model is the forward pass, which `Module` differentiates."""

import os
from collections.abc import Sequence
from enum import Enum
from pathlib import Path

import onnx

import ortgrad
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.compat import onnxblock
from ortgrad.compat.onnxblock.blocks import building_on, description
from ortgrad.files import StrPath
from ortgrad.graph.export import to_inference_mode
from ortgrad.graph.names import listing, select
from ortgrad.graph.read import ModelLike, read
from ortgrad.graph.save import inline, save
from ortgrad.graph.serde import from_proto
from ortgrad.guard import guarding
from ortgrad.ort_training.checkpoint import Checkpoint

__all__ = ["LossType", "OptimType", "generate_artifacts"]


class LossType(Enum):
    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


class OptimType(Enum):
    AdamW = 1
    SGD = 2


@guarding()
def generate_artifacts(
    model: ModelLike,
    requires_grad: Sequence[str] | None = None,
    frozen_params: Sequence[str] | None = None,
    loss: LossType | onnxblock.Block | None = None,
    optimizer: OptimType | onnxblock.optim.AdamW | onnxblock.optim.SGD | None = None,
    artifact_directory: StrPath | bytes | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: StrPath | None = None,
    additional_output_names: Sequence[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Sequence[str] | None = None,
) -> None:
    """Write `training_model.onnx`, `eval_model.onnx`, `optimizer_model.onnx` and `checkpoint`.

    Without `loss`, the model's first output is the loss. Without `optimizer`, its file is left out.
    """
    if ort_format or nominal_checkpoint or custom_op_library:
        raise OrtgradError(
            "ortgrad.compat has no ort_format, nominal_checkpoint or custom_op_library. Leave "
            "them out, or use ortgrad.Trainer, which takes custom_ops."
        )
    if isinstance(optimizer, OptimType):
        optimizer = getattr(onnxblock.optim, optimizer.name)()
    if not isinstance(optimizer, onnxblock.optim.AdamW | onnxblock.optim.SGD | None):
        raise OrtgradError("The optimizer must be an OptimType, or one of onnxblock.optim.")
    forward = inline(read(model))
    _add_loss(forward, loss, loss_input_names, additional_output_names or ())
    checkpoint = _lift_weights(forward.graph, requires_grad or (), frozen_params or ())
    # What has no gradient is refused now, not on the device.
    ortgrad.gradient_graph(forward, forward.graph.output[0].name, list(checkpoint.trained))

    folder = Path(os.fsdecode(artifact_directory or "."))
    save(from_proto(forward), folder / f"{prefix}training_model.onnx")
    save(to_inference_mode(from_proto(forward)), folder / f"{prefix}eval_model.onnx")
    checkpoint.save(folder / f"{prefix}checkpoint")
    if optimizer:
        save(from_proto(optimizer.to_model_proto()), folder / f"{prefix}optimizer_model.onnx")


def _add_loss(
    model: onnx.ModelProto, loss: object, inputs: Sequence[str] | None, extra: Sequence[str]
) -> None:
    if isinstance(loss, LossType):
        loss = getattr(onnxblock.loss, loss.name)()
    loss = onnxblock.blocks.PassThrough() if loss is None else loss
    if not isinstance(loss, onnxblock.Block):
        raise OrtgradError(f"The loss is {quoted(loss)}. Give a LossType or an onnxblock.Block.")
    with building_on(model):
        result = loss(*(inputs or [output.name for output in model.graph.output]))
    names = [result] if isinstance(result, str) else result
    outputs = [description(model, name) for name in dict.fromkeys([*names, *extra])]
    model.graph.value_info.extend(model.graph.output)  # their types, for a later export
    del model.graph.output[:]
    model.graph.output.extend(outputs)


def _lift_weights(
    graph: onnx.GraphProto, trained: Sequence[str], frozen: Sequence[str]
) -> Checkpoint:
    """Those initializers become the graph's last inputs, and their values the checkpoint."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    lifted = set(select([*trained, *frozen], stored, "initializer of the model", globs_over=()))
    if not trained:
        raise OrtgradError("There is nothing to train. Name some initializers in requires_grad.")
    if both := sorted({*trained} & {*frozen}):
        raise OrtgradError(f"requires_grad and frozen_params both have {listing(both)}. Choose.")
    arrays = {n: onnx.numpy_helper.to_array(x) for n, x in stored.items() if n in lifted}
    inputs = [value for value in graph.input if value.name not in stored]
    inputs += [
        onnx.helper.make_tensor_value_info(name, stored[name].data_type, x.shape)
        for name, x in arrays.items()
    ]
    for values, kept in (
        (graph.input, inputs),
        (graph.initializer, [x for name, x in stored.items() if name not in lifted]),
    ):
        del values[:]
        values.extend(kept)
    return Checkpoint(
        trained={name: x for name, x in arrays.items() if name in trained},
        frozen={name: x for name, x in arrays.items() if name in frozen},
    )
