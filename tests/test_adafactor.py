"""Adafactor against PyTorch's, on parameters of every rank."""

import numpy as np
import pytest

from ortgrad import OrtgradError, optim
from tests.graphs import parse
from tests.trainer.common import assert_same, embedding, token_batch, trainer

SHAPES = {"w": (37, 21), "b": (21,), "gain": (), "stack": (2, 3, 5, 21), "column": (21, 1)}
rng = np.random.default_rng(0)
START = {name: rng.normal(size=shape).astype("f") for name, shape in SHAPES.items()}
BATCHES = [
    {"x": rng.normal(size=(5, 37)).astype("f"), "target": rng.normal(size=(5, 1)).astype("f")}
    for _ in range(6)
]
MODEL = parse(
    """g (float[N, 37] x) => (float[N, 1] y) {
        h = Gemm(x, w, b)
        axes = Constant<value_ints = [0, 1, 2]>()
        bent = Sin(stack)
        shift = ReduceMean<keepdims = 0>(bent, axes)
        scaled = Mul(h, gain)
        shifted = Add(scaled, shift)
        y = MatMul(shifted, column)
    }""",
    **START,
)


def pytorchs(settings, *, accumulate=1, clip_norm=None):
    import torch

    w = {name: torch.tensor(array, requires_grad=True) for name, array in START.items()}
    optimizer = torch.optim.Adafactor(w.values(), **settings)
    for i, batch in enumerate(BATCHES, 1):
        x, target = map(torch.tensor, batch.values())
        h = (x @ w["w"] + w["b"]) * w["gain"] + w["stack"].sin().mean((0, 1, 2))
        (torch.nn.functional.mse_loss(h @ w["column"], target) / accumulate).backward()
        if i % accumulate == 0:
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(w.values(), clip_norm)
            optimizer.step()
            optimizer.zero_grad()
    return {name: weight.detach().numpy() for name, weight in w.items()}


def stepped(made, batches=BATCHES):
    for batch in batches:
        made.step(batch)
    return made.parameters


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["native", "portable"])
@pytest.mark.parametrize(
    ("settings", "accumulate", "clip_norm"),
    [
        ({}, 1, None),
        ({"lr": 0.6, "weight_decay": 0.1, "beta2_decay": -0.5, "d": 1.1}, 1, None),
        ({"lr": 0.1, "eps": (0.01, 2.0), "maximize": True}, 2, 3.0),
    ],
)
def test_steps_are_pytorchs(kernels, settings, accumulate, clip_norm):
    optimizer = optim.Adafactor(**settings, clip_norm=clip_norm)
    made = trainer(MODEL, "mse", optimizer, train=[*START], accumulate=accumulate, kernels=kernels)
    expected = pytorchs(settings, accumulate=accumulate, clip_norm=clip_norm)
    assert_same(stepped(made), expected, 2e-5)


@pytest.mark.slow
def test_a_large_table_moves_as_in_pytorch_on_two_threads():
    import torch

    made = trainer(embedding(2**18), "mse", optim.Adafactor(0.1), threads=2, ema=0.5)
    w = {name: torch.tensor(x, requires_grad=True) for name, x in made.parameters.items()}
    optimizer = torch.optim.Adafactor(w.values(), 0.1)
    for batch in map(token_batch, range(3)):
        ids, target = map(torch.tensor, batch.values())
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(w["table"][ids].sum(1) @ w["w"], target).backward()
        optimizer.step()
        made.step(batch)
    assert_same(made.parameters, {name: x.detach() for name, x in w.items()}, 1e-4)


@pytest.mark.slow
def test_a_checkpoint_holds_rows_and_columns_and_resumes(tmp_path):
    from safetensors.numpy import load_file

    first, second = (trainer(MODEL, "mse", optim.Adafactor(), train=[*START]) for _ in range(2))
    stepped(first, BATCHES[:3])
    first.save_checkpoint(tmp_path / "run")
    saved = load_file(tmp_path / "run")
    shapes = {name: x.shape for name, x in saved.items() if name.startswith("w.")}
    assert shapes == {"w.row_variance": (37, 1), "w.column_variance": (1, 21)}
    second.load_checkpoint(tmp_path / "run")
    assert_same(stepped(second, BATCHES[3:]), pytorchs({}), 2e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"eps": 1e-3}, "two numbers"), ({"d": 0.5}, "d is 0.5"), ({"beta2_decay": 0.8}, "below 0")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(OrtgradError, match=message):
        optim.Adafactor(**settings)
