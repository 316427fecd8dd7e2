"""Values that only a GPU can show, on small models that need no export."""

import numpy as np
import pytest

import ortgrad
from models import mlp
from ortgrad import optim
from ortgrad.step.loss_scale import LossScale
from tests.gpu.updates import assert_same_updates, snapshot
from tests.graphs import normal, parse
from tests.oracle import ON_STAND_INS
from tests.regression.compare import assert_same_gradients
from tests.regression.test_device import TOLERANCE
from tests.trainer.common import (
    DATA,
    assert_same,
    embedding,
    mlp_by_hand,
    rows,
    stateful,
    stored,
    trainer,
)

SCORES = normal(40, 10)
SHARES = np.exp(SCORES) / np.exp(SCORES).sum(axis=1, keepdims=True)


def cubic(logits, target):
    return abs(logits - target) ** 3


LOSSES = {
    **dict.fromkeys(["cross_entropy", "contrastive"], DATA["target"] % 3),
    **dict.fromkeys(["soft_cross_entropy", "bce_with_logits"], SHARES),
    **dict.fromkeys(["mse", "l1", "huber", "kl_div", cubic], SCORES),
}


def batches_of(data):
    """Two shapes take turns, and no batch comes twice."""
    return [rows(data, 5 * i, 5 * i + size) for i, size in enumerate((8, 8, 5, 8, 5, 8))]


def assert_trains_as_on_the_cpu(batches, device, cuda_graph, **options):
    options, results, trained = {"optimizer": optim.SGD(0.02), **options}, [], []
    for place in ({"device": device, "tf32": False, "cuda_graph": cuda_graph}, {}):
        with trainer(**options, **place) as made:
            before = snapshot(made)
            losses = [made.step(batch) for batch in batches]
            trained.append(snapshot(made))
            results.append({"losses": losses, **made.evaluate(batches[0]), **made.parameters})
    assert_same(*results, 1e-4)
    assert_same_updates(before, *trained)


@pytest.mark.parametrize("precision", TOLERANCE)
def test_gradients_are_the_closed_form(precision, cuda_graph, device, monkeypatch):
    monkeypatch.setattr(LossScale, "FIRST", 1024.0)
    weights = stored(mlp.build())
    # Rounding could move a ReLU's input across its kink, so compare on the rows farthest from one.
    margins = np.abs(DATA["x"] @ weights["fc1.weight"].T + weights["fc1.bias"]).min(axis=1)
    data = {name: array[margins.argsort()] for name, array in DATA.items()}
    with trainer(device=device, precision=precision, tf32=False, cuda_graph=cuda_graph) as made:
        made.gradients(rows(data, 0, 20))
        found = made.gradients(rows(data, 20, 40))
    *_, expected = mlp_by_hand(weights, rows(data, 20, 40))
    assert_same_gradients(found, expected, TOLERANCE[precision])


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss(loss, cuda_graph, device):
    """Accumulating reads each batch's weight. With in-batch negatives, it caches gradients."""
    batches = batches_of({"x": DATA["x"], "target": LOSSES[loss]})
    assert_trains_as_on_the_cpu(batches, device, cuda_graph, loss=loss, accumulate=2)


@pytest.mark.parametrize(
    "kind", [optim.SGD, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Lion, optim.Adafactor]
)
def test_each_optimizer_with_clipping_and_a_schedule(kind, device):
    optimizer = kind(1e-3, clip_norm=0.5, schedule=optim.Schedule("cosine", 2, 9))
    assert_trains_as_on_the_cpu(batches_of(DATA), device, False, optimizer=optimizer)


@pytest.mark.parametrize("optimizer", [optim.SGD(0.1), optim.SparseAdam()], ids=["SGD", "sparse"])
def test_repeated_tokens_lose_no_update(optimizer, device):
    ids = np.random.default_rng(0).integers(8, size=(4096, 3))
    batches = [{"ids": ids, "target": normal(4096, 2, seed=seed)} for seed in range(3)]
    options = {"model": embedding(), "loss": "mse", "optimizer": optimizer}
    assert_trains_as_on_the_cpu(batches, device, False, **options)


def test_an_input_that_the_host_reads_is_never_stale(cuda_graph, device):
    source = "g (float[N, 4] x, int64 k) => (float[N, 4] y) { h = Trilu(x, k) y = MatMul(h, w) }"
    batch = {"x": normal(3, 4), "target": np.arange(3)}
    losses = []
    for place in ({"device": device, "tf32": False, "cuda_graph": cuda_graph}, {}):
        with trainer(parse(source, w=normal(4, 4)), **place) as made:
            losses.append([made.step({**batch, "k": np.array(k)}) for k in (0, 0, 2, -1)])
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_batch_norm_over_more_rows_than_a_grid_has(device):
    batches = [mlp.data(70_000)]
    assert_trains_as_on_the_cpu(batches, device, False, model=stateful(), dropout=False)


def test_an_empty_batch_has_a_gradient_of_zero(device):
    source = "g (float[N, 3] x) => (float[N, 2] y) { y = Gemm(x, w, b) }"
    function = ortgrad.Function(parse(source, w=normal(3, 2), b=normal(2)), device=device)
    for count in (4, 0):  # the first leaves something in the memory that the second may get
        found = function.vjp({"x": normal(count, 3)})[1]({"y": normal(count, 2)})
    assert_same({"w": found["w"], "b": found["b"]}, {"w": np.zeros((3, 2)), "b": np.zeros(2)})


def test_a_checkpoint_takes_a_run_on(cuda_graph, device, tmp_path):
    batches, options = batches_of(DATA), {"device": device, "cuda_graph": cuda_graph}
    with trainer(stateful(), **options) as first, trainer(stateful(), **options) as second:
        for batch in batches[:3]:
            first.step(batch)
        second.step(batches[-1])  # what it has recorded must see the loaded state
        first.save_checkpoint(tmp_path / "state")
        second.load_checkpoint(tmp_path / "state")
        losses = [[made.step(batch) for batch in batches[3:]] for made in (first, second)]
    assert min(losses[0]) > 0
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.fixture
def torch(device):
    if device == "cpu" or ON_STAND_INS:
        pytest.skip("this needs PyTorch on a real GPU")
    import torch

    return torch


def late(torch, array, device):
    """A tensor that the current stream fills only after a long while."""
    ready = torch.from_numpy(array).to(device)
    tensor = torch.zeros_like(ready)
    torch.cuda.synchronize(device)
    torch.cuda._sleep(10**9)  # cycles
    return tensor.copy_(ready)


def test_a_batch_is_read_after_its_producer_is_done(torch, cuda_graph, device):
    _, expected, _ = mlp_by_hand(stored(mlp.build()), DATA)
    options = {"optimizer": optim.SGD(0.0), "tf32": False, "cuda_graph": cuda_graph}
    with trainer(device=device, **options) as made, torch.cuda.stream(torch.cuda.Stream(device)):
        losses = [made.step({**DATA, "x": late(torch, DATA["x"], device)}) for _ in range(3)]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


def test_a_module_among_pytorchs_kernels(torch, device):
    from ortgrad.torch import OnnxModule

    module = OnnxModule(mlp.build(), device=device, tf32=False)
    target = torch.from_numpy(DATA["target"]).to(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        for _ in range(2):
            module.zero_grad()
            logits = module(late(torch, DATA["x"], device))
            torch.nn.functional.cross_entropy(logits, target).backward()
        found = {name: weight.grad.cpu().numpy() for name, weight in module.named_parameters()}
    assert_same(found, mlp_by_hand(stored(mlp.build()), DATA)[2], 1e-4)
