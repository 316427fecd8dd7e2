"""What a folder says. Transformers' loaders are the reference for tokens."""

import json
import random
import subprocess
import sys
from copy import deepcopy

import pytest
from tokenizers import Tokenizer

from ortgrad import Head, OrtgradError
from ortgrad.model.edits import Edits, load_edited
from ortgrad.settings import Job, Settings, with_options
from ortgrad.settings.writer import rewritten
from tests.settings.folders import (
    CLASSIFIER,
    TEMPLATE,
    WORDS,
    classifier,
    put,
    read,
    sentence_files,
    tokenizer_files,
    word_level,
)

LABELS = {"id2label": {"1": "good", "0": "bad"}}
TEXT = "Ab é ba"


def loaded(folder):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)


def ids(settings, *texts):
    return Tokenizer.from_str(settings.text.definition).encode(*texts).ids


def vocabulary_files(family):
    if family == "bert":
        words = "[PAD] [UNK] [CLS] [SEP] [MASK] A a b ##b ##a e é".split()
        return {"vocab.txt": "\n".join(words) + "\n"}
    pieces = "<s> <pad> </s> <unk> <mask> <|endoftext|> A a b Ġ Ã © ba Ġba".split()
    return {
        "vocab.json": {piece: n for n, piece in enumerate(pieces)},
        "merges.txt": "#version: 0.2\nb a\nĠ ba\n",
    }


@pytest.mark.slow
@pytest.mark.parametrize("has_definition", [False, True])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {}),
        ("bert", {"do_lower_case": False}),
        ("bert", {"do_lower_case": True, "strip_accents": False, "padding_side": "left"}),
        ("roberta", {}),
        ("roberta", {"add_prefix_space": True, "truncation_side": "left"}),
        ("gpt2", {"add_prefix_space": True, "pad_token": "<pad>"}),
    ],
)
def test_tokens_are_those_of_transformers(tmp_path, family, config, has_definition):
    put(tmp_path, {"config.json": {"model_type": family}, **vocabulary_files(family)})
    if has_definition:  # which the config then contradicts
        put(tmp_path, {"tokenizer.json": loaded(tmp_path).backend_tokenizer.to_str()})
    put(tmp_path, {"tokenizer_config.json": config})
    theirs, ours = loaded(tmp_path), read(tmp_path)
    for texts in ([TEXT], [TEXT, f"a{theirs.pad_token}b"]):
        assert ids(ours, *texts) == theirs(*texts)["input_ids"]
    assert ours.text.pad_id == theirs.pad_token_id
    assert ours.text.special_tokens == theirs.special_tokens_map
    assert (ours.text.padding_side, ours.text.truncation_side) == (
        theirs.padding_side,
        theirs.truncation_side,
    )


def translator(folder, name, **config):
    transformers = pytest.importorskip("transformers")
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"]
    if name == "Nllb":
        made = transformers.NllbTokenizer({x: n for n, x in enumerate(pieces)}, [])
    else:
        made = getattr(transformers, f"{name}Tokenizer")([(x, -1.0) for x in pieces])
    made.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer_config.json").read_text())
    model = {"is_encoder_decoder": True} | (
        {} if name == "MBart" else {"decoder_start_token_id": 2}
    )
    return put(folder, {"tokenizer_config.json": saved | config, "config.json": model})


