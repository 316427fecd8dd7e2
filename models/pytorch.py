"""Giving a PyTorch network its weights, and exporting it."""

import warnings
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from torch import nn

from models.architecture import Architecture, Exporter


def with_fresh_weights(factory: Callable[[], nn.Module]) -> nn.Module:
    """A seeded network with noise on its weights and statistics.

    Without it, exporters merge the weights that start equal, such as every LayerNorm's scale.
    """
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        module = factory().requires_grad_()
        for weight in module.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.02)
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.5, 1.5)
    return module


def export(architecture: Architecture, path: Path, exporter: Exporter, opset: int | None) -> None:
    """Write the network as a user would, with its batch and length dynamic."""
    module = architecture.module()
    example = tuple(map(torch.from_numpy, architecture.inputs(batch=3, length=5).values()))
    dynamic = {
        i.name: {axis: size for axis, size in enumerate(i.shape) if isinstance(size, str)}
        for i in architecture.signature
    }
    common = {"input_names": list(dynamic), "output_names": ["logits"], "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":
            shapes = torch.export.ShapesCollection()
            for tensor, axes in zip(example, dynamic.values(), strict=True):
                shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
            program = torch.onnx.export(
                module,
                example,
                dynamic_shapes=shapes.dynamic_shapes(module, example),
                optimize=architecture.optimize,
                verbose=False,
                **common,
            )
            onnx.save(program.model_proto, path)
        else:
            torch.onnx.export(
                module,
                example,
                str(path),
                dynamo=False,
                dynamic_axes=dynamic,
                do_constant_folding=architecture.optimize,
                training=torch.onnx.TrainingMode.PRESERVE,
                **common,
            )
    if architecture.training:
        _restore_statistics(path, architecture.module())


def _restore_statistics(path: Path, untouched: nn.Module) -> None:
    """Tracing runs the network, so the file has statistics that have already moved one step."""
    model = onnx.load(path)
    buffers = dict(untouched.named_buffers())
    for tensor in model.graph.initializer:
        if tensor.name in buffers:
            tensor.CopyFrom(onnx.numpy_helper.from_array(buffers[tensor.name].numpy(), tensor.name))
    onnx.save(model, path)
