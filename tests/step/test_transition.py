"""Every feature of the transition, wherever it is placed, against the same steps in NumPy."""

import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file

import ortgrad
from models import mlp
from ortgrad import optim
from ortgrad.runtime import Binding
from tests.trainer.common import (
    DATA,
    assert_same,
    embedding,
    mlp_by_hand,
    plain_session,
    rows,
    stored,
    token_batch,
    trainer,
)

RATE, MOMENTUM, CLIP = 0.2, 0.8, 0.4
OPTIMIZER = optim.SGD(RATE, momentum=MOMENTUM, clip_norm=CLIP)
BATCHES = [rows(DATA, start, 2 * start + 3) for start in range(7)]  # no two of one size
BATCHES.insert(4, {**BATCHES[0], "x": BATCHES[0]["x"] * np.inf})


def by_hand(accumulate, ema):
    """The weights, and their moving averages."""
    weights = {name: x.astype(float) for name, x in stored(mlp.build()).items()}
    velocity, average = dict.fromkeys(weights, 0.0), dict.fromkeys(weights, 0.0)
    finite = [batch for batch in BATCHES if np.isfinite(batch["x"]).all()]
    updates = len(finite) // accumulate
    for update in range(updates):
        parts = finite[update * accumulate : (update + 1) * accumulate]
        batch = {key: np.concatenate([part[key] for part in parts]) for key in DATA}
        gradients = mlp_by_hand(weights, batch)[2]
        norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
        for name, gradient in gradients.items():
            velocity[name] = MOMENTUM * velocity[name] + gradient * min(CLIP / (norm + 1e-6), 1)
            weights[name] = weights[name] - RATE * velocity[name]
            average[name] = ema * average[name] + (1 - ema) * weights[name]
    return weights, {name: x / (1 - ema**updates) for name, x in average.items()}


def in_a_trainer(kernels, **options):
    made = trainer(optimizer=OPTIMIZER, kernels=kernels, **options)
    with warnings.catch_warnings(action="ignore"):
        for batch in BATCHES:
            made.step(batch)
    return dict(made.weights), dict(made.averaged_weights)


def converted(folder, model, loss, optimizer, batches, **options):
    names = ortgrad.convert(model, folder, loss, optimizer, **options).names
    session, state = plain_session(folder / "step.onnx"), load_file(folder / "state.safetensors")
    for batch in batches:
        values = session.run(list(names["state"].values()), batch | state)
        state = dict(zip(names["state"], values, strict=True))
    own = [name.removesuffix(".average") for name in names["weights"]]
    averages = dict(zip(own, (state[name] for name in names["weights"]), strict=True))
    return {name: state[name] for name in own}, averages


@pytest.mark.parametrize(("accumulate", "ema"), [(1, 0.9999), (2, 0.0), (3, 0.7)])
@pytest.mark.parametrize("placement", ["one run", "cut at the norm", "converted"])
def test_the_features_combine_wherever_the_step_runs(placement, accumulate, ema, tmp_path):
    options = {"accumulate": accumulate, "ema": ema}
    if placement == "converted":
        found = converted(tmp_path, mlp.build(), "cross_entropy", OPTIMIZER, BATCHES, **options)
    else:
        found = in_a_trainer("native" if placement == "one run" else "portable", **options)
    for arrays, expected in zip(found, by_hand(accumulate, ema), strict=True):
        assert_same(arrays, expected, 2e-6)


def test_a_converted_step_evaluates_with_the_moving_averages(tmp_path):
    options = {"accumulate": 3, "ema": 0.7}
    _, averages = converted(tmp_path, mlp.build(), "cross_entropy", OPTIMIZER, BATCHES, **options)
    feeds = DATA | {f"{name}.average": x for name, x in averages.items()}
    [loss] = plain_session(tmp_path / "eval.onnx").run(["loss"], feeds)
    assert loss == pytest.approx(mlp_by_hand(by_hand(**options)[1], DATA)[1], rel=1e-5)


def test_the_average_of_a_converted_embedding_moves_in_rows_without_a_gradient(tmp_path):
    batches, optimizer = [token_batch(seed) for seed in range(3)], optim.SparseAdam(0.1)
    steps = [
        converted(tmp_path / str(n), embedding(), "mse", optimizer, batches[:n], ema=0.5)
        for n in (1, 2, 3)
    ]
    tables = [weights["table"] for weights, _ in steps]
    expected = np.average(tables, axis=0, weights=[1, 2, 4])
    np.testing.assert_allclose(steps[-1][1]["table"], expected, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "ema": 0.5, "precision": "fp16"}])
def test_a_small_step_is_one_run(options, monkeypatch):
    made, runs, run = trainer(kernels="native", **options), [], Binding.run
    monkeypatch.setattr(Binding, "run", lambda binding: runs.append(binding) or run(binding))
    with warnings.catch_warnings(action="ignore"):
        for _ in range(4):
            made.step(DATA)
    assert len(runs) == 4


@pytest.mark.parametrize("kernels", ["native", "portable"])
def test_an_epoch_s_last_batches_update_although_the_very_last_was_skipped(kernels):
    made = trainer(optimizer=optim.SGD(1.0), kernels=kernels, accumulate=8)
    before, huge = dict(made.parameters), {**DATA, "x": np.full_like(DATA["x"], 3e38)}
    made.fit(iter([rows(DATA, 0, 5), rows(DATA, 5, 7), huge]))
    gradients = mlp_by_hand(before, rows(DATA, 0, 7))[2]
    assert made.steps == 1
    assert_same(made.parameters, {name: before[name] - g for name, g in gradients.items()}, 2e-6)


def test_the_other_format_refuses_what_its_optimizer_lacks(tmp_path):
    with pytest.raises(ortgrad.OrtgradError, match="no accumulate or ema"):
        ortgrad.convert(mlp.build(), tmp_path, format="ort-training", accumulate=2)
