import json
from dataclasses import replace

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import DataOptions, Field, Sampler, open_data
from tests.data.common import IDS, LABEL, VOCABULARY, read, save_tokenizer, write

tokenizers = pytest.importorskip("tokenizers")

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
    (batch,) = data.batches(Sampler(4, rank=1, ranks=2))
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


def lines(*records):
    return "\n".join(map(json.dumps, records))


def changed_tokenizer(folder, change):
    tokenizer = tokenizers.Tokenizer.from_file(save_tokenizer(folder))
    change(tokenizer)
    tokenizer.save(path := str(folder / "changed.json"))
    return tokenizer, path


def test_objects_may_span_lines_and_files_may_be_joined(text):
    spread = json.dumps(json.loads(FIRST), indent=2)
    assert text(f"\ufeff{spread}\n\ufeff{SECOND}\n") == text(LINES)
    with pytest.raises(OrtgradError, match=r"starts on line 5 .* line 6 column"):
        text(f'{spread}\n{{"text": "bad",\n{SECOND}')


def test_several_keys_make_a_vector_of_targets(text):
    scores = Field("target", np.float32, ("batch", 2), target=True)
    line = lines({"text": "bad", "u": 1, "v": 2.5})
    assert text(line, [IDS, scores], target=["v", "u"])["target"] == [[2.5, 1]]


def test_keys_that_are_left_out_are_named(text, caplog):
    content = LINES + lines({"text": "film", "author": "good", "label": "pos"})
    text(content, columns=["text"])
    assert not caplog.text
    text(content)
    assert 'leaving out "author"' in caplog.text


@pytest.mark.parametrize("key", ["text_pair", "instruction", "input", "system", "history"])
def test_a_key_that_carries_meaning_is_not_left_out(text, key):
    content = LINES + lines({"text": "film", key: "good", "label": "pos"})
    with pytest.raises(OrtgradError, match=f'"{key}" in line 3 .* columns'):
        text(content)
    assert len(text(content, columns=["text"])["target"]) == 3


@pytest.mark.parametrize(
    "chat",
    [
        {"messages": [{"role": "user", "content": "good"}], "source": "film"},
        {"conversations": [{"from": "human", "value": "good"}], "id": "film"},
        {"messages": [{"role": "user", "content": "good"}]},
    ],
)
def test_chat_lines_do_not_train_on_another_key(text, chat):
    with pytest.raises(OrtgradError, match="chat template"):
        text(lines(chat), [IDS, TOKEN_LABELS], causal_lm=True)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ({"prompt": "very good", "completion": " bad film"}, {}),
        ({"prompt": "very good", "completion": "bad film"}, {"target": "completion"}),
        ({"prompt": "very good ", "completion": "bad film"}, {"target": "target"}),
        ({"q": "very good", "a": " bad film"}, {"target": "a"}),
        ({"q": "very good", "a": " bad film", "id": "7"}, {"target": "a", "columns": ["q", "a"]}),
    ],
)
def test_the_loss_covers_the_completion_alone(text, line, options):
    assert text(lines(line), [IDS, TOKEN_LABELS], causal_lm=True, **options) == {
        "input_ids": [[2, 6, 4, 5, 7, 3]],
        "target": [[-100, -100, -100, 5, 7, 3]],
    }


def test_completions_that_are_cut(text, tmp_path, caplog):
    line = lines(record := {"prompt": "very very good", "completion": " bad film"})
    given = {"fields": [IDS, TOKEN_LABELS], "causal_lm": True, "max_length": 5}
    with pytest.raises(OrtgradError, match="nothing to learn"):
        text(line, **given)
    both = lines(record, {"prompt": "good", "completion": " film"})
    assert text(both, **given)["target"][0] == [-100] * 5
    assert "1 of 2 completions are empty or wholly cut off" in caplog.text
    _, path = changed_tokenizer(tmp_path, lambda t: t.enable_truncation(9, direction="left"))
    assert text(line, tokenizer=path, **given) == {
        "input_ids": [[2, 4, 5, 7, 3]],
        "target": [[-100, -100, 5, 7, 3]],
    }


