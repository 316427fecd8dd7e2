import copy
from contextlib import contextmanager

import pytest
from numpy.testing import assert_allclose

import ortgrad
from models import mlp
from ortgrad import OrtgradError
from tests.function.test_function import HEADS, A, B, W, X
from tests.graphs import normal, parse

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture
def wrap(torch):
    from ortgrad.torch import OnnxModule

    return lambda model, **options: OnnxModule(model, device="cpu", threads=1, **options)


def test_two_forward_calls_before_one_backward_and_an_unused_head(torch, wrap):
    module = wrap(HEADS)
    x, w, wa, _ = (torch.tensor(value, requires_grad=True) for value in (X, W, A, B))
    ours = x.detach().clone().requires_grad_()
    (module(ours)[0].sum() + module(x=2 * ours[:2])[0].square().sum()).backward()
    ((x @ w).tanh() @ wa).sum().add(((2 * x[:2] @ w).tanh() @ wa).square().sum()).backward()
    for actual, expected in ((ours, x), (module.w, w), (module.wa, wa)):
        assert_allclose(actual.grad, expected.grad, atol=1e-4)
    assert module.wb.grad is None
    assert not module(ours)[2].requires_grad


def test_it_trains_like_pytorchs_own_layers_and_exports(torch, wrap, tmp_path):
    module, nn = wrap(mlp.build()), torch.nn
    twin = nn.Sequential()
    for name, layer in {
        "fc1": nn.Linear(64, 32),
        "relu": nn.ReLU(),
        "fc2": nn.Linear(32, 10),
    }.items():
        twin.add_module(name, layer)
    twin.load_state_dict(module.state_dict())
    x, target = map(torch.tensor, mlp.data(16).values())
    for network in (module, twin):
        network.fc1.bias.requires_grad_(False)
        optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x), target).backward()
            optimizer.step()
    module.export(tmp_path / "trained.onnx")
    with torch.no_grad():
        assert_allclose(module(x), twin(x), atol=1e-5)
        exported = ortgrad.Function(tmp_path / "trained.onnx")({"x": x})
        assert_allclose(exported["logits"], twin(x), atol=1e-5)


def test_a_copy_has_its_own_weights(torch, wrap):
    module, x = wrap(HEADS), torch.tensor(X)
    with torch.no_grad():
        before = module(x)[0]
        twin = copy.deepcopy(module)
        twin.wa.mul_(2)
        assert_allclose(module(x)[0], before)
    assert_allclose(twin(x)[0].detach(), 2 * before, atol=1e-5)


def test_what_would_be_wrong_is_refused(torch, wrap):
    module = wrap(parse("m (float[3] x) => (y) { z = Mul(x, w)  y = Exp(z) }", w=normal(3)))
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="inplace"):
        module(x).mul_(2).sum().backward()
    with pytest.raises(OrtgradError, match="create_graph"):
        torch.autograd.grad(module(x).sum(), x, create_graph=True)
    with pytest.raises(OrtgradError, match="each input once"):
        module(x, x=x)


@pytest.mark.parametrize("mode", ["trained", "frozen", "no_grad"])
def test_forward_mode_gives_pytorchs_tangents(mode, torch, wrap):
    forward = torch.autograd.forward_ad
    module = wrap(HEADS).requires_grad_(mode != "frozen")
    with forward.dual_level(), torch.set_grad_enabled(mode != "no_grad"):
        x, wa = (
            forward.make_dual(torch.tensor(a), torch.tensor(normal(*a.shape, seed=9)))
            for a in (X, A)
        )
        for weights in ({}, {"wa": wa}):
            outputs = torch.func.functional_call(module, weights, (x,))
            hidden = (x @ torch.tensor(W)).tanh()
            expected = hidden @ weights.get("wa", torch.tensor(A)), (hidden @ torch.tensor(B)).sin()
            for ours, theirs in zip(outputs, expected, strict=False):
                for a, b in zip(*map(forward.unpack_dual, (ours, theirs)), strict=True):
                    assert_allclose(a.detach(), b, atol=1e-5)


def test_forward_and_reverse_mode_together_are_right_or_refused(torch, wrap):
    forward, w = torch.autograd.forward_ad, torch.tensor(normal(3))
    module = wrap(parse("m (float[3] x) => (y) { z = Mul(x, w)  y = Exp(z) }", w=w.numpy()))
    x, v = torch.tensor(normal(3, seed=1)), torch.tensor(normal(3, seed=2))
    slope = x * (x * w).exp()
    with forward.dual_level():
        (dual,) = torch.autograd.grad(module(x), module.w, forward.make_dual(x, v))
        assert_allclose(forward.unpack_dual(dual).tangent, v * slope, atol=1e-5)
        y = module(forward.make_dual(x, v))
        with pytest.raises(OrtgradError, match="tangents of its gradients"):
            y.sum().backward(retain_graph=True)
        tangent = forward.unpack_dual(y).tangent
    with pytest.raises(OrtgradError, match="has no backward pass"):
        tangent.sum().backward()
    y.sum().backward()
    assert_allclose(module.w.grad, slope, atol=1e-5)
    with pytest.raises(OrtgradError, match="DLPack"):
        torch.func.jvp(module, (x,), (v,))


def test_a_tensor_on_another_gpu_is_exported_from_there_to_our_stream(torch, monkeypatch):
    """PyTorch refuses to export from any device but its current one, and waits only if asked."""
    from ortgrad.runtime import Buffer

    calls = []

    class OnSecondGpu(torch.Tensor):
        def __dlpack_device__(self):
            return 2, 1

        def __dlpack__(self, **options):
            calls.append(options)
            return X.__dlpack__()

    @contextmanager
    def device(index):
        calls.append(index)
        yield
        calls.append("back")

    monkeypatch.setattr(torch.cuda, "device", device)
    Buffer.from_dlpack(torch.tensor(X).as_subclass(OnSecondGpu))
    assert calls == [1, {"stream": 1}, "back"]


def test_names_that_a_module_already_has(torch, wrap):
    weights = {"training": normal(2), "a": normal(2, seed=1), "a.b": normal(2, seed=2)}
    model = parse('m (float[2] x) => (y) { y = Sum(x, training, a, "a.b") }', **weights)
    module = wrap(model, train=list(weights))
    assert module.onnx_weights().keys() == weights.keys()
    assert_allclose(module(torch.zeros(2)).detach(), sum(weights.values()), atol=1e-6)
