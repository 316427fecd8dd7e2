"""What an export has lost is brought back by default, so that it trains as the PyTorch module."""

import copy
import io
import warnings
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import ortgrad
from ortgrad.torch import OnnxModule
from tests.graphs import normal
from tests.trainer.common import plain_session, trainer

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(12, size=(4, 5))
X = 2 * normal(4, 5, 6) + 1
EXPORTS = {
    "torchscript": {"dynamo": False},
    "unfolded": {"dynamo": False, "do_constant_folding": False},
    "training": {
        "dynamo": False,
        "do_constant_folding": False,
        "training": torch.onnx.TrainingMode.TRAINING,
    },
    "dynamo": {"dynamo": True},
    "unoptimized": {"dynamo": True, "optimize": False},
}


class Sharing(nn.Module):
    """Fresh, so that equal weights are merged, beside others that are truly shared."""

    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(12, 6), nn.Linear(6, 12, bias=False)
        self.out.weight = self.table.weight
        self.twice, self.norm, self.plain = nn.LayerNorm(6), nn.LayerNorm(6), nn.LayerNorm(6)
        self.plain.weight = self.plain.bias = None
        self.layer, self.bare = nn.Linear(6, 6), nn.Linear(6, 6, bias=False)
        self.clone, self.bare_clone = copy.deepcopy(self.layer), copy.deepcopy(self.bare)
        self.shift, self.gain = nn.Parameter(torch.zeros(6)), nn.Parameter(torch.ones(6))
        self.first, self.second = nn.PReLU(), nn.PReLU()

    def forward(self, ids):
        h = self.twice(self.layer(self.table(ids) + self.shift))
        h = self.norm(self.first(self.clone(h)) + self.bare(h))
        h = self.twice(self.second(self.layer(h)) + self.bare_clone(h) * self.gain)
        return self.out(self.plain(self.bare(h)) + h * self.shift)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(6, 4)

    def forward(self, x):
        return self.encode(x).tanh() @ self.encode.weight


class TwoTables(nn.Module):
    """Both start from the same vectors."""

    def __init__(self):
        super().__init__()
        self.a = nn.Embedding(12, 6)
        self.b = copy.deepcopy(self.a)

    def forward(self, ids):
        return self.a(ids) * self.b(ids).tanh()


