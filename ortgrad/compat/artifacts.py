"""`generate_artifacts`. Its training model is the forward pass, which `Module` differentiates."""

import os
from collections.abc import Sequence
from enum import Enum
from pathlib import Path

import onnx

import ortgrad
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.compat import onnxblock
from ortgrad.compat.onnxblock.context import building_on
from ortgrad.compat.onnxblock.models import evaluation_model, lift_weights, set_outputs
from ortgrad.files import StrPath
from ortgrad.folders import Destination
from ortgrad.graph.read import ModelLike, read
from ortgrad.graph.save import data_in, inline, save
from ortgrad.graph.serde import from_proto
from ortgrad.guard import guarding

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
    if ort_format:
        raise OrtgradError(
            "ortgrad.compat has no ort_format. For onnxruntime-training's own runtime, use "
            "`ortgrad convert --format ort-training`."
        )
    if custom_op_library:
        onnxblock.custom_op_library(custom_op_library)
    if isinstance(optimizer, OptimType):
        optimizer = getattr(onnxblock.optim, optimizer.name)()
    if not isinstance(optimizer, onnxblock.optim.AdamW | onnxblock.optim.SGD | None):
        raise OrtgradError("The optimizer must be an OptimType, or one of onnxblock.optim.")
    forward = inline(read(model))
    _add_loss(forward, loss, loss_input_names, additional_output_names or ())
    parameters = lift_weights(forward.graph, requires_grad or (), frozen_params or ())
    if requires_grad:  # What has no gradient is refused now, not on the device.
        ortgrad.gradient_graph(forward, forward.graph.output[0].name, requires_grad)

    folder = Path(os.fsdecode(artifact_directory or "."))
    models = {"training": from_proto(forward), "eval": evaluation_model(forward)}
    models |= {"optimizer": from_proto(optimizer.to_model_proto())} if optimizer else {}
    files = {Path(f"{prefix}{name}_model.onnx"): built for name, built in models.items()}
    checkpoints = {Path(f"{prefix}checkpoint"): False}
    checkpoints |= {Path(f"{prefix}nominal_checkpoint"): True} if nominal_checkpoint else {}
    with Destination(folder, [*files, *checkpoints], data_in(folder, files)).replacing() as staged:
        for name, built in files.items():
            save(built, staged / name)
        for name, is_nominal in checkpoints.items():
            onnxblock.save_checkpoint(parameters, staged / name, is_nominal)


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
    set_outputs(model, [*([result] if isinstance(result, str) else result), *extra])
