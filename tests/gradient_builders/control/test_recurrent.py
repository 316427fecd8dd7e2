"""Recurrent layers and scripted control flow against PyTorch, and the form of their graphs."""

import io
import warnings

import numpy as np
import onnx
import pytest

import ortgrad
from tests.gradient_builders.control.test_subgraphs import operators
from tests.gradient_builders.samples.recurrent import recurrent
from tests.oracle import assert_close, session


def bodies(sample):
    """The operators in each Scan of the gradient graph, for any batch size and length."""
    model = sample.model()
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, "TB", strict=False):
        dim.dim_param = name
    built = ortgrad.gradient_graph(model, wrt=list(sample.feed())).model
    assert not {"Loop", sample.name} & set(operators(built))
    scans = (node for node in built.graph.node if node.op_type == "Scan")
    return [a.g.node for scan in scans for a in scan.attribute if a.name == "body"]


@pytest.mark.parametrize(("name", "gemms"), [("RNN", 1), ("GRU", 2), ("LSTM", 1)])
def test_only_the_recurrent_products_are_in_the_loops(name, gemms):
    forward, backward = bodies(recurrent(name))
    for body in (forward, backward):
        products = [node for node in body if node.op_type in ("Gemm", "MatMul")]
        assert len(products) == gemms
        made = {y for node in body for y in node.output}
        for node in products:  # the weight is the first factor, as it lies: nothing repacks it
            assert node.input[0] not in made
            assert not any(a.i for a in node.attribute if a.name.startswith("trans"))


def test_the_backward_body_of_an_lstm_is_a_gemm_and_a_few_products():
    _, backward = bodies(recurrent("LSTM"))
    assert {node.op_type for node in backward} <= {"Gemm", "Mul", "Add", "Concat", "Transpose"}
    assert len(backward) <= 12


def test_padding_that_holds_nan_changes_nothing():
    sample = recurrent("LSTM", lengths=[3, 1], direction="bidirectional")
    feed = sample.feed()
    wrt = [name for name, x in feed.items() if x.dtype.kind == "f"]
    run = session(ortgrad.gradient_graph(sample.model(), wrt=wrt, seed_with_ones=True).model)
    spoiled = feed["in0"].copy()
    spoiled[1:, 1] = np.nan
    for name, result in run(feed | {"in0": spoiled}).items():
        assert_close(result, run(feed)[name], 1e-6, name)


def assert_matches_pytorch(torch, module, inputs, exported=None):
    """The gradients of the weights and of the first input, and those of the latter's square."""
    file = io.BytesIO()
    names = [f"x{i}" for i in range(len(inputs))]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            exported or module,
            inputs,
            file,
            dynamo=False,
            do_constant_folding=False,
            input_names=names,
            output_names=["y"],
            dynamic_axes={"x0": {0: "length", 1: "batch"}},
        )
    x = inputs[0].requires_grad_()
    wrt = {"x0": x, **dict(module.named_parameters())}
    y = module(*inputs)
    seed = torch.randn_like(y)
    first = torch.autograd.grad(y, list(wrt.values()), seed, create_graph=True)
    direction = torch.randn_like(x)
    second = torch.autograd.grad(first[0], list(wrt.values()), direction, materialize_grads=True)

    once = ortgrad.gradient_graph(onnx.load_from_string(file.getvalue()), "y", list(wrt))
    twice = ortgrad.gradient_graph(once, once.grads["x0"], list(wrt))
    feed = {name: value.detach().numpy() for name, value in zip(names, inputs, strict=True)}
    feed |= {once.seeds["y"]: seed.numpy(), twice.seeds[once.grads["x0"]]: direction.numpy()}
    results = session(twice.model)(feed)
    for built, expected in ((once, first), (twice, second)):
        for name, gradient in zip(wrt, expected, strict=True):
            assert_close(results[built.grads[name]], gradient.detach().numpy(), 2e-5, name)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.backends.mkldnn.flags(enabled=False):  # its LSTM has no second derivative
        yield torch


@pytest.mark.slow
@pytest.mark.parametrize(("name", "packed"), [("RNN", False), ("GRU", True), ("LSTM", True)])
def test_layers_match_pytorch(torch, name, packed):
    rnn = torch.nn.utils.rnn

    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = getattr(torch.nn, name)(3, 4, num_layers=2 - packed, bidirectional=True)

        def forward(self, x, lengths=None):
            if lengths is None:
                return self.layers(x)[0]
            return rnn.pad_packed_sequence(self.layers(rnn.pack_padded_sequence(x, lengths))[0])[0]

    inputs = (torch.randn(6, 3, 3), *[torch.tensor([6, 4, 1])] * packed)
    assert_matches_pytorch(torch, Layers(), inputs)


@pytest.mark.slow
def test_a_scripted_loop_that_branches_and_appends_matches_pytorch(torch):
    class Scripted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.Linear(3, 3)

        def forward(self, x):
            h, outputs = torch.zeros_like(x[0]), []
            for row in x.unbind(0):
                h = torch.tanh(self.cell(h) + row)
                if row.sum() > 0:
                    h = h * h
                outputs.append(h)
            return torch.stack(outputs, 1)

    module = Scripted()
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(module)
    assert_matches_pytorch(torch, module, (torch.randn(5, 2, 3),), scripted)
