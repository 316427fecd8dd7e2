"""Between a model's initializers and a checkpoint."""

import onnx
from onnx import numpy_helper

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.artifacts.ort_training.checkpoint import Checkpoint
from ortgrad.files import StrPath

Initializers = tuple[list[onnx.TensorProto], list[onnx.TensorProto]]
"""The trained ones, and the frozen ones."""


def save_checkpoint(
    parameters: Initializers, path_to_checkpoint: StrPath, nominal_checkpoint: bool = False
) -> None:
    """A nominal checkpoint holds the names alone."""
    trained, frozen = ({x.name: numpy_helper.to_array(x) for x in part} for part in parameters)
    Checkpoint(trained, frozen, is_nominal=nominal_checkpoint).save(path_to_checkpoint)


def load_checkpoint_to_model(path_to_checkpoint: StrPath, model: onnx.ModelProto) -> None:
    """Overwrite those of the model's initializers that the checkpoint holds."""
    weights = Checkpoint.load(path_to_checkpoint).weights
    shared = [x for x in model.graph.initializer if x.name in weights]
    if weights and not shared:
        raise OrtgradError(
            f"The model has none of the weights in {quoted(path_to_checkpoint)}. Give the model "
            "that it was made from."
        )
    for x in shared:
        if list(shape := weights[x.name].shape) != list(x.dims):
            raise OrtgradError(
                f"{quoted(x.name)} is {list(shape)} in the checkpoint and {list(x.dims)} in the "
                "model. Give the model that it was made from."
            )
    for x in shared:
        x.CopyFrom(numpy_helper.from_array(weights[x.name], x.name))
