"""PyTorch's autograd as the reference for an exported file.

Exporters rename, transpose, stack and copy weights, so a file's weights are matched with the
module's by value. Think of the module's parameters as one flat vector: each weight in the file is
that vector at some array of positions.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import nn

Arrays = dict[str, np.ndarray]


class Twin:
    """A module and the file that was exported from it."""

    def __init__(self, module: nn.Module, model: onnx.ModelProto) -> None:
        self._module = module
        self._parameters = dict(module.named_parameters())
        flat = nn.utils.parameters_to_vector(module.parameters()).detach().numpy()
        self._size = flat.size
        own = self._split(np.arange(flat.size, dtype=np.int32))
        layouts = {flat[at].tobytes(): at for at in _layouts(module, own)}
        self.weights: Arrays = {
            name: at.reshape(value.shape)
            for name, value in _stored_tensors(model)
            if (at := layouts.get(value.tobytes())) is not None
        }
        """The positions of each tensor of the file that holds parameters."""
        self.padding_idx = {
            next(name for name, at in self.weights.items() if np.array_equal(at, own[key])): row
            for key, row in _padding_rows(module).items()
        }
        """By the file's names. Only the dynamo exporter records it."""

    def run(self, inputs: Mapping[str, np.ndarray]) -> torch.Tensor:
        """The module's first output."""
        output = self._module(*map(torch.from_numpy, inputs.values()))
        return output if isinstance(output, torch.Tensor) else output[0]

    def gradients(self, output: torch.Tensor, seed: np.ndarray) -> Arrays:
        """PyTorch's gradient for each parameter, by PyTorch's names."""
        found = torch.autograd.grad(output, self._parameters.values(), torch.from_numpy(seed))
        return {name: grad.numpy() for name, grad in zip(self._parameters, found, strict=True)}

    def collect(self, gradients: Mapping[str, np.ndarray]) -> Arrays:
        """The file's gradients under PyTorch's names and layouts. A tied matrix's copies add up."""
        flat = np.zeros(self._size, np.float32)
        for name, gradient in gradients.items():
            at = self.weights[name]
            if gradient.shape != at.shape:
                raise ValueError(f"{name} has shape {at.shape}, its gradient {gradient.shape}")
            flat[at] += gradient
        return self._split(flat)

    def spread(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """An array for each of PyTorch's parameters, under the file's names and layouts."""
        flat = np.concatenate([arrays[name].ravel() for name in self._parameters])
        return {name: flat[at] for name, at in self.weights.items()}

    def _split(self, flat: np.ndarray) -> Arrays:
        ends = np.cumsum([weight.numel() for weight in self._parameters.values()])
        parts = zip(self._parameters.items(), np.split(flat, ends[:-1]), strict=True)
        return {name: part.reshape(weight.shape) for (name, weight), part in parts}


def _padding_rows(module: nn.Module) -> dict[str, int]:
    names = {weight: name for name, weight in module.named_parameters()}
    tables = (layer for layer in module.modules() if isinstance(layer, nn.Embedding))
    return {names[t.weight]: t.padding_idx for t in tables if t.padding_idx is not None}


def _stored_tensors(model: onnx.ModelProto) -> Iterator[tuple[str, np.ndarray]]:
    for tensor in model.graph.initializer:
        yield tensor.name, numpy_helper.to_array(tensor)
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            yield node.output[0], numpy_helper.to_array(node.attribute[0].t)


def _layouts(module: nn.Module, own: Arrays) -> Iterator[np.ndarray]:
    """The positions of every tensor that an exporter may make of the parameters."""
    for at in own.values():
        yield at
        if at.ndim == 2:
            yield at.T
    for prefix, layer in module.named_modules():
        if isinstance(layer, nn.LSTM):
            suffixes = ["", "_reverse"] if layer.bidirectional else [""]
            for index in range(layer.num_layers):
                w, r, w_bias, r_bias = (
                    np.stack([_onnx_gates(own[f"{prefix}.{kind}_l{index}{s}"]) for s in suffixes])
                    for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
                )
                yield from (w, r, np.concatenate([w_bias, r_bias], axis=1))


def _onnx_gates(stacked: np.ndarray) -> np.ndarray:
    input_gate, forget, cell, output = np.split(stacked, 4)
    return np.concatenate([input_gate, output, forget, cell])
