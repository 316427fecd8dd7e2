import numpy as np
import pytest

from ortgrad import OrtgradError, optim
from tests.graphs import parse
from tests.trainer.common import assert_same, embedding, token_batch, trainer

rng = np.random.default_rng(0)
START = {"w": rng.normal(size=(4, 3)), "b": rng.normal(size=3)}
BATCHES = [{"x": rng.normal(size=(5, 4)), "target": rng.normal(size=(5, 3))} for _ in range(8)]
LINEAR = "g (double[N, 4] x) => (double[N, 3] y) {y = Gemm(x, w, b)}"


def ours(optimizer):
    made = trainer(parse(LINEAR, **START), "mse", optimizer)
    for batch in BATCHES:
        made.step(batch)
    return made.parameters


def pytorchs(make, before_step=lambda weights: None, schedule=None):
    import torch

    weights = {name: torch.tensor(array, requires_grad=True) for name, array in START.items()}
    optimizer = make(torch.optim, weights)
    schedule = schedule and schedule(optimizer)
    for batch in BATCHES:
        x, target = map(torch.tensor, batch.values())
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(x @ weights["w"] + weights["b"], target).backward()
        before_step(list(weights.values()))
        optimizer.step()
        if schedule:
            schedule.step()
    return {name: weight.detach().numpy() for name, weight in weights.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
        ("SGD", {"lr": 0.01, "weight_decay": 0.5, "maximize": True}),
        ("Adam", {"lr": 0.1, "betas": (0.7, 0.5), "weight_decay": 0.1, "amsgrad": True}),
        ("Adam", {"lr": 0.1, "betas": (0.0, 0.0)}),
        ("AdamW", {"lr": 0.1, "eps": 0.1, "weight_decay": 0.3}),
        ("RMSprop", {"alpha": 0.8, "eps": 0.1, "momentum": 0.5, "centered": True}),
        ("RMSprop", {"weight_decay": 0.2}),
        ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ],
)
def test_steps_are_pytorchs(name, settings):
    expected = pytorchs(lambda module, w: getattr(module, name)(w.values(), **settings))
    assert_same(ours(getattr(optim, name)(**settings)), expected, 1e-11)


def test_lion_follows_its_paper():
    weights, moments = dict(START), {"w": 0, "b": 0}
    for batch in BATCHES:
        error = (batch["x"] @ weights["w"] + weights["b"] - batch["target"]) * 2 / 15
        for name, gradient in {"w": batch["x"].T @ error, "b": error.sum(0)}.items():
            direction = np.sign(0.7 * moments[name] + 0.3 * gradient)
            weights[name] = weights[name] - 0.3 * (direction + 0.1 * weights[name])
            moments[name] = 0.9 * moments[name] + 0.1 * gradient
    assert_same(ours(optim.Lion(0.3, (0.7, 0.9), weight_decay=0.1)), weights, 1e-11)


