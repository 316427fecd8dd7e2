"""Writing a step as the four files that onnxruntime-training's on-device API loads."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError
from ortgrad.artifacts.ort_training.checkpoint import Checkpoint, OptimizerProgress
from ortgrad.artifacts.ort_training.models import Models
from ortgrad.artifacts.ort_training.optimizer import equivalent_model
from ortgrad.folders import Destination
from ortgrad.graph.save import data_in, save
from ortgrad.graph.serde import from_proto
from ortgrad.step.step import Step

logger = logging.getLogger("ortgrad")

FILES = ("training_model.onnx", "eval_model.onnx", "checkpoint", "optimizer_model.onnx")


def write_artifacts(step: Step, folder: Path) -> dict[str, Any]:
    """Returns the names that an app needs."""
    update, models = from_proto(equivalent_model(step.optimizer)), Models(step)
    training, evaluation, checkpoint, optimizer = names = [Path(name) for name in FILES]
    built = {training: models.training(), evaluation: models.evaluation(), optimizer: update}
    kept = [checkpoint] if _was_trained(folder / checkpoint, models.checkpoint) else []
    with Destination(folder, names, data_in(folder, names), kept).replacing() as staged:
        models.checkpoint.save(staged / checkpoint)
        for name, model in built.items():
            save(model, staged / name)
    if (rate := step.optimizer.lr) != OptimizerProgress.initial_lr:
        logger.warning(
            "These files cannot hold a learning rate, and onnxruntime-training starts at %g. "
            "Have the app call set_learning_rate(%g).",
            OptimizerProgress.initial_lr,
            rate,
        )
    return {
        "inputs": list(step.task.model.inputs),
        "targets": list(step.task.targets),
        "loss": models.loss,
        "weights": list(step.task.state),
    }


def _was_trained(path: Path, initial: Checkpoint) -> bool:
    """Whether the file may hold training, which an app saves over the checkpoint that it loaded."""
    try:
        stored = Checkpoint.load(path).trained
    except OrtgradError:
        return path.is_file()
    return not all(np.array_equal(x, initial.weights.get(name, x)) for name, x in stored.items())
