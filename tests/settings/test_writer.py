"""An export says what it was trained with, to its own library and to ortgrad."""

import json
import shutil
from dataclasses import replace

import onnx
import pytest

import ortgrad
from ortgrad import Head, LoRA, OrtgradError
from ortgrad.migrations import upgraded_data
from ortgrad.model.edits import Edits, load_edited
from ortgrad.model.folder import save_like, settings_of
from ortgrad.settings import Job, Settings, with_options
from ortgrad.settings.stored import difference
from ortgrad.trainer.adapters import export_adapter
from tests.settings.folders import (
    CLASSIFIER,
    TEMPLATE,
    WORDS,
    classifier,
    get,
    put,
    sentence_files,
    tokenizer_files,
    word_level,
)

LABELS = {"id2label": {"0": "bad", "1": "good"}, "label2id": {"bad": 0, "good": 1}}
IMAGES = {"image_size": 8, "image_mean": [0.1], "image_std": [0.2]}


@pytest.fixture
def base(tmp_path):
    files = {
        "model.onnx": classifier(),
        "config.json": CLASSIFIER | LABELS | {"hidden_size": 4, "max_position_embeddings": 64},
        "generation_config.json": {"eos_token_id": 6},
        "vocab.txt": "old",
    }
    return put(tmp_path / "base", files | tokenizer_files(chat_template="old"))


@pytest.fixture
def options(tmp_path):
    other = put(tmp_path / "other", tokenizer_files([*WORDS, "<new>"], padding_side="left"))
    put(tmp_path, {"mine.jinja": TEMPLATE})
    return {
        "tokenizer": str(other),
        "chat_template": str(tmp_path / "mine.jinja"),
        "stop_tokens": ["<stop>"],
        "classes": ["né", '"b"'],
        "feature_names": {"x": ["a"]},
        "max_length": 16,
        "source_prefix": "a ",
        "decoder_start": "<pad> a",
        "sampling_rate": 8000,
        "target": "y",
    }


def export(model, path, options=None, head=None, **fields):
    edited = load_edited(model, Edits(head))
    settings = replace(with_options(edited.settings, options or {}), **fields)
    save_like(edited.folder, edited.exported({}), path, settings)
    return settings


def contents(folder):
    files = (x for x in folder.rglob("*") if x.is_file() and x.suffix != ".onnx")
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in files}


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


@pytest.mark.parametrize("name", ["tuned", "tuned.onnx"])
@pytest.mark.parametrize("is_bare", [False, True])
def test_an_export_is_read_as_it_was_written(tmp_path, base, options, name, is_bare):
    fields = {
        "job": Job("focal", {"gamma": 1}, metrics=["f1"]),
        "run": {"seed": 1},
        "pooling": "max",
    }
    path = tmp_path / name
    used = export(classifier() if is_bare else base, path, options | IMAGES, **fields)
    assert not difference(load_edited(path).settings, used)
    assert not difference(settings_of(path), used)
    export(path, again := tmp_path / f"again-{name}")
    assert not difference(load_edited(again).settings, used)
    written = (
        [path.read_bytes()] if path.is_file() else map(type(path).read_bytes, path.glob("*.*"))
    )
    assert not any(str(tmp_path).encode() in content for content in written)


def test_only_what_must_change_is_rewritten(tmp_path, base):
    export(base, tmp_path / "same")
    assert contents(tmp_path / "same") == contents(base)
    export(base, tmp_path / "same", {"classes": ["good", "bad"]})
    assert dict(contents(tmp_path / "same").items() - contents(base).items()).keys() == {
        "config.json"
    }
    export(classifier(), tmp_path / "bare.onnx")
    assert not metadata(tmp_path / "bare.onnx")


