"""Batches that are sized in tokens, and what a run tells of itself."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ortgrad import OrtgradError, optim
from ortgrad.cli import main
from ortgrad.data import Sampler
from tests.data.text.common import opened, save_lines
from tests.trainer.common import DATA as TABLE
from tests.trainer.common import assert_same, trainer
from tests.trainer.test_recipes import DATA, Rates, published, rates, tuner

LENGTHS = [*np.random.default_rng(0).integers(2, 14, size=49).tolist(), 45]


@pytest.fixture
def folder(tmp_path):
    return published(tmp_path / "model")


@pytest.fixture
def texts(tmp_path):
    random = np.random.default_rng(1)
    records = [{"input_ids": random.integers(9, size=n).tolist()} for n in LENGTHS]
    return save_lines(tmp_path / "texts.jsonl", records)


@pytest.fixture
def numbered(tmp_path):
    """Each example holds only its own number."""
    records = [{"input_ids": [number] * length} for number, length in enumerate(LENGTHS)]
    return save_lines(tmp_path / "numbered.jsonl", records)


def numbers(batches):
    return [batch.arrays["input_ids"][:, 0].tolist() for batch in batches]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("size", [4, 40])
def test_batches_fit_and_any_position_or_rank_finds_the_same(
    numbered, monkeypatch, streams, grouped, size
):
    if streams:
        monkeypatch.setattr("ortgrad.data.dataset.WINDOW_BYTES", 500)
    data, sampler = opened(numbered, group_by_length=grouped), Sampler(size, 3, batch_tokens=40)
    batches = list(data.batches(sampler))
    whole = numbers(batches)
    assert sorted(np.concatenate(whole)) == list(range(50)) and [49] in whole
    assert all(len(x) <= size for x in whole)
    assert all(x.arrays["input_ids"].size <= 40 or x.rows == 1 for x in batches)
    assert data.batch_count(sampler) == len(whole)
    assert numbers(data.batches(replace(sampler, epoch=1))) != whole
    for done, batch in enumerate(batches[:-1], start=1):
        assert numbers(data.batches(replace(sampler, start=batch.position))) == whole[done:]
    shares = [numbers(data.batches(replace(sampler, rank=n, ranks=2))) for n in range(2)]
    assert [a + b for a, b in zip(*shares, strict=True)] == whole


@pytest.mark.parametrize("then", [(40, 20), (3, None)])
@pytest.mark.parametrize("first", [(40, 40), (4, None)])
def test_an_epoch_may_go_on_with_other_limits(numbered, first, then):
    data = opened(numbered)
    done = list(data.batches(Sampler(first[0], 3, batch_tokens=first[1])))[:5]
    rest = Sampler(then[0], 3, start=done[-1].position, batch_tokens=then[1], grouped_for=first)
    assert sorted(np.concatenate(numbers([*done, *data.batches(rest)]))) == list(range(50))


def test_packed_examples_count_their_own_tokens(numbered):
    data = opened(numbered, packing=True, max_length=64)
    for batch in data.batches(Sampler(64, 0, batch_tokens=64)):
        assert len(batch.arrays["input_ids"]) == 1


@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_schedule_ends_with_the_run_and_a_resumed_run_is_the_same(
    folder, texts, tmp_path, accumulate
):
    whole, seen = tuner(folder, accumulate=accumulate), Rates()
    last = whole.fit(texts, epochs=3, batch_tokens=30, callbacks=[seen])[-1]
    assert last.batches == last.total_batches
    decaying = whole.steps - (whole.steps / 10 - 1)
    assert seen.shares[-1] == pytest.approx(1 / decaying, rel=1e-4)
    run = {"epochs": 3, "checkpoint": tmp_path / "run"}
    rates(tuner(folder, accumulate=accumulate), texts, most=7, batch_tokens=30, **run)
    resumed = tuner(folder, accumulate=accumulate)
    resumed.fit(texts, resume=True, **run)
    assert_same(resumed.parameters, whole.parameters)


def test_accumulated_batches_make_the_update_of_one(folder, texts):
    one, many = (tuner(folder, optim.SGD(1), accumulate=n) for n in (1, 50))
    one.fit(texts, batch_size=50)
    many.fit(texts, batch_tokens=30)
    assert_same(one.parameters, many.parameters, 1e-5)
    assert many.evaluate(texts, batch_tokens=30) == pytest.approx(one.evaluate(texts, 50), 1e-5)


def test_long_examples_get_smaller_batches_unless_a_size_is_given(folder):
    ids = np.ones((8, 1000), int)
    assert tuner(folder).fit({"input_ids": ids, "target": ids})[-1].batches == 4
    assert tuner(folder).fit({"input_ids": ids, "target": ids}, batch_size=8)[-1].batches == 1


def test_data_without_tokens_to_count_is_refused(folder):
    for made, data in [(trainer(), TABLE), (tuner(folder), [DATA])]:
        with pytest.raises(OrtgradError, match="needs texts or token ids"):
            made.fit(data, batch_tokens=64)
    with pytest.raises(OrtgradError, match="batch_tokens is 0"):
        tuner(folder).fit(DATA, batch_tokens=0)


def test_the_command_tells_its_recipe_first_loss_and_speed(folder, texts, tmp_path, capsys):
    before = tuner(folder).evaluate(texts)["loss"]
    words = f"train {folder} --data {texts} -o {tmp_path}/out --kernels portable --json".split()
    assert main([*words, "--lr", "0.01", "--batch-tokens", "4000", "--epochs", "30"]) == 0
    result, told = capsys.readouterr()
    assert "Training 88 parameters (language model, full fine-tuning) for 30 steps." in told
    assert (
        "AdamW, learning rate 0.01, warm-up over 3 steps, linear decay, clip norm 1, "
        "weight decay 0; batches of at most 4000 tokens." in told
    )
    assert f"Loss before training: {before:.4g}" in told and "tokens/s" in told
    result = json.loads(result)
    assert result["initial_loss"] == pytest.approx(before, 1e-5)
    assert result["trained_parameters"] == 88 and result["tokens_per_second"] > 0