def target(settings, text):
    own = settings.text
    inner = Tokenizer.from_str(own.definition).encode(text, add_special_tokens=False).ids
    return [*own.target_prefix, *inner, *own.target_suffix]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Nllb", {"src_lang": "fra_Latn", "tgt_lang": "deu_Latn"}),
        ("Nllb", {"src_lang": "fra_Latn", "tgt_lang": "deu_Latn", "legacy_behaviour": True}),
        ("MBart", {"src_lang": "fr_XX", "tgt_lang": "de_DE"}),
        ("MBart50", {"src_lang": "fr_XX", "tgt_lang": "de_DE"}),
    ],
)
def test_a_translation_has_its_languages(tmp_path, name, config):
    ours = read(translator(tmp_path, name, **config))
    theirs = loaded(tmp_path)("a b", text_target="b a")
    assert (ids(ours, "a b"), target(ours, "b a")) == (theirs["input_ids"], theirs["labels"])
    assert ours.text.decoder_start == ([2] if name == "Nllb" else theirs["labels"][-1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "language"),
    [("Nllb", "</s>deu_Latn", "deu_Latn"), ("MBart", "de_DE", "de_DE")],
)
def test_a_missing_language_is_asked_for_and_then_written(tmp_path, name, start, language):
    found = read(translator(tmp_path / "base", name))
    assert "decoder_start" in found.text.target_problem
    given = with_options(found, {"decoder_start": start})
    assert given.text.target_problem is None
    put(tmp_path / "tuned", {n: file.content for n, file in rewritten(given, found.files).items()})
    theirs = loaded(tmp_path / "tuned")
    assert theirs.tgt_lang == language
    labels = theirs(text_target="a")["input_ids"]
    assert [*given.text.decoder_start, *target(given, "a")][1:] == labels


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"language": "German", "task": "translate"},
        {"language": "zh", "predict_timestamps": True},
    ],
)
def test_a_transcript_starts_as_whispers_tokenizer_starts_it(tmp_path, config):
    names = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "notimestamps"]
    pieces = ["a", "<|endoftext|>", *(f"<|{name}|>" for name in names)]
    files = {"vocab.json": {x: n for n, x in enumerate(pieces)}, "merges.txt": "#version: 0.2\n"}
    put(
        tmp_path,
        files | {"config.json": {"model_type": "whisper"}, "tokenizer_config.json": config},
    )
    assert target(read(tmp_path), "a") == loaded(tmp_path)("a")["input_ids"]
    put(tmp_path, {"generation_config.json": {"is_multilingual": True}})
    assert bool(read(tmp_path).text.target_problem) == (not config)


@pytest.mark.parametrize(
    ("config", "usual", "expected"),
    [
        ({"max_position_embeddings": 512}, 1e30, (512, 512, None)),
        ({"max_position_embeddings": 512}, 128, (128, 512, None)),
        ({"model_type": "roberta", "max_position_embeddings": 514}, None, (512, 512, None)),
        (
            {"model_type": "t5", "n_positions": 512, "is_encoder_decoder": True},
            512,
            (512, None, None),
        ),
        ({"max_position_embeddings": 64, "is_encoder_decoder": True}, None, (64, 64, 64)),
        ({"text_config": {"max_position_embeddings": 77}}, None, (77, 77, None)),
        ({"max_target_positions": 448}, None, (None, None, 448)),
        ({"max_position_embeddings": -1}, None, (None, None, None)),
    ],
)
def test_limits(tmp_path, config, usual, expected):
    found = read(put(tmp_path, {"config.json": config, **tokenizer_files(model_max_length=usual)}))
    text = found.text
    assert (text.max_positions, text.position_limit, text.max_target_positions) == expected
    raised = with_options(found, {"max_length": 600}).text.max_positions
    assert raised == (text.max_positions and (text.position_limit or 600))


def test_lengths_left_in_a_tokenizer_are_no_limit(tmp_path):
    made = word_level()
    made.enable_truncation(2, direction="left")
    made.enable_padding(direction="left", pad_id=3, pad_token="b", length=9)
    found = read(put(tmp_path, {"onnx/tokenizer.json": made.to_str()}))
    assert ids(found, "a b c a") == [2, 3, 4, 2]
    text = found.text
    assert (text.max_positions, text.pad_id) == (None, 3)
    assert text.padding_side == text.truncation_side == "left"


@pytest.mark.parametrize(("keys", "pad"), [({"use_cache": True}, "<end>"), ({}, "<pad>")])
def test_a_decoders_classifier_is_padded_with_the_token_that_it_skips(tmp_path, keys, pad):
    config = CLASSIFIER | keys | {"pad_token_id": WORDS.index("<end>")}
    put(tmp_path, {"config.json": config, **tokenizer_files(pad_token="<pad>")})
    assert WORDS[read(tmp_path).text.pad_id] == pad