class Transformer(nn.Module):
    """PyTorch makes the layers as deep copies of one."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerDecoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
        self.decoder = nn.TransformerDecoder(layer, 2)

    def forward(self, x):
        return self.decoder(x, x.sin())


class Recorded(nn.Module):
    """With what only the dynamo exporter records."""

    def __init__(self):
        super().__init__()
        self.norm, self.other = nn.BatchNorm1d(5, momentum=0.3), nn.BatchNorm1d(5)
        self.frozen, self.layer = nn.BatchNorm1d(5).eval(), nn.Linear(6, 6)

    def forward(self, x):
        h = self.frozen(self.other(self.layer(self.norm(x)).tanh()))
        rounded = h + (h.sin() - h).detach()
        gated = nn.functional.silu(h.detach()) * self.layer.bias.detach()
        return rounded * (h.cos() - h.detach()) + (h - h.detach()) + self.layer(gated.detach() + h)


@cache
def _exported(network, how):
    torch.manual_seed(0)
    module, file = network(), io.BytesIO()
    x = IDS if network in (Sharing, TwoTables) else X
    options = {"input_names": ["x"], "output_names": ["y"], "verbose": False, **EXPORTS[how]}
    with warnings.catch_warnings(action="ignore"):
        target = None if options["dynamo"] else file
        program = torch.onnx.export(copy.deepcopy(module), (torch.tensor(x),), target, **options)
    return module, program.model_proto.SerializeToString() if program else file.getvalue(), x


def exported(network, how):
    module, model, x = _exported(network, how)
    return copy.deepcopy(module), model, x


def sgd_steps(module, x):
    """Returns the target."""
    optimizer, x = torch.optim.SGD(module.parameters(), lr=0.05), torch.tensor(x)
    target = normal(*copy.deepcopy(module)(x).shape, seed=3)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x), torch.tensor(target)).backward()
        optimizer.step()
    return target


def assert_trains_as(module, model, x, path, **options):
    target = sgd_steps(module, x)
    with trainer(model, "mse", ortgrad.optim.SGD(0.05), **options) as made:
        for _ in range(3):
            made.step({"x": x, "target": target})
        made.export(path / "trained.onnx")
    (served,) = plain_session(path / "trained.onnx").run(None, {"x": x})
    assert_allclose(served, module.eval()(torch.tensor(x)).detach(), rtol=1e-4, atol=2e-5)


CASES = [
    *((Sharing, how) for how in ("torchscript", "unfolded", "training", "dynamo")),
    *((network, "torchscript") for network in (Autoencoder, TwoTables, Transformer)),
    (Recorded, "dynamo"),
    (Recorded, "unoptimized"),
]


@pytest.mark.parametrize(("network", "how"), CASES)
def test_a_trainer_takes_pytorchs_steps(network, how, tmp_path):
    assert_trains_as(*exported(network, how), tmp_path)


def test_weights_whose_readers_were_merged_too_are_refused():
    _, model, x = exported(TwoTables, "dynamo")
    with pytest.raises(ortgrad.OrtgradError, match=r'"b.weight" with the equal "a.weight"'):
        trainer(model, "mse").step({"x": x, "target": X})
    with pytest.raises(ortgrad.OrtgradError, match="optimize=False"):
        ortgrad.gradient_graph(model)
    assert ortgrad.Function(model, untie=False).wrt == ["a.weight"]


def test_weights_are_parted_after_an_optimizer_has_removed_the_aliases(tmp_path):
    class Norms(nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.norm = nn.LayerNorm(6), nn.LayerNorm(6)
            self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 6)
            nn.init.zeros_(self.a.bias), nn.init.zeros_(self.b.bias)

        def forward(self, x):
            return self.a(self.twice(self.b(self.norm(self.a(self.twice(x)).tanh()))))

    module, model, x = exported(Norms, "torchscript")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(optimized := tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    assert "Identity" not in {node.op_type for node in onnx.load(optimized).graph.node}
    assert_trains_as(module, optimized, x, tmp_path)


@pytest.mark.parametrize(("network", "how"), [(Sharing, "torchscript"), (Recorded, "dynamo")])
def test_a_module_takes_pytorchs_steps_and_exports_them(network, how, tmp_path):
    module, model, x = exported(network, how)
    ours = OnnxModule(model, device="cpu", threads=1)
    for each in (module, ours):
        sgd_steps(each, x)
    ours.export(tmp_path / "trained.onnx")
    expected = module.eval()(torch.tensor(x)).detach()
    again = ortgrad.Function(tmp_path / "trained.onnx", device="cpu", threads=1)({"x": x})["y"]
    (served,) = plain_session(tmp_path / "trained.onnx").run(None, {"x": x})
    for found in (ours.eval()(torch.tensor(x)).detach(), again, served):
        assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("network", "how", "names"),
    [
        (Sharing, "torchscript", ["table.weight", "twice.weight", "norm.bias", "shift"]),
        (Recorded, "dynamo", ["norm.weight", "other.bias", "layer.bias"]),
    ],
)
def test_gradient_graphs_and_functions_give_pytorchs_derivatives(network, how, names):
    module, model, x = exported(network, how)
    y = module(torch.tensor(x))
    seed = normal(*y.shape, seed=1)
    y.backward(torch.tensor(seed))
    expected = {name: module.get_parameter(name).grad.numpy() for name in names}

    _, backward = ortgrad.Function(model, device="cpu", threads=1).vjp({"x": x})
    by_function, built = backward({"y": seed}), ortgrad.gradient_graph(model)
    session = plain_session(built.model.SerializeToString())
    by_graph = session.run([built.grads[name] for name in names], {"x": x, "y_grad": seed})
    for name, gradient in zip(names, by_graph, strict=True):
        assert_allclose(gradient, expected[name], rtol=1e-3, atol=1e-3)
        assert_allclose(by_function[name], expected[name], rtol=1e-3, atol=1e-3)

    forward = ortgrad.jvp(model, wrt=names[0])
    tangent = normal(*expected[names[0]].shape, seed=2)
    feeds = {"x": x, forward.seeds[names[0]]: tangent}
    (moved,) = plain_session(forward.model.SerializeToString()).run([forward.grads["y"]], feeds)
    assert np.vdot(moved, seed) == pytest.approx(np.vdot(tangent, expected[names[0]]), rel=1e-3)


def test_options_leave_the_file_as_it_is():
    """Then the gradient is that of the file's own function, which a difference gives."""
    _, model, x = exported(Recorded, "dynamo")
    function = ortgrad.Function(model, "x", detach=False, batch_norm="frozen", device="cpu")
    seed, way, session = normal(*x.shape, seed=1), normal(*x.shape, seed=2), plain_session(model)
    above, below = (session.run(None, {"x": x + step * way})[0] for step in (1e-2, -1e-2))
    slope = np.vdot(function.vjp({"x": x})[1]({"y": seed})["x"], way)
    assert slope == pytest.approx(np.vdot(above - below, seed) / 2e-2, rel=1e-2)

    _, model, _ = exported(Sharing, "torchscript")
    stored = {x.name for x in onnx.load_from_string(model).graph.initializer}
    assert {*trainer(model, "mse", tie=False, untie=False).parameters} <= stored
    assert len(ortgrad.Function(model, tie=False).wrt) == len(ortgrad.Function(model).wrt) + 1


