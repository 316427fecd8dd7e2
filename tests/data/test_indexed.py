"""Map-style datasets."""

import random

import numpy as np
import pytest
import torch

from ortgrad import OrtgradError
from ortgrad.data import Field, Sampler, open_data
from tests.data.common import IDS, LABEL, X, arrays, read
from tests.trainer.common import DATA, assert_same, trainer


class Examples:
    def __init__(self, count, example):
        self.count, self.example = count, example

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.example(index)


@pytest.mark.parametrize(
    "dataset",
    [
        torch.utils.data.TensorDataset(*map(torch.tensor, DATA.values())),
        list(zip(*DATA.values(), strict=True)),
        Examples(40, lambda i: {"x": DATA["x"][i].tolist(), "label": int(DATA["target"][i])}),
    ],
)
def test_a_dataset_trains_as_its_arrays_do(dataset):
    made, twin = trainer(), trainer()
    assert made.fit(dataset, 2, 7, validation=0.2) == twin.fit(DATA, 2, 7, validation=0.2)
    assert_same(made.parameters, twin.parameters)
    assert_same(made.predict(dataset), twin.predict(DATA["x"], 32))


def test_a_dataset_may_refill_one_buffer():
    buffer = np.empty(2, np.float32)

    def example(index):
        buffer[:] = 2 * index, 2 * index + 1
        return buffer, index % 3

    assert_same(read(Examples(10, example))[0], arrays())


def test_random_transforms_repeat_for_a_seed_and_an_epoch_and_leave_the_generators_alone():
    def draws():
        return [random.random(), np.random.rand(), torch.rand(()).item()]

    def epoch(size, **where):
        data = open_data(Examples(6, lambda _: (draws(),)), [Field("x", np.float32, (None, 3))])
        batches = data.batches(Sampler(size, augmentation_seed=0, **where))
        return np.concatenate([x.arrays["x"] for x in batches])

    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    whole = epoch(6)
    assert len(np.unique([whole, epoch(6, epoch=1)])) == 36
    np.testing.assert_array_equal(epoch(3, start=2), whole[2:])
    np.testing.assert_array_equal(epoch(6, rank=1, ranks=2), whole[3:])
    assert epoch(1, rank=1, ranks=2).shape == (0, 3)
    assert states == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


def test_tokens_are_padded_where_a_mask_can_hide_that():
    mask = Field("attention_mask", np.int64, IDS.shape)
    tags = Field("target", np.int64, IDS.shape, range(3), ignore_index=-100, target=True)
    examples = [
        {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [2] * len(ids)}
        for ids in ([4], [5, 6])
    ]
    assert {key: x.tolist() for key, x in read(examples, [IDS, mask, tags])[0].items()} == {
        "input_ids": [[4, 0], [5, 6]],
        "attention_mask": [[1, 0], [1, 1]],
        "target": [[2, -100], [2, 2]],
    }
    with pytest.raises(OrtgradError, match="Examples 0 and 1 cannot share a batch"):
        read([([4], 0), ([5, 6], 1)], [IDS, LABEL])


@pytest.mark.parametrize(
    ("count", "example", "message"),
    [
        (0, None, "is empty"),
        (5, lambda i: ([0, 0], i), "holds 3 in example 3"),
        (5, lambda i: ([0, 0], "cat"), "name every class"),
        (5, lambda i: {"x": [0, 0]} if i == 2 else ([0, 0], 0), "In example 2 .* lacks"),
    ],
)
def test_a_bad_example_is_named(count, example, message):
    with pytest.raises(OrtgradError, match=message):
        read(Examples(count, example), [X, LABEL])
