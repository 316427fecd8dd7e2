"""A second round of LoRA on an export that has kept its adapters, and runs of older releases."""

import numpy as np
import pytest

from models.decoder import Decoder
from ortgrad import LoRA, OrtgradError, export_state, optim
from ortgrad.model.edits import Edits
from ortgrad.trainer import trainer as trainer_module
from tests.graphs import normal, parse
from tests.trainer.common import assert_same, plain_session, trainer

IDS = np.array([[1, 5, 9, 2, 5]])
INPUTS = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
BATCH = {**INPUTS, "target": IDS}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "model.onnx"
    Decoder(layers=1, width=32, inner=32, heads=2, key_heads=1, tokens=12, positions=8).save(path)
    return path


def opened(model, lora, **options):
    return trainer(model, "causal_lm", optim.SGD(0.1), lora=lora, kernels="portable", **options)


def moved(made, seed=0):
    made.parameters = made.parameters.vector + normal(made.parameters.vector.size, seed=seed) / 8
    return made


def served(path):
    return plain_session(path).run(None, INPUTS)[0]


def assert_logits(made, expected):
    np.testing.assert_allclose(made.predict(INPUTS)["logits"], expected, atol=1e-4)


def ranks(made):
    return {n.split(".")[-3]: len(x) for n, x in made.parameters.items() if n.endswith("lora_B")}


WHOLE = "qkv_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
ROUNDS = {
    "same": (LoRA(2, 6), LoRA(2, 6), dict.fromkeys(WHOLE, 2)),
    "higher": (LoRA(2, 6, "o_proj"), LoRA(3, 1, "o_proj", rslora=True), {"o_proj": 3}),
    "lower": (LoRA(3, dropout=0.1), LoRA(1, targets="o_proj"), {"o_proj": 3}),
    "parts": (LoRA(2, targets="*"), LoRA(2, targets="k_proj"), {"k_proj": 2}),
    "whole": (
        LoRA(2, targets=["q_proj", "v_proj"], alpha_pattern={"v_proj": 5}),
        LoRA(2),
        dict.fromkeys(WHOLE, 2) | {"qkv_proj": 4},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second", "expected"), ROUNDS.values(), ids=ROUNDS)
def test_the_second_round_starts_where_the_first_ended(first, second, expected, base, tmp_path):
    one, two, adapter = (tmp_path / name for name in ("1.onnx", "2.onnx", "adapter"))
    moved(opened(base, first)).export(one)
    made = opened(one, second)
    assert abs(served(one) - served(base)).max() > 0.1
    assert_logits(made, served(one))
    assert ranks(made) == expected

    moved(made, seed=1).export(two)
    assert_logits(made, served(two))
    made.export_adapter(adapter)
    for model in base, one:  # the adapter holds both rounds
        assert_logits(opened(model, adapter), served(two))


@pytest.mark.slow
def test_token_rows_and_an_embeddings_adapter_go_on_too(base, tmp_path):
    first = LoRA(2, targets=["o_proj", "*.Gather"], trainable_token_indices=[9, 5])
    moved(made := opened(base, first)).export(one := tmp_path / "1.onnx")
    again = opened(one, LoRA(2, targets=first.targets))
    assert_same(again.parameters, made.parameters, 1e-6)
    assert_logits(again, served(one))


def test_a_quantized_convolution_goes_on_at_a_higher_rank(tmp_path):
    model = parse(
        """m (float[n,4,5] x) => (float[n,6,3] y) {
            w = DequantizeLinear(levels, scale) y = Conv<group = 2>(x, w)
        }""",
        levels=(normal(6, 2, 3) * 20).astype(np.int8),
        scale=np.float32(0.01),
    )
    feed = {"x": normal(2, 4, 5).astype("f")}
    moved(trainer(model, "mse", lora=LoRA(2, 3), kernels="portable")).export(tmp_path / "1.onnx")
    made = trainer(tmp_path / "1.onnx", "mse", lora=LoRA(3), kernels="portable")
    assert [x.shape for x in made.parameters.values()] == [(6, 2, 3), (6, 3, 1)]
    (expected,) = plain_session(tmp_path / "1.onnx").run(None, feed)
    np.testing.assert_allclose(made.predict(feed)["y"], expected, atol=1e-5)


@pytest.mark.slow
def test_another_adapter_does_not_take_the_place_of_the_models_own(base, tmp_path):
    moved(made := opened(base, LoRA(2))).export(tmp_path / "1.onnx")
    made.export_adapter(tmp_path / "adapter")
    with pytest.raises(OrtgradError, match="does not fit"):
        opened(tmp_path / "1.onnx", tmp_path / "adapter")


@pytest.mark.slow
def test_a_run_that_adapted_a_tied_last_layer_by_default_goes_on(base, tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(trainer_module, "Edits", lambda *given: Edits(*given, per_node=True))
        then = moved(opened(base, LoRA(2)))
    then.save_checkpoint(state := tmp_path / "state")
    now = opened(base, LoRA(2))
    assert "lm_head" in ranks(then).keys() - ranks(now).keys()
    now.load_checkpoint(state)
    assert_same(now.parameters, then.parameters)
    export_state(base, state, tmp_path / "tuned.onnx", lora=LoRA(2))
    assert_logits(then, served(tmp_path / "tuned.onnx"))