def test_stop_tokens_and_templates_come_from_every_file(tmp_path):
    named = [{"name": "default", "template": "old"}, {"name": "rag", "template": "r"}]
    files = {
        "generation_config.json": b'\xef\xbb\xbf{"eos_token_id": [7, 6, 99]}',
        "genai_config.json": {"model": {"eos_token_id": 0, "context_length": 64}},
        "chat_template.jinja": TEMPLATE,
        "additional_chat_templates/tool_use.jinja": "t",
    }
    text = read(put(tmp_path, files | tokenizer_files(chat_template=named))).text
    assert (text.stop_tokens, text.max_positions) == (["<end>", "!", "<stop>"], 64)
    assert text.chat_templates == {"default": TEMPLATE, "rag": "r", "tool_use": "t"}


@pytest.mark.parametrize(
    ("config", "job"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, Job("causal_lm")),
        ({"architectures": ["HubertForCTC"], "pad_token_id": 3}, Job("ctc", {"blank": 3})),
        (CLASSIFIER | {"id2label": {"0": "LABEL_0"}}, Job("mse")),
        (CLASSIFIER | {"num_labels": 1, "sentence_transformers": {}}, Job("bce_with_logits")),
        (CLASSIFIER | {"problem_type": "multi_label_classification"}, Job("bce_with_logits")),
        (CLASSIFIER | LABELS, Job()),
    ],
)
def test_the_job(tmp_path, config, job):
    assert read(put(tmp_path, {"config.json": config})).job == job


@pytest.mark.parametrize(
    ("pooling", "more", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, (), "first"),
        ({"pooling_mode": "lasttoken"}, ("Normalize",), "last"),
        ({"pooling_mode": "weightedmean"}, (), "weighted_mean"),
        ({"pooling_mode": ["mean", "max"]}, (), None),
        ({"pooling_mode": "mean"}, ("Dense",), None),
        ({"pooling_mode": "mean", "include_prompt": False}, (), None),
    ],
)
def test_sentence_transformers(tmp_path, pooling, more, expected):
    files = {
        "config_sentence_transformers.json": {"prompts": {"query": "q: ", "passage": "p: "}},
        "sentence_bert_config.json": {"max_seq_length": 9, "do_lower_case": True},
    }
    found = read(put(tmp_path, files | sentence_files(pooling, *more) | tokenizer_files()))
    assert (None if found.unpoolable else found.pooling) == expected
    assert (found.normalize, found.job.loss) == ("Normalize" in more, "multiple_negatives")
    assert found.text.prompts == {"query": "q: ", "document": "p: "}
    assert (found.text.max_positions, ids(found, "A b")) == (9, [2, 3])


