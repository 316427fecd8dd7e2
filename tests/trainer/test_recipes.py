"""The settings that a job gets where the user gives none."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortgrad import Head, LoRA, OrtgradError, convert, optim
from ortgrad.callbacks import Callback
from ortgrad.step.recipes import JOBS
from ortgrad.tensor_files import open_tensors
from tests.graphs import normal, parse
from tests.trainer.common import assert_same, trainer

IDS = np.random.default_rng(0).integers(9, size=(40, 5))
DATA = {"input_ids": IDS, "target": IDS}


def language_model():
    return parse(
        """g (int64[N,T] input_ids) => (float[N,T,9] logits) {
            e = Gather(table, input_ids) m = MatMul(e, up) a = Tanh(m) logits = MatMul(a, out)
        }""",
        table=normal(9, 4, seed=1).astype("f"),
        up=normal(4, 4, seed=2).astype("f"),
        out=normal(4, 9, seed=3).astype("f"),
    )


def published(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(language_model(), folder / "model.onnx")
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def folder(tmp_path):
    return published(tmp_path / "model")


def tuner(model, optimizer="adamw", loss=None, **options):
    return trainer(model, loss, optimizer, kernels="portable", **options)


def settings(made):
    return made.run_info["options"]["optimizer"]


class Rates(Callback):
    """Each step's rate, as a share of the highest. It stops the run after `most` steps."""

    def __init__(self, most=None):
        self.shares, self._most = [], most

    def on_step(self, trainer, report):
        self.shares.append(report.learning_rate / trainer.learning_rate)
        return report.step == self._most


def rates(made, data=DATA, most=None, **options):
    made.fit(data, callbacks=[seen := Rates(most)], **options)
    return pytest.approx(seen.shares, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({}, 5e-5),
        ({"lora": LoRA(8)}, 4e-3),
        ({"lora": LoRA(32)}, 2e-3),
        ({"lora": LoRA(2, targets="up"), "train": "table"}, 4.5e-4),
        ({"optimizer": "Lion"}, 1e-5),
        ({"optimizer": "adafactor"}, 1e-3),
        ({"optimizer": "sgd", "optimizer_options": {"momentum": 0.9}}, 5e-4),
        ({"head": Head(2, on="a", pooling="mean")}, 3e-5),
        ({"head": Head(2, on="a", pooling="mean"), "freeze": ["table", "up"]}, 1e-3),
        ({"loss": "multiple_negatives"}, 2e-5),
    ],
)
def test_the_rate_suits_the_job(folder, options, rate):
    assert tuner(folder, **options).learning_rate == rate


def test_a_wider_model_gets_lower_rates(folder, monkeypatch):
    monkeypatch.setattr("ortgrad.step.recipes._FULL_WIDTH", 2)
    monkeypatch.setattr("ortgrad.step.recipes._LORA_WIDTH", 1)
    assert tuner(folder).learning_rate == 5e-5 / 2
    assert tuner(folder, lora=LoRA(2)).learning_rate == 4e-3 / 4


def test_a_small_bare_model_and_an_optimizer_object_get_no_recipe(folder):
    for made in (tuner(language_model(), loss="causal_lm"), tuner(folder, optim.AdamW())):
        found = settings(made)
        assert (found["lr"], found["weight_decay"]) == (1e-3, 0.01)
        assert not {"schedule", "clip_norm"} & found.keys()


@pytest.mark.parametrize(("scale", "rate"), [([1, 1, 1, 1], 1e-3), ([1, 1.2, 0.9, 1], 3e-5)])
def test_a_large_bare_model_is_pretrained_if_its_norms_have_moved(monkeypatch, scale, rate):
    monkeypatch.setattr("ortgrad.step.recipes._LARGE_MODEL", 30)
    model = parse(
        """g (float[N,4] x) => (float[N,4] y) {
            h = MatMul(x, a) n = LayerNormalization(h, "norm.weight") y = MatMul(n, b)
        }""",
        a=normal(4, 4, seed=1).astype("f"),
        b=normal(4, 4, seed=2).astype("f"),
        **{"norm.weight": np.array(scale, "f")},
    )
    assert tuner(model).learning_rate == rate


