from dataclasses import replace

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import DataOptions, Field, open_data
from tests.data.common import IDS, LABEL, read, save_tokenizer, write

pytest.importorskip("tokenizers")

MASK, TYPES, POSITIONS = (
    Field(name, np.int32, IDS.shape)
    for name in ("attention_mask", "token_type_ids", "position_ids")
)
TOKEN_LABELS = replace(LABEL, shape=IDS.shape, valid=IDS.valid)
FIRST, SECOND = '{"text": "very good", "label": "pos"}', '{"text": "bad", "label": "neg"}'
LINES = f"{FIRST}\n{SECOND}\n"


@pytest.fixture
def text(tmp_path):
    def text(content, fields=(IDS, LABEL), **options):
        options = {"tokenizer": save_tokenizer(tmp_path)} | options
        batch, _ = read(write(tmp_path / "data.jsonl", content), fields, **options)
        assert all(batch[field.name].dtype == field.dtype for field in fields)
        return {name: array.tolist() for name, array in batch.items()}

    return text


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        f"\ufeff{FIRST}\r\n\r\n{SECOND}",
        LINES.encode("utf-16"),
        f"[\n{FIRST},\n{SECOND}\n]",
        LINES.replace("text", "Text").replace("label", "Label"),
        LINES.replace("text", "review"),
        LINES.replace('"pos"', "1").replace('"neg"', '"0"'),
        LINES.replace("very good", "very\u2028good"),
    ],
)
def test_classification(text, content):
    assert text(content, [IDS, MASK, POSITIONS, LABEL]) == {
        "input_ids": [[2, 6, 4, 3], [2, 5, 3, 1]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 1, 0]],
        "position_ids": [[0, 1, 2, 3], [0, 1, 2, 0]],
        "target": [1, 0],
    }


def test_pairs_with_a_score(text):
    score = Field("target", np.float32, ("batch", 1), target=True)
    line = '{"q": "good", "a": "film", "score": 0.5}'
    assert text(line, [IDS, TYPES, score], columns=["q", "a"], target="score") == {
        "input_ids": [[2, 4, 3, 7, 3]],
        "token_type_ids": [[0, 0, 0, 1, 1]],
        "target": [[0.5]],
    }


def test_a_language_models_target_is_its_tokens_without_the_padding(text):
    batch = text(LINES, [IDS, TOKEN_LABELS], causal_lm=True)
    assert batch["target"] == [[2, 6, 4, 3], [2, 5, 3, -100]]


def test_lengths(text, caplog):
    assert text(FIRST, [replace(IDS, shape=(1, 6))])["input_ids"] == [[2, 6, 4, 3, 1, 1]]
    assert text(FIRST.replace("good", "good film"), max_length=4)["input_ids"] == [[2, 6, 4, 3]]
    assert "1 of 1 texts are cut to 4" in caplog.text


def test_an_empty_share(tmp_path):
    save_tokenizer(tmp_path)
    options = DataOptions(tokenizer=str(tmp_path))
    data = open_data(write(tmp_path / "data.jsonl", FIRST), [IDS, LABEL], options)
    (batch,) = data.batches(4, rank=1, ranks=2)
    assert [len(array) for array in batch.arrays.values()] == [0, 0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "bad", ', "line 3 .* as JSON"),
        ('"bad"', "no JSON object in line 3"),
        ('{"label": 0}', 'no key "text" in line 3'),
        ('{"text": "bad"}', 'no key "label" in line 3'),
        ('{"text": null, "label": 0}', "line 3 .* not valid text"),
        ('{"text": "\\ud83d", "label": 0}', "line 3 .* not valid text"),
        ('{"text": "bad", "label": null}', "missing in line 3"),
        ('{"text": "bad", "label": [1]}', "label in line 3"),
        ('{"text": "bad", "label": -1}', "holds -1 in line 3"),
        ('{"text": "film", "label": 0}', "holds 7 in line 3 .* vocabulary"),
    ],
)
def test_bad_lines_are_named(text, line, message):
    with pytest.raises(OrtgradError, match=message):
        text('{"text": "good", "label": 1}\n\n' + line, [replace(IDS, valid=range(7)), LABEL])


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ([IDS, LABEL], {"tokenizer": None}, "needs the tokenizer option"),
        ([IDS, LABEL], {"tokenizer": "missing.json"}, "Cannot load the tokenizer"),
        ([IDS, LABEL], {"max_length": 2}, "at least 4"),
        ([IDS, TOKEN_LABELS], {}, "causal_lm"),
        ([IDS, Field("pixels", np.float32)], {}, "a tokenizer makes"),
    ],
)
def test_bad_requests_are_refused(text, fields, options, message):
    with pytest.raises(OrtgradError, match=message):
        text(LINES, fields, **options)
