"""What PyTorch's exporters lose, and the manual's remedy for each, against the module itself."""

import io
import itertools
import json
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import ortgrad
from models.pytorch import with_fresh_weights
from ortgrad.graph.normalize import load
from ortgrad.model.notes import exporter_notes
from ortgrad.model.parameters import find_parameters
from tests.graphs import normal

pytestmark = pytest.mark.slow

IMAGES, IDS = normal(4, 1, 4, 4), np.array([[3, 1, 1], [0, 1, 2], [4, 4, 1], [2, 3, 0]])
BOTH = pytest.mark.parametrize("dynamo", [False, True])


def exported(module, x, dynamo, optimize=True):
    file, options = io.BytesIO(), {"input_names": ["x"], "dynamo": dynamo, "verbose": False}
    example = (torch.from_numpy(x),)
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(module, example, optimize=optimize, **options).model_proto
        torch.onnx.export(module, example, file, do_constant_folding=optimize, **options)
    return onnx.load_from_string(file.getvalue())


def assert_trains_as(module, model, x, path, **options):
    """Three steps of SGD move every weight and statistic as they do in PyTorch."""
    target = normal(4, 3)
    optimizer = torch.optim.SGD(module.train().parameters(), lr=0.1)
    with ortgrad.Trainer(model, "mse", ortgrad.optim.SGD(lr=0.1), threads=1, **options) as trainer:
        for _ in range(3):
            trainer.step((x, target))
            optimizer.zero_grad()
            nn.functional.mse_loss(module(torch.from_numpy(x)), torch.from_numpy(target)).backward()
            optimizer.step()
        trainer.export(path / "trained.onnx")
    stored = {tensor.name: tensor for tensor in onnx.load(path / "trained.onnx").graph.initializer}
    for name, expected in module.state_dict().items():
        if expected.is_floating_point():
            found = onnx.numpy_helper.to_array(stored[name])
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=name)


def normalized():
    norm = nn.BatchNorm2d(2, momentum=0.3)
    return nn.Sequential(nn.Conv2d(1, 2, 3), norm, nn.Flatten(), nn.Linear(8, 3))


@BOTH
def test_a_folded_batch_norm_is_noted_and_the_remedy_brings_it_back(dynamo, tmp_path):
    module = with_fresh_weights(normalized).train(dynamo)  # which does not stop that exporter
    (note,) = exporter_notes(load(exported(module, IMAGES, dynamo)))
    assert "folded BatchNorm" in note

    model = exported(module, IMAGES, dynamo, optimize=False)

    assert not exporter_notes(load(model))
    assert_trains_as(module, model, IMAGES, tmp_path, batch_norm="auto" if dynamo else "update")


class Detaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 3)

    def forward(self, x):
        h = self.layer(x.flatten(1))
        return h.tanh() - h.detach().neg().neg()


@BOTH
def test_a_detach_is_read_from_the_file_or_given_as_stop(dynamo, tmp_path):
    module = with_fresh_weights(Detaching)
    model = exported(module, IMAGES, dynamo, optimize=False)
    assert_trains_as(module, model, IMAGES, tmp_path, stop=() if dynamo else "/Neg_1_output_0")


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.other = nn.Embedding(5, 3, padding_idx=-4), nn.Embedding(5, 3)

    def forward(self, x):
        return (self.words(x) * self.other(x)).sum(1)


@BOTH
def test_padding_idx_is_read_from_the_file_or_given(dynamo, tmp_path):
    module = with_fresh_weights(Padded)
    given = None if dynamo else {"words.weight": 1}
    assert_trains_as(module, exported(module, IDS, dynamo), IDS, tmp_path, padding_idx=given)


class FrozenNorm(nn.Module):
    def __init__(self, fresh):
        super().__init__()
        for name, start in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            self.register_buffer(name, start + torch.rand(2) * (not fresh))

    def forward(self, x):
        weight, bias, mean, variance = (buffer.reshape(1, -1, 1, 1) for buffer in self.buffers())
        scale = weight * (variance + 1e-5).rsqrt()
        shift = bias - mean * scale
        return x * scale + shift


class LearnedAffine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.rand(2)), nn.Parameter(torch.rand(2))

    def forward(self, x):
        return x * self.weight.reshape(1, -1, 1, 1) + self.bias.reshape(1, -1, 1, 1)


@pytest.mark.parametrize(
    ("dynamo", "optimize", "fresh"),
    [*itertools.product([False], [False, True], [False, True]), (True, True, False)],
)
def test_a_frozen_batch_norm_has_no_parameters(dynamo, optimize, fresh):
    def network():
        layers = FrozenNorm(fresh), FrozenNorm(fresh), LearnedAffine()
        return nn.Sequential(*(x for after in layers for x in (nn.Conv2d(2, 2, 1), after)))

    module = with_fresh_weights(network).eval()
    graph = load(exported(module, normal(1, 2, 3, 3), dynamo, optimize))

    found = [graph.weights[name].data.numpy().ravel().tolist() for name in find_parameters(graph)]
    assert sorted(found) == sorted(weight.flatten().tolist() for weight in module.parameters())


def test_a_checkpoint_that_trained_those_constants_says_what_to_pass(tmp_path):
    module = with_fresh_weights(lambda: nn.Sequential(nn.Conv2d(1, 2, 1), FrozenNorm(False)))
    model, path = exported(module, IMAGES, dynamo=False), tmp_path / "checkpoint"
    with ortgrad.Trainer(model, "mse", train=[x.name for x in model.graph.initializer]) as before:
        before.step((IMAGES, normal(4, 2, 4, 4)))
        before.save_checkpoint(path)
        expected = dict(before.parameters)

    told = ortgrad.Trainer(model, "mse", train="*")  # without `train`, it follows the checkpoint
    with told, pytest.raises(ortgrad.OrtgradError) as refusal:
        told.load_checkpoint(path)

    train = json.loads(re.search(r"train=(\[.*\])", str(refusal.value))[1])
    with ortgrad.Trainer(model, "mse", train=train) as after:
        after.load_checkpoint(path)
        np.testing.assert_equal(dict(after.parameters), expected)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(5, 3, mode=m) for m in ("mean", "sum", "max"))

    def forward(self, x):
        return sum(bag(x) for bag in self.bags)


def test_the_rows_of_empty_bags_are_no_parameters():
    module = with_fresh_weights(Bags).eval()
    found = find_parameters(load(exported(module, IDS, dynamo=True)))
    assert sorted(found) == [name for name, _ in module.named_parameters()]