@pytest.mark.parametrize(
    ("config", "outputs", "head", "classes"),
    [
        (LABELS, 2, None, ["bad", "good"]),
        (LABELS, 3, None, None),
        (LABELS, 2, Head(2), None),
        ({"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}, 2, None, None),
    ],
)
def test_classes_are_those_of_the_outputs(tmp_path, config, outputs, head, classes):
    base = put(tmp_path / "base", {"config.json": config, "model.onnx": classifier(outputs)})
    assert load_edited(base, Edits(head)).settings.classes == classes
    bare = load_edited(classifier(outputs), Edits(head)).settings
    put(base, tokenizer_files())
    assert with_options(bare, {"tokenizer": str(base)}).classes == classes


@pytest.mark.parametrize(
    ("name", "config", "is_read"),
    [
        ("model.onnx", CLASSIFIER | LABELS, True),
        ("onnx/model_quantized.onnx", CLASSIFIER | LABELS, True),
        ("other.onnx", CLASSIFIER | LABELS, False),
        ("model.onnx", LABELS, False),
        ("model.onnx", "// not a model's", False),
    ],
)
def test_a_file_has_the_settings_of_a_folder_that_is_plainly_its_own(
    tmp_path, name, config, is_read
):
    put(tmp_path, {"config.json": config, name: classifier()})
    assert bool(load_edited(tmp_path / name).settings.classes) == is_read


def test_another_tokenizer_leaves_what_only_the_model_says(tmp_path):
    own = {"config.json": LABELS | {"max_position_embeddings": 32}, "chat_template.jinja": "x"}
    found = read(put(tmp_path / "model", own | tokenizer_files()))
    other = {"config.json": {"n_positions": 8}, "any.json": word_level(WORDS[::-1]).to_str()}
    given = with_options(found, {"tokenizer": str(put(tmp_path / "other", other) / "any.json")})
    assert (given.classes, given.text.max_positions) == (["bad", "good"], 32)
    assert (ids(given, "a"), given.text.chat_templates) == ([5], {})


def test_the_hub_is_asked_once(tmp_path, monkeypatch):
    asked = []
    put(tmp_path, tokenizer_files())
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or tmp_path
    )
    for _ in range(2):
        assert with_options(Settings(), {"tokenizer": f"a/{tmp_path.name}"}).text.definition
    assert len(asked) == 1


@pytest.mark.parametrize("option", ["tokenizer", "preprocessor", "chat_template"])
def test_a_missing_file_is_refused(tmp_path, option):
    for path in (tmp_path / "missing.json", tmp_path):
        with pytest.raises(OrtgradError, match=option):
            with_options(Settings(), {option: str(path)})


@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": "\xff"}', b"[" * 10**5], ids=range(4))
def test_a_damaged_file_is_named(tmp_path, content):
    with pytest.raises(OrtgradError, match=r"config\.json"):
        read(put(tmp_path, {"config.json": content}))


def test_no_odd_value_gives_a_traceback(tmp_path):
    files = sentence_files({"pooling_mode": "mean"}) | {
        "config.json": CLASSIFIER | LABELS | {"pad_token_id": 0, "max_position_embeddings": 9},
        "generation_config.json": {"eos_token_id": [7]},
        "genai_config.json": {"model": {"eos_token_id": 6, "context_length": 9}},
        "config_sentence_transformers.json": {"prompts": {"a": "b"}, "default_prompt_name": "a"},
        "tokenizer.json": json.loads(word_level().to_str()),
        "tokenizer_config.json": {
            "tokenizer_class": "NllbTokenizer",
            "eos_token": {"content": "<end>"},
            "tgt_lang": "a",
            "chat_template": [{"name": "default", "template": "x"}],
            "added_tokens_decoder": {"6": {"content": "<end>"}},
        },
    }
    rng, odd = random.Random(0), [None, True, -1, 1e999, "x", [], [[]], {}, {"a": {}}]
    put(tmp_path, files)
    for _ in range(300):
        name = rng.choice([*files])
        holder, key = (changed := deepcopy({name: files[name]})), name
        while isinstance(inner := holder[key], dict | list) and inner and rng.random() < 0.85:
            holder, key = (
                inner,
                rng.choice([*inner] if isinstance(inner, dict) else range(len(inner))),
            )
        holder[key] = rng.choice(odd)
        try:
            options = {"stop_tokens": ["a"], "classes": ["x", "y"], "source_prefix": "a"}
            found = read(put(tmp_path, changed))
            rewritten(with_options(found, options), found.files)
        except OrtgradError as error:
            assert ".json" in str(error)
        put(tmp_path, {name: files[name]})


@pytest.mark.slow
def test_reading_needs_no_tokenizers_package(tmp_path):
    put(tmp_path, {"config.json": CLASSIFIER, **tokenizer_files()})
    program = (
        "import sys, pathlib; from ortgrad.settings import Files, reader;"
        "reader.read_files(Files.read(pathlib.Path(sys.argv[1])));"
        "assert 'tokenizers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
