"""A script as users of onnxruntime-training write them: python old_script.py MODEL.onnx FOLDER

It prints what it saw as JSON. The test runs it as it is, and with its imports changed.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.training import artifacts, onnxblock
from onnxruntime.training.api import CheckpointState, LinearLRScheduler, Module, Optimizer

blocks, LossType, OptimType = onnxblock.blocks, artifacts.LossType, artifacts.OptimType


class Blend(onnxblock.Block):
    def __init__(self):
        super().__init__()
        self.squared, self.absolute = onnxblock.loss.MSELoss("sum"), onnxblock.loss.L1Loss()

    def build(self, logits):
        squared = self.squared(logits)
        scaled = blocks.Div()(blocks.Mul()(logits, logits), blocks.Constant(0.3)())
        absolute = self.absolute(scaled)
        penalty = blocks.Pow(2.0)(
            blocks.Abs()(blocks.Neg()(blocks.Log()(blocks.Sigmoid()(logits))))
        )
        return blocks.Sub()(blocks.Add()(squared, blocks.ReduceMean(False)(penalty)), absolute)


def load(folder, checkpoint):
    state = CheckpointState.load_checkpoint(folder / checkpoint)
    module = Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    return state, module, Optimizer(folder / "optimizer_model.onnx", module)


def train(folder, loss, optimizer_type):
    folder.mkdir(parents=True)
    artifacts.generate_artifacts(
        onnx.load(sys.argv[1]),
        requires_grad=["fc1.weight", "fc2.weight", "fc2.bias"],
        frozen_params=["fc1.bias"],
        loss=loss,
        optimizer=optimizer_type,
        artifact_directory=folder,
        additional_output_names=["logits"],
    )
    rng = np.random.default_rng(0)

    def batch():
        x, labels = rng.standard_normal((8, 64), np.float32), rng.integers(10, size=8)
        one_hot = np.eye(10, dtype=np.float32)[labels]
        return x, labels if loss == LossType.CrossEntropyLoss else one_hot

    state, module, optimizer = load(folder, "checkpoint")
    losses, rates = [], [optimizer.get_learning_rate()]
    counts = (3, 8) if loss == LossType.MSELoss else (12, 3)
    scheduler = LinearLRScheduler(optimizer, *counts, 0.02)
    for step in range(20):
        losses.append(module(*batch())[0].item())
        if step % 2:
            rates.append(optimizer.get_learning_rate())
            optimizer.step()
            scheduler.step()
            module.lazy_reset_grad()
    state.properties["epoch"], state.properties["note"] = 3, "warm"
    state.properties["best"] = 0.25
    CheckpointState.save_checkpoint(state, folder / "saved", include_optimizer_state=True)

    state, module, optimizer = load(folder, "saved")
    rates.append(optimizer.get_learning_rate())
    optimizer.set_learning_rate(0.01)
    for _ in range(3):
        losses.append(module(*batch())[0].item())
        optimizer.step()
        module.lazy_reset_grad()
    losses.append(module.eval()(*batch())[0].item())
    module.export_model_for_inferencing(folder / "inference.onnx", ["logits"])
    return {
        "losses": losses,
        "rates": rates,
        "weights": module.get_contiguous_parameters().numpy().tolist(),
        "gradient": state.parameters["fc2.bias"].grad.tolist(),
        "facts": [
            module.input_names(),
            module.get_parameters_size(),
            sorted(state.properties),
            sorted((name, parameter.requires_grad) for name, parameter in state.parameters),
        ],
    }


clipping = onnxblock.optim.ClipGradNorm(0.1)
runs = {
    "cross_entropy": (LossType.CrossEntropyLoss, OptimType.AdamW),
    "mse": (LossType.MSELoss, OptimType.SGD),
    "l1": (LossType.L1Loss, onnxblock.optim.SGD(clipping)),
    "bce": (LossType.BCEWithLogitsLoss, onnxblock.optim.AdamW(False, (0.8, 0.9), 1e-3, 0.5)),
    "custom": (Blend(), onnxblock.optim.AdamW(weight_decay=0.1, clip_grad=clipping)),
}
print(json.dumps({name: train(Path(sys.argv[2], name), *run) for name, run in runs.items()}))
