"""Writing a step as the four files that onnxruntime-training's on-device API loads."""

import logging
from pathlib import Path
from typing import Any

from ortgrad.artifacts.ort_training.checkpoint import OptimizerProgress
from ortgrad.artifacts.ort_training.models import Models
from ortgrad.artifacts.ort_training.optimizer import equivalent_model
from ortgrad.graph.save import save
from ortgrad.graph.serde import from_proto
from ortgrad.step.step import Step

logger = logging.getLogger("ortgrad")

FILES = ("training_model.onnx", "eval_model.onnx", "checkpoint", "optimizer_model.onnx")


def write_artifacts(
    step: Step, training: Path, evaluation: Path, checkpoint: Path, optimizer: Path
) -> dict[str, Any]:
    """Returns the names that an app needs."""
    update, models = from_proto(equivalent_model(step.optimizer)), Models(step)
    built = {training: models.training(), evaluation: models.evaluation(), optimizer: update}
    models.checkpoint.save(checkpoint)
    for path, model in built.items():
        save(model, path)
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