@pytest.mark.slow
def test_transformers_serves_what_was_used(tmp_path, base, options):
    transformers = pytest.importorskip("transformers")
    export(base, tuned := tmp_path / "tuned", options, job=Job("bce_with_logits"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned)
    assert (tokenizer("<new>")["input_ids"], tokenizer.padding_side) == ([8], "left")
    assert (tokenizer.chat_template, tokenizer.model_max_length) == (TEMPLATE, 16)
    assert not (tuned / "vocab.txt").exists()
    config = transformers.AutoConfig.from_pretrained(tuned)
    assert (config.id2label, config.label2id) == ({0: "né", 1: '"b"'}, {"né": 0, '"b"': 1})
    assert config.problem_type == "multi_label_classification"
    generation = transformers.GenerationConfig.from_pretrained(tuned)
    assert (generation.eos_token_id, generation.decoder_start_token_id) == ([6, 7], 5)


@pytest.mark.slow
def test_a_lone_tokenizer_file_is_served_as_it_is(tmp_path, base):
    lone = put(tmp_path / "lone", {"any.json": word_level(["?", "A", "a"]).to_str()}) / "any.json"
    export(base, tmp_path / "tuned", {"tokenizer": str(lone)})
    served = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert served("A a")["input_ids"] == [1, 2]


def test_no_copy_of_an_old_template_or_stop_token_stays(tmp_path, base, options):
    genai = {"model": {"eos_token_id": 6, "decoder": {"filename": "model.onnx"}}}
    old = ["onnx/tokenizer_config.json", "chat_template.json", "processor_config.json"]
    put(base, dict.fromkeys(old, {"chat_template": "old"}) | {"genai_config.json": genai})  # noqa: RUF024
    put(base, {"additional_chat_templates/tool_use.jinja": "old", "vocab.txt": ""})
    for _ in range(2):  # the second replaces the first, and sets nothing aside
        export(base, tmp_path / "tuned", {n: options[n] for n in ("chat_template", "stop_tokens")})
    found = contents(tmp_path / "tuned")
    assert not any(b"old" in content or "previous" in name for name, content in found.items())
    assert json.loads(found["genai_config.json"])["model"]["eos_token_id"] == [6, 7]


@pytest.mark.parametrize(
    ("classes", "names"), [(None, ["LABEL_0", "LABEL_1", "LABEL_2"]), (["x", "y", "z"],) * 2]
)
def test_a_new_head_has_its_own_labels(tmp_path, base, classes, names):
    export(base, tuned := tmp_path / "tuned", {"classes": classes}, Head(3))
    assert list(get(tuned / "config.json")["id2label"].values()) == names
    assert load_edited(tuned).settings.classes == classes


@pytest.mark.parametrize(
    "old", [{"pooling_mode": "mean"}, {"pooling_mode_mean_tokens": True}, None]
)
def test_pooling_and_prompts_go_into_sentence_transformers_files(tmp_path, base, old):
    put(base, {"sentence_bert_config.json": {"max_seq_length": 32}})
    put(base, sentence_files(old) if old else {})
    given = {"source_prefix": ["q ", "d "], "max_length": 48}
    export(base, tuned := tmp_path / "tuned", given, pooling="first")
    modes = {
        key: x for key, x in get(tuned / "1_Pooling/config.json").items() if x and "mode" in key
    }
    assert modes in ({"pooling_mode": "cls"}, {"pooling_mode_cls_token": True})
    prompts = get(tuned / "config_sentence_transformers.json")["prompts"]
    assert prompts == {"query": "q ", "document": "d "}
    assert get(tuned / "sentence_bert_config.json") == {"max_seq_length": 48}


def test_a_later_edit_of_a_folder_comes_before_the_metadata(tmp_path, base):
    given = {"classes": ["x", "y"], "max_length": 8, "target": "y"}
    export(base, tuned := tmp_path / "tuned", given)
    assert json.loads(metadata(tuned / "model.onnx")["ortgrad.classes"]) == ["x", "y"]
    put(tuned, {"config.json": CLASSIFIER | LABELS, **tokenizer_files(model_max_length=32)})
    found = load_edited(tuned).settings
    assert (found.classes, found.text.max_length, found.target) == (["bad", "good"], None, "y")


def test_an_older_exports_classes_come_before_the_config_that_it_copied(base):
    model = onnx.load(base / "model.onnx")
    onnx.helper.set_model_props(model, {"ortgrad.classes": '["x", "y"]'})
    onnx.save(model, base / "model.onnx")
    assert load_edited(base).settings.classes == ["x", "y"]


def test_a_new_file_does_not_replace_the_users_own(tmp_path, base, options):
    put(tmp_path / "tuned", {"chat_template.jinja": "mine"})
    with pytest.raises(OrtgradError, match="did not name"):
        export(base, tmp_path / "tuned", options)
    assert contents(tmp_path / "tuned") == {"chat_template.jinja": b"mine"}


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"values": {"text.pad_id": "a"}}', '{"values": 1}', '{"version": 2}']
)
def test_damaged_or_newer_metadata_is_refused(text):
    model = onnx.load_from_string(classifier())
    onnx.helper.set_model_props(model, {"ortgrad.settings": text})
    with pytest.raises(OrtgradError, match=r"damaged|Upgrade"):
        _ = load_edited(model).settings


def test_an_adapter_brings_its_settings_without_their_files(tmp_path, base, options):
    edited, adapter = load_edited(base, Edits(lora=LoRA(2))), tmp_path / "adapter.safetensors"
    export_adapter(edited, {}, adapter, "ortgrad", used := with_options(edited.settings, options))
    shutil.rmtree(options["tokenizer"])
    adapted = load_edited(base, Edits(lora=adapter))
    assert not difference(adapted.settings, used)
    save_like(adapted.folder, adapted.exported({}), tuned := tmp_path / "tuned", adapted.settings)
    assert "<new>" in (tuned / "tokenizer.json").read_text()
    assert not difference(load_edited(tuned).settings, used)


def test_a_checkpoint_is_exported_after_its_tokenizer_has_gone(tmp_path, base, options):
    put(tmp_path, {"rows.jsonl": '{"text": "a <new>", "label": "good"}\n'})
    trainer = ortgrad.Trainer(base, kernels="portable")
    trainer.fit(tmp_path / "rows.jsonl", tokenizer=options["tokenizer"])
    trainer.save_checkpoint(checkpoint := tmp_path / "run.safetensors")
    shutil.rmtree(options["tokenizer"])
    ortgrad.export_state(base, checkpoint, tmp_path / "tuned")
    assert "<new>" in (tmp_path / "tuned" / "tokenizer.json").read_text()


@pytest.mark.parametrize(
    ("shape", "size"),
    [(("n", 3, "h", "w"), (224, 224)), (("n", 32, 48, 1), (32, 48)), (("n", "t"), None)],
)
def test_a_first_format_checkpoint_keeps_the_defaults_of_its_images(shape, size):
    old = {"image_size": None, "image_crop": 1.0, "image_mean": None, "image_std": [2.0]}
    old |= {} if size else {"image_std": None}
    image = with_options(Settings(), upgraded_data({"data": old, "settings": None}, [shape])).image
    expected = {"size": size, "crop": 1.0, "mean": (0.485, 0.456, 0.406), "std": (2.0,)}
    assert image == replace(Settings().image, **expected if size else {})
