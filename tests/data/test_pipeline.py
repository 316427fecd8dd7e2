"""Every kind of example from every source, and all of each example or a refusal."""

import csv
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import ortgrad
from ortgrad import OrtgradError
from ortgrad.data import DataOptions, Field, Sampler, dataset, open_data
from ortgrad.data.sources import json_lines
from ortgrad.data.sources import records as blocks
from ortgrad.settings import Settings, TextSettings
from tests.data.common import IDS, LABEL, X, read, save_tokenizer, write
from tests.data.text.common import chat, save_folder, save_lines

pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
pandas = pytest.importorskip("pandas")

TOKENS = replace(LABEL, shape=IDS.shape, valid=range(8))
SCORES = Field("target", np.float32, ("batch", 3), target=True)
DECODER = replace(IDS, name="decoder_input_ids")
CAUSAL = {"causal_lm": True}
TEMPLATE = "{% for m in messages %}{{ m.content }} [SEP] {% endfor %}"

# The records, what is read of them, and the batch. "good bad very film" are the tokens 4 to 7.
KINDS = {
    "class": (
        [{"text": "good, very", "label": "b"}, {"text": "bad", "label": "a"}],
        ([IDS, LABEL], {}),
        {"input_ids": [[2, 4, 0, 6, 3], [2, 5, 3, 1, 1]], "target": [1, 0]},
    ),
    "score": (
        [{"query": "good", "passage": "bad", "score": x} for x in (0.5, -2.0)],
        ([IDS, replace(SCORES, shape=("batch", 1))], {}),
        {"input_ids": [[2, 4, 3, 5, 3]] * 2, "target": [[0.5], [-2]]},
    ),
    "several classes": (
        [{"text": "good", "labels": ["c", "a"]}, {"text": "bad", "labels": ["b"]}],
        ([IDS, SCORES], {}),
        {"input_ids": [[2, 4, 3], [2, 5, 3]], "target": [[1, 0, 1], [0, 1, 0]]},
    ),
    "triplet": (
        [{"anchor": "good", "positive": "very", "negative": "bad"}] * 2,
        ([IDS], {"split_pairs": True, "rows_per_example": 3, "source_prefix": ["film ", ""]}),
        {"input_ids": [[2, 7, 4, 3], [2, 6, 3, 1], [2, 5, 3, 1]] * 2},
    ),
    "words": (
        [{"tokens": ["good", "bad"], "tags": ["O", "B"]}, {"tokens": ["film"], "tags": ["O"]}],
        ([IDS, TOKENS], {}),
        {
            "input_ids": [[2, 4, 5, 3], [2, 7, 3, 1]],
            "target": [[-100, 1, 0, -100], [-100, 1, -100, -100]],
        },
    ),
    "translation": (
        [{"instruction": "very", "input": x, "output": "bad"} for x in ("good", "")],
        ([IDS, DECODER, TOKENS], {"decoder_start": "film"}),
        {
            "input_ids": [[2, 6, 4, 3], [2, 6, 3, 1]],
            "decoder_input_ids": [[7, 5]] * 2,
            "target": [[5, 3]] * 2,
        },
    ),
    "completion": (
        [{"prompt": "good", "completion": " bad"}] * 2,
        ([IDS, TOKENS], CAUSAL),
        {"input_ids": [[2, 4, 5, 3]] * 2, "target": [[-100, -100, 5, 3]] * 2},
    ),
    "ids": (
        [{"input_ids": [4, 5]}, {"input_ids": [6]}],
        ([IDS, TOKENS], CAUSAL),
        {"input_ids": [[4, 5], [6, 1]], "target": [[4, 5], [6, -100]]},
    ),
    "numbers": (
        [{"a": 1, "b": 2.5, "target": "y"}, {"a": 3, "b": 4.0, "target": "x"}],
        ([X, LABEL], {}),
        {"x": [[1, 2.5], [3, 4]], "target": [1, 0]},
    ),
}


def as_csv(rows, folder):
    with (folder / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {k: json.dumps(x) if isinstance(x, list) else x for k, x in row.items()}
            )
    return folder / "a.csv"


def as_parquet(rows, folder, name="a.parquet"):
    parquet.write_table(pa.Table.from_pylist(rows), folder / name, 1)
    return folder / name


def as_shards(rows, folder):
    (folder := folder / "shards").mkdir()
    save_lines(folder / "0.jsonl", rows[:1])
    return as_parquet(rows[1:], folder, "1.parquet").parent


def as_hugging_face(rows, _):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


