import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli import main
from ortgrad.model.folder import ModelFolder

WORDS = ["?", "a", "b", "c", "end"]
WIDTH = 256
BIGRAMS = """<ir_version: 10, opset_import: ["": 21]>
g (int64[n, t] input_ids) => (float[n, t, 5] logits) {
    x = Gather(embedding, input_ids)
    h = MatMul(x, hidden)
    logits = MatMul(h, head)
}"""


def published(folder, name="model.onnx", data=None, genai=False):
    model, rng = onnx.parser.parse_model(BIGRAMS), np.random.default_rng(0)
    for key, shape in {"embedding": (5, WIDTH), "hidden": (WIDTH,) * 2, "head": (WIDTH, 5)}.items():
        array = rng.normal(0, 0.1, shape).astype("f")
        model.graph.initializer.append(numpy_helper.from_array(array, key))
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / name, save_as_external_data=bool(data), location=data)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "end"}')
    if genai:
        config = {"model": {"type": "llama", "decoder": {"filename": name}}}
        (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def files(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.jsonl").write_text('{"text": "a c b"}\n' * 4)
    return tmp_path / "texts.jsonl"


@pytest.mark.parametrize(
    ("name", "data", "genai"),
    [
        ("net.onnx", "net.onnx.data", True),
        ("model.onnx", None, False),
        ("onnx/decoder_model_merged.onnx", "decoder_model_merged.onnx_data", False),
    ],
)
def test_a_folder_is_written_back_as_it_came(tmp_path, texts, name, data, genai):
    base, tuned = published(tmp_path / "base", name, data, genai), tmp_path / "tuned"
    expected = files(base)
    for stale in ("model.safetensors", "model_q4.onnx", "model_q4.onnx_data", "secret.jsonl"):
        (base / stale).write_text("old")
    trainer = ortgrad.Trainer(base, "causal_lm", ortgrad.optim.AdamW(0.02), lora=ortgrad.LoRA(4))
    trainer.fit(texts, epochs=20)
    trainer.export(tuned)
    assert files(tuned) == expected
    (logits,) = ort.InferenceSession(tuned / name).run(None, {"input_ids": [[1, 3, 2]]})
    assert [WORDS[n] for n in logits[0].argmax(-1)] == ["c", "b", "end"]
    trainer.export(tuned)
    assert len(files(tuned)) == len(expected)
    trainer.export(tmp_path / "one.onnx")
    onnx.checker.check_model(tmp_path / "one.onnx", full_check=True)
    with pytest.raises(OrtgradError, match="also an input"):
        trainer.export(base)


def test_a_checkpoint_resumes_after_the_folder_has_moved(tmp_path, texts):
    base, checkpoint = published(tmp_path / "base"), tmp_path / "run.safetensors"
    ortgrad.Trainer(base, "causal_lm").fit(texts, checkpoint=checkpoint)
    trainer = ortgrad.Trainer(base.rename(tmp_path / "moved"), "causal_lm")
    trainer.fit(texts, epochs=2, checkpoint=checkpoint, resume=True)
    assert trainer.steps == 2


def test_the_command_takes_a_folder(tmp_path, texts, capsys):
    base = published(tmp_path / "base", genai=True)
    command = ["train", str(base), "--data", str(texts), "--loss", "causal_lm", "--lora", "2", "-o"]
    assert main([*command, str(tmp_path / "tuned")]) == 0
    assert files(tmp_path / "tuned") == files(base)
    assert main([*command, str(base)]) == 2
    assert "also an input" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"model.safetensors": ""}, "no .onnx file"),
        ({"a.onnx": "", "b.onnx": ""}, "several models: .*a.onnx"),
        ({"genai_config.json": "[]"}, "damaged"),
        ({"genai_config.json": '{"model": {"vision": {"filename": "v.onnx"}}}'}, "single decoder"),
        ({"genai_config.json": '{"model": {"decoder": {"filename": "../m.onnx"}}}'}, "outside"),
    ],
)
def test_other_folders_are_refused(tmp_path, contents, message):
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(OrtgradError, match=message):
        ModelFolder.find(tmp_path)