@pytest.mark.parametrize(
    ("labels", "groups", "said"),
    [
        (None, [0, 0, 1, 1, 2, 2], ""),
        ([1, 0, 1], [0, 0, 1, 2, 3, 3], "0 that they do not"),
        ([7, 2, 7], [0, 0, 1, 1, 0, 0], "the same value belong together"),
        (["b", "a", "b"], [0, 0, 1, 1, 0, 0], "the same value belong together"),
    ],
)
def test_split_pairs_are_rows_that_belong_together(text, caplog, labels, groups, said):
    words = [("good", "very"), ("bad", "film"), ("film", "good")]
    records = [{"sentence1": a, "sentence2": b} for a, b in words]
    for record, label in zip(records, labels or (), strict=False):
        record["label"] = label
    batch = text(lines(*records), [IDS, replace(LABEL, valid=None)], split_pairs=True)
    assert batch["input_ids"] == [[2, word, 3] for word in (4, 6, 5, 7, 7, 4)]
    np.testing.assert_array_equal(*(np.equal.outer(x, x) for x in (batch["target"], groups)))
    assert said in caplog.text


def test_a_negative_has_no_partner(text):
    line = lines({"anchor": "good", "positive": "very", "negative": "bad"})
    anchor, positive, negative = text(line, split_pairs=True)["target"]
    assert anchor == positive != negative
    with pytest.raises(OrtgradError, match="batch size of 1,"):
        text(f"{line}\n{line}", [replace(IDS, shape=(4, 5))], split_pairs=True)


@pytest.mark.parametrize("direction", ["left", "right"])
@pytest.mark.parametrize("processor", ["bert", "roberta", "template", "none"])
def test_texts_are_cut_as_the_tokenizer_cuts_them(text, tmp_path, direction, processor):
    made = tokenizers.processors
    processors = {
        "bert": made.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
        "roberta": made.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2)),
        "template": made.TemplateProcessing("$A [SEP]", "$A [SEP] $B:1", [("[SEP]", 3)]),
        "none": made.Sequence([]),
    }

    def change(tokenizer):
        tokenizer.post_processor = processors[processor]
        tokenizer.enable_truncation(9, direction=direction)
        tokenizer.enable_padding(direction=direction, pad_id=1)

    tokenizer, path = changed_tokenizer(tmp_path, change)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(VOCABULARY[4:], length)) for length in (1, 4, 9, 10, 11, 25, 30)]
    for items in ([(a,) for a in texts], [(a, b) for a in texts for b in texts]):
        content = lines(*(dict(zip(("text", "text_pair"), x, strict=False)) for x in items))
        expected = tokenizer.encode_batch([x if len(x) == 2 else x[0] for x in items])
        assert text(content, [IDS, MASK, TYPES], tokenizer=path, max_length=9) == {
            "input_ids": [x.ids for x in expected],
            "attention_mask": [x.attention_mask for x in expected],
            "token_type_ids": [x.type_ids for x in expected],
        }


def test_truncation_that_was_left_in_the_tokenizer_cuts_nothing(text, tmp_path):
    _, path = changed_tokenizer(tmp_path, lambda t: t.enable_truncation(4))
    line = lines({"text": "very very good film"})
    assert text(line, [IDS], tokenizer=path)["input_ids"] == [[2, 6, 6, 4, 7, 3]]


def test_the_pieces_cut_from_a_pair_are_not_combined(text, monkeypatch):
    post_process, pieces = tokenizers.Tokenizer.post_process, []

    def counting(*arguments):
        pieces.append(len((whole := post_process(*arguments)).overflowing))
        return whole

    monkeypatch.setattr(tokenizers.Tokenizer, "post_process", counting)
    text(lines({"text": "good " * 2000, "text_pair": "bad " * 2000}), [IDS], max_length=32)
    assert pieces[0] < 16  # of 19,000 or so


@pytest.mark.parametrize(
    ("whole", "lacking", "options"),
    [
        ({"sentence1": "good", "sentence2": "bad", "label": 0}, "sentence1", {}),
        ({"sentence1": "good", "sentence2": "bad", "label": 0}, "label", {"split_pairs": True}),
        ({"prompt": "good", "completion": " bad"}, "completion", {"causal_lm": True}),
    ],
)
def test_a_first_line_that_lacks_a_key_does_not_decide(text, whole, lacking, options):
    first = {key: value for key, value in whole.items() if key != lacking}
    target = TOKEN_LABELS if "causal_lm" in options else LABEL
    with pytest.raises(OrtgradError, match=f'no key "{lacking}" in line 1'):
        text(lines(first, whole), [IDS, target], **options)


def test_a_prompts_last_space_goes_with_the_completions_first_word(text, tmp_path):
    words = {"▁": 0, "▁good": 1, "▁film": 2}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "▁"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.save(path := str(tmp_path / "spaces.json"))
    line = lines({"prompt": "good ", "completion": "film"})
    assert text(line, [IDS, TOKEN_LABELS], causal_lm=True, tokenizer=path) == {
        "input_ids": [[1, 2]],
        "target": [[-100, 2]],
    }
