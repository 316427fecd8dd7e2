from dataclasses import replace

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad import preview
from tests.data.text.common import IDS, LABELS, MASK, POSITIONS, save_folder, whole


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"text": "Yes it is"}, {}, "<s>⟦Yes it is</s>⟧"),
        ({"text": "Yes it is</s>"}, {}, "<s>⟦Yes it is</s>⟧"),
        ({"text": "Yes it is"}, {"add_eos": False}, "<s>⟦Yes it is⟧"),
        ({"text": "a cat is a cat"}, {"max_length": 4}, "<s>⟦a cat is⟧"),
        ({"prompt": "it is", "completion": " a cat"}, {}, "<s>it is⟦ a cat</s>⟧"),
    ],
)
def test_plain_text_ends(tmp_path, record, options, expected):
    shown = preview([record], tokenizer=save_folder(tmp_path), **options)
    assert str(shown).split("\n")[1] == expected


def test_a_prompt_to_predict_from_does_not_end(tmp_path):
    fields = [IDS, replace(LABELS, optional=True)]
    assert 1 not in whole([{"text": "a"}], fields, tokenizer=save_folder(tmp_path))["input_ids"][0]


def test_an_end_that_is_asked_for_must_be_known(tmp_path):
    (save_folder(tmp_path) / "tokenizer_config.json").unlink()
    with pytest.raises(OrtgradError, match="end-of-sequence"):
        whole([{"text": "a"}], tokenizer=tmp_path, add_eos=True)


@pytest.mark.parametrize(
    "first",
    [
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]},
        {"input_ids": [5, 6, 7], "assistant_masks": [False, True, True]},
        {"input_ids": [9, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "labels": [9, -100, 6, 7]},
    ],
)
def test_ready_ids_need_no_tokenizer(first):
    second = {key: values[-2:] for key, values in first.items()}
    assert whole([first, second], [IDS, MASK, POSITIONS, replace(LABELS, ignore_index=-100)]) == {
        "input_ids": [[5, 6, 7], [6, 7, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "position_ids": [[0, 1, 2], [0, 1, 0]],
        "target": [[-100, 6, 7], [6, 7, -100]],
    }


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"input_ids": [1, 2], "labels": [2]}, "differ in length in item 2"),
        ({"input_ids": [1, 2.5], "labels": [1, 2]}, "item 2 .* whole numbers"),
        ({"input_ids": [1, 2**70], "labels": [1, 2]}, "item 2 .* whole numbers"),
        ({"input_ids": [1, 8], "labels": [1, 2]}, "holds 8 in item 2 .* vocabulary"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "holds -1 in item 2"),
        ({"input_ids": [], "labels": []}, "item 2 .* is empty"),
        ({"input_ids": [1, 2]}, 'no key "labels" in item 2'),
    ],
)
def test_bad_ids_are_named(second, message):
    fields = [replace(IDS, valid=range(8)), replace(LABELS, valid=range(8))]
    with pytest.raises(OrtgradError, match=message):
        whole([{"input_ids": [1, 2], "labels": [1, 2]}, second], fields)


def test_packed_examples_share_rows():
    records = [{"input_ids": ids} for ids in ([1, 2], [3, 4, 5, 6], [7, 8])]
    mask = replace(MASK, shape=(None, 1, None, None), dtype=np.bool_)
    batch = whole(records, [IDS, mask, POSITIONS, LABELS], packing=True)
    assert batch["input_ids"] == [[3, 4, 5, 6], [1, 2, 7, 8]]
    assert batch["position_ids"] == [[0, 1, 2, 3], [0, 1, 0, 1]]
    assert batch["target"] == [[3, 4, 5, 6], [1, 2, -100, 8]]
    assert batch["attention_mask"][1] == [[[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]]
