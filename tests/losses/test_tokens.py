"""Each token's log-probability under a model and under its reference, against NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest

import ortgrad
from ortgrad.losses.objective import Loss, Objective
from ortgrad.losses.tokens import token_labels, token_log_probabilities
from ortgrad.optim import SGD
from tests.compiler.native import functions_run, watching
from tests.graphs import parse

VOCABULARY, SIZE = 1100, 8
RNG = np.random.default_rng(0)
SHAPES = {"table": (VOCABULARY, SIZE), "up": (SIZE, SIZE), "head": (SIZE, VOCABULARY)}
WEIGHTS = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
IDS = RNG.integers(VOCABULARY, size=(3, 7))
BATCH = {"input_ids": IDS, "target": np.where(RNG.random(IDS.shape) < 0.3, -100, IDS)}


def model(weights=WEIGHTS):
    text = f"""g (int64[N, T] input_ids) => (float[N, T, {VOCABULARY}] logits) {{
        e = Gather(table, input_ids)  m = MatMul(e, up)  hidden = Tanh(m)  z = MatMul(hidden, head)
        cap = Constant<value = float {{5}}>()  u = Div(z, cap)  t = Tanh(u)
        logits = Mul(t, cap) }}"""
    return parse(text, **weights)


def expected(weights, temperature=0.7):
    """The log-probabilities, weighted by their token's position."""
    z = np.tanh(weights["table"][IDS] @ weights["up"]).astype(float) @ weights["head"]
    logits = 5 * np.tanh(z / 5) / temperature
    log_p = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    picked = np.take_along_axis(log_p[:, :-1], IDS[:, 1:, None], -1)[..., 0]
    return (picked * (BATCH["target"][:, 1:] >= 0) * np.arange(1, 7)).sum()


@dataclass(frozen=True)
class Both(Loss):
    def bind(self, ctx):
        labels, places = token_labels(ctx), np.arange(7, dtype=np.float32)
        own, reference = (
            (token_log_probabilities(y, labels, 0.7) * places).sum()
            for y in (ctx.output(), ctx.reference())
        )
        one = Objective.mean_of(own).weight
        return Objective(reference - own, one, {"own": (own, one), "reference": (reference, one)})

    def objective(self, scores, target):
        raise NotImplementedError


def trainer(**options):
    return ortgrad.Trainer(model(), Both(), SGD(1e-3), device="cpu", **options)


@pytest.mark.parametrize("kernels", ["native", "portable"])
@pytest.mark.parametrize("lora", [None, ortgrad.LoRA(2)], ids=["all weights", "LoRA"])
def test_the_reference_stays_where_the_model_started(lora, kernels):
    with watching() as nodes, trainer(lora=lora, kernels=kernels) as made:
        assert made.step(BATCH) == pytest.approx(0, abs=1e-3)
        found = made.evaluate(BATCH)
        if not lora:
            assert found["own"] == pytest.approx(expected(made.parameters), rel=1e-5)
    assert found["reference"] == pytest.approx(expected(WEIGHTS), rel=1e-5)
    assert found["own"] > found["reference"] + 0.1
    if kernels == "native":
        shapes = [y.spec.shape or () for node in nodes for y in node.outputs]
        assert "linear_cross_entropy" in functions_run(nodes)
        assert not [s for s in shapes if s[-1:] == (VOCABULARY,) and len(s) > 2]


def test_loaded_adapters_belong_to_the_reference_also_after_resuming(tmp_path):
    adapter, checkpoint = tmp_path / "adapter", tmp_path / "checkpoint"
    with trainer(lora=ortgrad.LoRA(2)) as first:
        first.step(BATCH)
        first.export_adapter(adapter)
        start = first.evaluate(BATCH)["own"]
    with trainer(lora=adapter) as second:
        second.step(BATCH)
        second.save_checkpoint(checkpoint)
    with trainer(lora=adapter) as resumed:
        resumed.load_checkpoint(checkpoint)
        found = resumed.evaluate(BATCH)
    assert found["reference"] == pytest.approx(start, rel=1e-5) and found["own"] > start + 0.1


def test_a_teacher_is_the_reference():
    other = {name: x[::-1].copy() for name, x in WEIGHTS.items()}
    with trainer(teacher=model(other)) as made:
        assert made.evaluate(BATCH)["reference"] == pytest.approx(expected(other), rel=1e-5)
