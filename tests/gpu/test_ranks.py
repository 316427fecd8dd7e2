"""A job of one rank makes every exchange that a larger job makes, and trains as the CPU does."""

from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from ortgrad import optim
from tests.gpu.updates import assert_same_updates, snapshot
from tests.graphs import normal, parse
from tests.oracle import ON_STAND_INS
from tests.trainer.common import DATA, embedding, rows, stateful, token_batch, trainer

WIDTH = 2200  # so that a square matrix fills a bucket of gradients


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    if ON_STAND_INS:
        pytest.skip("this needs PyTorch on a real GPU")
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


def wide():
    body = "a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) d = Tanh(c) y = MatMul(d, w)"
    weights = {name: normal(WIDTH, WIDTH, seed=i) / WIDTH**0.5 for i, name in enumerate("uvw")}
    model = parse(f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{ {body} }}", **weights)
    batches = [{"x": normal(8, WIDTH, seed=i), "target": np.arange(8)} for i in range(3)]
    return batches, {"model": model, "optimizer": optim.SGD(0.1, 0.9, clip_norm=0.5)}


def with_statistics():
    batches = [rows(DATA, 0, size) for size in (8, 8, 5)]
    return batches, {"model": stateful(), "optimizer": optim.SGD(0.1), "dropout": False}


def sparse():
    options = {"model": embedding(), "loss": "mse", "optimizer": optim.SparseAdam()}
    return list(map(token_batch, range(3))), options


@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("make", [wide, with_statistics, sparse])
def test_one_rank_trains_as_the_cpu_does(make, shard, cuda_graph, device):
    batches, options = make()
    ranked = {"device": device, "tf32": False, "cuda_graph": cuda_graph, "shard": shard}
    with trainer(**options) as alone, trainer(**options, **ranked, distributed=True) as rank:
        before, expected = snapshot(alone), [alone.step(batch) for batch in batches]
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            losses = [rank.step(batch) for batch in batches]
        backends = {dist.get_backend(call.kwargs["group"]) for call in spy.call_args_list}
        assert shard or ("gloo" if device == "cpu" else "nccl") in backends
        np.testing.assert_allclose(losses, expected, rtol=1e-4)
        assert_same_updates(before, snapshot(rank), snapshot(alone))
