import tracemalloc
from collections import UserList

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import Sampler, dataset
from ortgrad.data.sources import records as blocks
from tests.data.text.common import opened, save_lines

ROWS = 300


def records(first, end):
    """An example's tokens are its number."""
    return [{"input_ids": [n] * (2 + n * 7 % 31)} for n in range(first, end)]


def numbers(batches):
    return [batch.arrays["input_ids"][:, 0].tolist() for batch in batches]


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(dataset, "WINDOW_BYTES", 12_000)


@pytest.fixture(params=["in memory", "jsonl", "parquet"])
def data(request, tmp_path):
    if request.param != "in memory":
        request.getfixturevalue("small_windows")
    for shard, rows in enumerate([records(0, 130), records(130, 131), records(131, ROWS)]):
        if request.param == "parquet":
            pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
            parquet.write_table(pa.Table.from_pylist(rows), tmp_path / f"{shard}.parquet", 20)
        else:
            save_lines(tmp_path / f"{shard}.jsonl", rows)
    data = opened(tmp_path)
    assert data.in_memory == (request.param == "in memory")
    return data


def test_every_epoch_has_each_example_once_in_an_order_of_its_own(data):
    assert np.concatenate(numbers(data.batches(Sampler(8)))).tolist() == list(range(ROWS))
    first, second = (numbers(data.batches(Sampler(8, seed=1, epoch=epoch))) for epoch in range(2))
    assert [len(batch) for batch in first] == [8] * 37 + [4] and data.batch_count(Sampler(8)) == 38
    for order in map(np.concatenate, (first, second)):
        assert sorted(order) == list(range(ROWS))
        assert np.median(np.abs(np.diff(order))) > 10
    assert not {*map(frozenset, first)} & {*map(frozenset, second)}


def test_it_resumes_after_any_batch_on_any_number_of_ranks(data):
    batches = list(data.batches(Sampler(32, seed=3, epoch=2)))
    for done, batch in enumerate(batches, start=1):
        shares = [
            numbers(
                data.batches(Sampler(32, seed=3, epoch=2, start=batch.position, rank=rank, ranks=2))
            )
            for rank in range(2)
        ]
        assert [a + b for a, b in zip(*shares, strict=True)] == numbers(batches[done:])


def test_a_split_parts_the_examples(data):
    kept, held_out = (
        np.concatenate(numbers(x.batches(Sampler(8, seed=0)))) for x in data.split(0.1)
    )
    assert len(held_out) == 30 and sorted([*kept, *held_out]) == list(range(ROWS))
    assert np.ptp(held_out) > ROWS * 0.7


def test_records_that_are_fetched_by_index_stream_too(monkeypatch, small_windows):
    class HuggingFaceDataset(UserList):
        features = ("input_ids",)

    monkeypatch.setattr(blocks, "BLOCK_ROWS", 7)
    data = opened(HuggingFaceDataset(records(0, ROWS)))
    assert not data.in_memory
    assert sorted(np.concatenate(numbers(data.batches(Sampler(8, seed=0))))) == list(range(ROWS))


def test_grouping_saves_padding():
    def padding(**options):
        batches = opened(records(0, ROWS), **options).batches(Sampler(4, seed=0))
        return sum((batch.arrays["attention_mask"] == 0).sum() for batch in batches)

    assert padding() < padding(group_by_length=False) / 4


@pytest.mark.slow
def test_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(dataset, "WINDOW_BYTES", 100_000)

    def peak(rows):
        path = save_lines(tmp_path / "a.jsonl", [{"input_ids": [1] * 300}] * rows)
        tracemalloc.start()
        try:
            assert sum(batch.rows for batch in opened(path).batches(Sampler(8, seed=0))) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < 1.2 * peak(500)


def test_a_bad_line_deep_in_a_shard_is_named_on_opening(tmp_path, small_windows):
    path = save_lines(tmp_path / "a.jsonl", records(0, ROWS))
    path.write_text(path.read_text() + "\n{oops\n")
    with pytest.raises(OrtgradError, match=r"line 302 of .* line 302 column 2"):
        opened(path)


def test_a_file_that_changes_is_noticed(tmp_path, small_windows):
    data = opened(save_lines(tmp_path / "a.jsonl", records(0, ROWS)))
    (tmp_path / "a.jsonl").write_text("")
    with pytest.raises(OrtgradError, match="has changed"):
        next(data.batches(Sampler(8)))


def test_splits_are_not_mixed_and_a_pattern_picks_one(tmp_path):
    for name, first in [("train-0", 0), ("train-1", 2), ("test-0", 4)]:
        save_lines(tmp_path / f"{name}.jsonl", records(first, first + 2))
    with pytest.raises(OrtgradError, match="holds the splits"):
        opened(tmp_path)
    assert numbers(opened(tmp_path / "train-*.jsonl").batches(Sampler(8))) == [[0, 1, 2, 3]]