def test_inspect_and_check_see_the_model_that_trains():
    module, model, x = exported(Sharing, "torchscript")
    found = ortgrad.inspect(model)
    assert sum(w.elements for w in found.parameters.values()) == sum(
        weight.numel() for weight in module.parameters()
    )
    assert ["--no-tie" in found.notes[0], "--no-untie" in found.notes[1]] == [True, True]
    _, model, x = exported(Recorded, "dynamo")
    assert "--no-detach" in ortgrad.inspect(model).notes[-1]
    assert ortgrad.check_gradients(model, {"x": x}, wrt="other.weight", device="cpu")


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.probe = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return self.probe(self.body(x).tanh().detach())


@pytest.mark.parametrize("options", [{}, {"dropout": 0.1, "dora": True}])
def test_no_gradient_passes_a_detach_by_way_of_an_adapter(options):
    made = trainer(exported(Probe, "dynamo")[1], "mse", lora=ortgrad.LoRA(2, **options))
    assert made.unreached == [name for name in made.parameters if name.startswith("body.")] != []


class Lost(nn.Module):
    """The exporter's optimizer folds the BatchNorm, and merges the two differences."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5)

    def forward(self, x):
        a = self.norm(self.conv(x))
        b = a.sin()
        return (a - b.detach()).square() + 2 * (a.detach() - b).square()


def test_what_is_recorded_but_cannot_be_followed_is_refused():
    _, model, x = exported(Lost, "dynamo")
    with pytest.raises(ortgrad.OrtgradError, match=r"merged that node.*optimize=False"):
        trainer(model, "mse")
    made, batch = trainer(model, "mse", detach=False), {"x": x, "target": x}
    loss = made.evaluate(batch)["loss"]
    with pytest.raises(ortgrad.OrtgradError, match=r"folded it.*frozen"):
        made.step(batch)
    with pytest.raises(ortgrad.OrtgradError, match="folded it"):
        OnnxModule(model, device="cpu", detach=False)(torch.tensor(x))
    frozen = trainer(model, "mse", detach=False, batch_norm="frozen")
    assert frozen.step(batch) == pytest.approx(loss, rel=1e-4)