@pytest.mark.slow
def test_groups_and_clipping_are_pytorchs():
    import torch

    def clip(weights):
        torch.nn.utils.clip_grad_norm_(weights, 2.0)
        torch.nn.utils.clip_grad_value_(weights, 0.6)

    own = {"lr": 0.3, "momentum": 0.0}
    expected = pytorchs(
        lambda m, w: m.SGD([{"params": [w["w"]]}, {"params": [w["b"]], **own}], 0.1, 0.9), clip
    )
    optimizer = optim.SGD(0.1, 0.9, groups={"b*": own}, clip_norm=2.0, clip_value=0.6)
    assert_same(ours(optimizer), expected, 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(("decay", "warmup"), [("constant", 3), ("linear", 0), ("cosine", 2)])
def test_schedules_are_those_of_transformers(decay, warmup):
    from transformers.optimization import get_scheduler

    name = "constant_with_warmup" if decay == "constant" else decay
    expected = pytorchs(
        lambda module, w: module.AdamW(w.values(), lr=0.1),
        schedule=lambda optimizer: get_scheduler(name, optimizer, warmup, 7),
    )
    assert_same(ours(optim.AdamW(0.1, schedule=optim.Schedule(decay, warmup, 7))), expected, 1e-11)


@pytest.mark.slow
def test_sparse_adam_is_pytorchs():
    import torch

    sparse = optim.SparseAdam(lr=0.1, eps=1e-2)
    made = trainer(embedding(), "mse", optim.SGD(0.01, groups={"table": sparse}))
    table, w = (torch.tensor(made.parameters[n], requires_grad=True) for n in ("table", "w"))
    optimizers = [torch.optim.SparseAdam([table], lr=0.1, eps=1e-2), torch.optim.SGD([w], 0.01)]
    for seed in range(6):
        ids, target = map(torch.tensor, token_batch(seed).values())
        y = torch.nn.functional.embedding(ids, table, sparse=True).sum(1) @ w
        torch.nn.functional.mse_loss(y, target).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        made.step(token_batch(seed))
    assert_same(made.parameters, {"table": table.detach(), "w": w.detach()}, 1e-5)


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.SGD(0.1, weight_decay=0.1, maximize=True),
        optim.SGD(0.1, 0.9, dampening=0.5, clip_value=0.5),
        optim.SGD(0.1, 0.9, nesterov=True, clip_norm=0.5),
        optim.Adam(0.1, weight_decay=0.1, amsgrad=True),
        optim.AdamW(0.1),
        optim.RMSprop(momentum=0.5, centered=True),
        optim.Adagrad(0.1),
        optim.Lion(0.1, (0.5, 0.0)),
    ],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_a_large_table_moves_by_rows_as_a_small_one_does_by_its_whole_gradient(optimizer):
    small, large = (trainer(embedding(n), "mse", optimizer, threads=2) for n in (12, 2**18))
    assert list(large._state.step.sparse) == ["table"] and not small._state.step.sparse
    table = large.parameters["table"]
    table[-4:] = table[8:12]  # which no batch reads
    small.parameters["table"], large.parameters["table"] = table[:12], table
    for seed in range(5):
        assert large.step(token_batch(seed)) == pytest.approx(small.step(token_batch(seed)), 1e-5)
    moved = large.parameters["table"][[*range(8), *range(-4, 0)]]
    assert_same({**large.parameters, "table": moved}, small.parameters, 1e-5)


def test_the_norm_of_many_gradients_counts_each_once():
    size = 5 * 2**18 + 3
    model = parse("g (float[N, M] x) => (float[N, M] y) {y = Mul(x, w)}", w=np.zeros(size, "f"))
    made = trainer(model, "y", optim.SGD(1.0, clip_norm=0.5), threads=2)
    gradient = np.linspace(1, 2, size, dtype=np.float32)
    made.apply_gradients({"w": gradient})
    expected = gradient * -0.5 / np.linalg.norm(gradient.astype(float))
    np.testing.assert_allclose(made.parameters["w"], expected, 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(lr=-1), "lr is -1"),
        (lambda: optim.SGD(lr=float("nan")), "lr is nan"),
        (lambda: optim.SGD(lr="0.1"), "lr is '0.1'"),
        (lambda: optim.SGD(nesterov=True), "needs a momentum"),
        (lambda: optim.Adam(betas=(0.9, 1)), "below 1"),
        (lambda: optim.Adam(betas=0.9), "two numbers"),
        (lambda: optim.Adam(clip_norm=0), "clip_norm"),
        (lambda: optim.Adam(groups={"w": {"weight_decy": 0}}), 'Did you mean "weight_decay"'),
        (lambda: optim.Adam(groups={"w": {"clip_norm": 1}}), "holds for all groups"),
        (lambda: optim.Schedule("cosin"), "no schedule"),
        (lambda: optim.Schedule("linear", 10, 5), "total_steps is 5"),
        (lambda: ours("adamv"), 'Did you mean "adam'),
        (lambda: ours(optim.SGD(groups={"v*": {}})), "matches no parameter"),
        (lambda: ours(optim.SGD(schedule=optim.Schedule("linear"))), "total_steps"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(OrtgradError, match=message):
        make()