SOURCES = {
    "lines": lambda rows, folder: save_lines(folder / "a.jsonl", rows),
    "array": lambda rows, folder: write(folder / "a.json", json.dumps(rows, indent=1)),
    "csv": as_csv,
    "parquet": as_parquet,
    "shards": as_shards,
    "frame": lambda rows, _: pandas.DataFrame(rows),
    "records": lambda rows, _: rows,
    "columns": lambda rows, _: {key: [row[key] for row in rows] for key in rows[0]},
    "hugging face": pytest.param(as_hugging_face, marks=pytest.mark.slow),
}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_comes_from_every_source(tmp_path, monkeypatch, kind, source, streams):
    rows, (fields, options), expected = KINDS[kind]
    if streams:
        monkeypatch.setattr(dataset, "WINDOW_BYTES", 0)
        monkeypatch.setattr(blocks, "BLOCK_BYTES", 1)
    options = DataOptions(**options, tokenizer=save_tokenizer(tmp_path))
    data = open_data(source(rows, tmp_path), fields, options)
    assert data.in_memory == (not streams or kind == "numbers")
    (batch,) = data.batches(Sampler(8))
    assert {name: array.tolist() for name, array in batch.arrays.items()} == expected


@pytest.mark.slow
def test_declared_class_names_are_matched_to_the_models(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": ["good", "bad"], "label": [0, 1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["yes", "no"]))
    rows.to_parquet(tmp_path / "a.parquet")
    tokenizer = save_tokenizer(tmp_path)
    for source in rows, tmp_path / "a.parquet":
        assert ortgrad.find_classes(source) == ["yes", "no"]
        batch, _ = read(source, [IDS, LABEL], tokenizer=tokenizer, classes=["NO", "YES"])
        assert batch["target"].tolist() == [1, 0]


def test_a_translation_names_its_languages(tmp_path):
    rows = [{"translation": {"en": "good", "de": "bad"}}]
    options = {"tokenizer": save_tokenizer(tmp_path), "decoder_start": "film"}
    batch, _ = read(rows, [IDS, DECODER, TOKENS], columns="en", target="de", **options)
    assert batch["target"].tolist() == [[5, 3]]
    with pytest.raises(OrtgradError, match='only "en" and "de"'):
        read(rows, [IDS, DECODER, TOKENS], **options)


def test_a_first_text_is_not_taken_for_a_header(tmp_path):
    with pytest.raises(OrtgradError, match="a text or a header"):
        ortgrad.preview(write(tmp_path / "a.txt", "a\nit\n"), tokenizer=save_folder(tmp_path))


def test_a_cell_of_text_keeps_its_spaces(tmp_path):
    path = as_csv([{"prompt": "it is", "completion": " a cat "}], tmp_path)
    assert str(ortgrad.preview(path, tokenizer=save_folder(tmp_path))).endswith("⟦ a cat </s>⟧")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("record", "fields", "options", "option"),
    [
        (lambda x: {"text": x, "label": 0}, [IDS, LABEL], {}, "max_length"),
        (
            lambda x: {"tokens": x.split(), "tags": [0] * len(x.split())},
            [IDS, TOKENS],
            {},
            "max_length",
        ),
        (
            lambda x: {"source": "good", "target": x},
            [IDS, DECODER, TOKENS],
            {},
            "max_target_length",
        ),
        (lambda x: {"prompt": "good ", "completion": x}, [IDS, TOKENS], CAUSAL, "max_length"),
        (lambda x: {"messages": chat("good", x)}, [IDS, TOKENS], CAUSAL, "max_length"),
        (lambda x: {"input_ids": [4, 5] * len(x.split())}, [IDS, TOKENS], CAUSAL, "max_length"),
    ],
)
def test_a_text_past_the_models_limit_is_refused_by_its_line_or_cut_on_request(
    tmp_path, monkeypatch, record, fields, options, option, streams
):
    if streams:
        monkeypatch.setattr(dataset, "WINDOW_BYTES", 0)
    text = TextSettings(
        (tmp_path / save_tokenizer(tmp_path)).read_text(),
        special_tokens={"eos_token": "[SEP]"},
        max_positions=20,
        max_target_positions=20,
        chat_templates={"default": TEMPLATE},
        stop_tokens=["[SEP]"],
        decoder_start=[1],
    )
    path = save_lines(tmp_path / "a.jsonl", [record("bad"), record("bad"), record("bad " * 30)])
    with pytest.raises(OrtgradError, match=f"line 3 .* {option}=20"):
        open_data(path, fields, DataOptions(**options), Settings(text=text))
    data = open_data(path, fields, DataOptions(**options, **{option: 20}), Settings(text=text))
    (batch,) = data.batches(Sampler(8))
    assert max(array.shape[-1] for array in batch.arrays.values()) == 20


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_is_cut_as_a_whole_one_is_but_never_tokenized_whole(
    tmp_path, monkeypatch, side
):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(save_folder(tmp_path) / "tokenizer.json"))
    tokenizer.enable_truncation(50, direction=side)
    write(tmp_path / "tokenizer_config.json", json.dumps({"truncation_side": side}))
    text = " ".join(np.random.default_rng(0).choice(["a", "cat", "système", "Yes"], 20_000))
    expected, sizes, encode = tokenizer.encode(text).ids, [], Tokenizer.encode_batch

    def counting(self, texts, **options):
        sizes.extend(map(len, texts))
        return encode(self, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_batch", counting)
    batch, _ = read([text], [replace(IDS, valid=None)], tokenizer=tmp_path, max_length=50)
    assert batch["input_ids"].tolist() == [expected] and max(sizes) < len(text) / 20


def test_a_line_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "MOST_LINE_BYTES", 1 << 16)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 10)
    for before in 0, 2:
        path = save_lines(tmp_path / "a.jsonl", [{"text": "a"}] * before + [{"text": "a" * 10**7}])
        tracemalloc.start()
        with pytest.raises(OrtgradError, match=f"Line {before + 1} .* long"):
            read(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 10**6


def test_json_is_decoded_strictly(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"text": "é"}\n'.encode() * 5 + b'{"text": "\xe9"}\n')
    with pytest.raises(OrtgradError, match=r"Line 6 .* not UTF-8"):
        ortgrad.preview(path, tokenizer=save_folder(tmp_path))
    assert "⟦é</s>⟧" in str(ortgrad.preview(path, 5, tokenizer=tmp_path, encoding="cp1252"))


def test_a_blank_first_line_does_not_keep_a_file_from_streaming(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 10)
    path = write(tmp_path / "a.jsonl", "\ufeff\r\n\n" + '{"text": "a"}\n' * 9)
    assert len(list(json_lines.json_blocks(path, None))) == 9


ALPACA = {"instruction": "Add", "input": "it", "output": "Yes", "system": "cat"}


def test_alpaca_is_a_chat_where_there_is_a_template(tmp_path):
    folder = save_folder(tmp_path, "llama")
    shown = ortgrad.preview([ALPACA | {"history": [["is", "a"]]}], tokenizer=folder)
    same = {"messages": chat("is", "a", "Add\n\nit", "Yes", system="cat")}
    assert shown == ortgrad.preview([same], tokenizer=folder)
    (folder / "chat_template.jinja").unlink()
    assert str(ortgrad.preview([ALPACA], tokenizer=folder)).endswith(
        "cat\n\nAdd\n\nit⟦\n\nYes</s>⟧"
    )


@pytest.mark.parametrize("false", [False, "False"])
@pytest.mark.parametrize("row", [{"prompt": "a", "completion": "b"}, {"messages": chat("a", "b")}])
def test_an_answer_that_is_marked_bad_is_not_taught(tmp_path, row, false):
    with pytest.raises(OrtgradError, match=r'item 2 .* "label" false'):
        ortgrad.preview(
            [row | {"label": True}, row | {"label": false}], tokenizer=save_folder(tmp_path)
        )


@pytest.mark.parametrize("row", [{"text": "<s>a cat"}, {"prompt": "<s>a", "completion": " cat"}])
def test_a_text_that_has_its_start_token_gets_no_second(tmp_path, row):
    assert ortgrad.preview([row], tokenizer=save_folder(tmp_path)).tokens.count("<s>") == 1


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        ("class", "image_size"),
        ("class", "packing"),
        ("completion", "source_prefix"),
        ("numbers", "max_length"),
    ],
)
def test_an_option_that_the_job_would_ignore_is_an_error(tmp_path, kind, option):
    rows, (fields, options), _ = KINDS[kind]
    options = DataOptions(**options, tokenizer=save_tokenizer(tmp_path))
    with pytest.raises(OrtgradError, match=f'"{option}" would have no effect'):
        open_data(rows, fields, options, asked=[option])


def test_a_transcript_loses_no_letter(tmp_path):
    import soundfile

    soundfile.write(tmp_path / "a.wav", np.zeros(800), 16000)
    write(tmp_path / "vocab.json", json.dumps({"<pad>": 0, "|": 1, "A": 2}))
    fields = [Field("x", np.float32, (None, None)), TOKENS]
    with pytest.raises(OrtgradError, match=r'item 1 .* has "7"'):
        read(
            [{"audio": tmp_path / "a.wav", "text": "a 7"}],
            fields,
            tokenizer=tmp_path,
            sampling_rate=16000,
        )