def test_each_option_replaces_one_setting(folder):
    usual = settings(tuner(folder))
    assert (usual["clip_norm"], usual["weight_decay"]) == (1, 0)
    assert settings(tuner(folder, optimizer_options={"lr": 0.1})) == usual | {"lr": 0.1}
    assert "clip_norm" not in settings(tuner(folder, optimizer_options={"clip_norm": None}))
    made = tuner(folder, optimizer_options={"schedule": {"warmup_steps": 2}})
    assert rates(made, batch_size=10) == [0, 0.5, 1, 0.5]
    made = tuner(folder, optimizer_options={"schedule": {"decay": "cosine"}})
    assert rates(made, batch_size=10) == [(1 + np.cos(n * np.pi / 4)) / 2 for n in range(4)]


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (optim.SGD(), {"lr": 1}, "given by its name"),
        ("adamw", 0.1, "must map names"),
        ("adamw", {"learning_rate": 1}, "no setting of AdamW"),
        ("adamw", {"schedule": {"warmup": 1}}, "no setting of Schedule"),
        ("adamw", {"schedule": {"warmup_ratio": 10}}, "below 1"),
        ("adamw", {"schedule": {"warmup_ratio": 0.1, "warmup_steps": 3}}, "either"),
    ],
)
def test_bad_options_are_refused(folder, optimizer, options, message):
    with pytest.raises(OrtgradError, match=message):
        tuner(folder, optimizer, optimizer_options=options)


def test_each_run_warms_up_and_decays_and_wastes_no_step(folder):
    made = tuner(folder)
    assert rates(made, batch_size=1) == [0.25, 0.5, 0.75, *np.arange(37, 0, -1) / 37]
    assert rates(made, batch_size=10) == [1, 0.75, 0.5, 0.25]
    assert rates(made, batch_size=40) == [1]


def test_the_rate_is_constant_where_no_end_is_known(folder):
    made = tuner(folder)
    made.step(DATA)
    made.fit(DATA, batch_size=10)
    made.step(DATA)
    assert made._engine.outcome.rate == pytest.approx(made.learning_rate)
    assert rates(made, iter([DATA] * 3)) == [1, 1, 1]
    assert rates(made, iter([DATA] * 3), max_steps=made.steps + 2) == [1, 0.5]
    with pytest.raises(OrtgradError, match="cannot know when training ends"):
        tuner(folder, optimizer_options={"schedule": {"decay": "cosine"}}).fit(iter([DATA]))


@pytest.mark.parametrize("changes", [{}, {"schedule": {"warmup_steps": 9}, "weight_decay": 0.5}])
def test_a_resumed_run_keeps_its_recipe(folder, tmp_path, monkeypatch, changes):
    whole, checkpoint = tuner(folder, optimizer_options=changes), tmp_path / "run"
    whole.fit(DATA, epochs=2)
    rates(tuner(folder, optimizer_options=changes), most=7, epochs=2, checkpoint=checkpoint)
    monkeypatch.setattr("ortgrad.step.recipes._FOR_EVERY_JOB", {"clip_norm": 1e-3})
    resumed = tuner(folder)
    resumed.fit(DATA, epochs=2, checkpoint=checkpoint, resume=True)
    assert_same(resumed.parameters, whole.parameters)
    tuner(folder, optim.AdamW()).load_checkpoint(checkpoint)


def test_a_checkpoint_from_before_recipes_goes_on_without_one(folder, tmp_path, monkeypatch):
    whole, checkpoint = tuner(folder, optim.AdamW()), tmp_path / "run"
    whole.fit(DATA, epochs=3, batch_size=32)
    with monkeypatch.context() as earlier:
        earlier.setattr("ortgrad.step.recipes._is_pretrained", lambda _: False)
        rates(tuner(folder), most=3, epochs=3, checkpoint=checkpoint)
    resumed = tuner(folder)
    resumed.fit(DATA, epochs=3, checkpoint=checkpoint, resume=True)
    assert_same(resumed.parameters, whole.parameters)


def test_a_converted_step_gets_the_rate(folder, tmp_path):
    with open_tensors(convert(folder, tmp_path / "step", "causal_lm").state) as state:
        assert state.get_tensor("learning_rate") == np.float32(5e-5)


@pytest.mark.parametrize(("device", "is_scaled"), [("cuda", True), ("cpu", False)])
def test_a_model_in_float16_gets_a_loss_scale_where_it_runs_so(tmp_path, device, is_scaled):
    text = "g (float16[N,4] x) => (float16[N,3] y) { y = MatMul(x, w) }"
    written = convert(parse(text, w=np.ones((4, 3), np.float16)), tmp_path / "step", device=device)
    with open_tensors(written.state) as state:
        assert ("loss_scale" in state.keys()) == is_scaled  # noqa: SIM118


def test_the_manual_lists_the_table():
    lines = (Path(__file__).parents[2] / "docs" / "training.md").read_text().splitlines()
    for job, defaults in JOBS.items():
        (row,) = (line.split("|") for line in lines if line.startswith(f"| {job} |"))
        assert (float(row[3]), float(row[4]), int(row[5].split()[0])) == defaults[:3]
