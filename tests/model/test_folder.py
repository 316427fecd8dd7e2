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
from tests.graphs import normal, parse
from tests.trainer.common import trainer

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


def put(folder, contents):
    for name, value in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(value if isinstance(value, str) else json.dumps(value))


def export(base, path):
    ortgrad.Trainer(base, "causal_lm", kernels="portable").export(path)


def test_only_what_serves_the_model_is_copied(tmp_path, caplog):
    base, tuned = published(tmp_path / "base", "onnx/model.onnx"), tmp_path / "tuned"
    modules = {"0_Transformer": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    named = {"vocab_file": "words.txt", "a_file": "../outside", "b_file": ".env"}
    put(
        base,
        {
            "config.json": {"auto_map": {"AutoConfig": "custom.Config"}, "train_file": "rows.json"},
            "tokenizer_config.json": {"eos_token": "end", **named},
            "modules.json": [{"path": path, "type": f"a.{x}"} for path, x in modules.items()],
            "custom.py": "from .helper import x",
            **dict.fromkeys(["helper.py", "words.txt", "merges.txt", "LICENSE"], ""),
            "1_Pooling/config.json": {},
            "2_Dense/model.safetensors": "",
        },
    )
    expected = files(base)
    private = ["rows.json", "token.txt", ".env", "train.py", "1_Pooling/notes.txt", "../outside"]
    untrained = ["onnx/model_q4.onnx", "model.safetensors"]
    put(base, dict.fromkeys([*private, *untrained, "0_Transformer/model.safetensors"], ""))
    put(base, {"vocab.json": [{"text": "a c b"}]})
    trainer = ortgrad.Trainer(base, "causal_lm", kernels="portable")
    trainer.fit(base / "vocab.json")
    trainer.export(tuned)
    assert files(tuned) == expected
    assert all(name in caplog.text for name in untrained)


def test_a_copy_is_no_more_readable_than_its_source(tmp_path):
    base, tuned = published(tmp_path / "base", data="model.onnx_data"), tmp_path / "tuned"
    export(base, tuned)
    modes = {"tokenizer.json": 0o600, "tokenizer_config.json": 0o640, "model.onnx_data": 0o600}
    for name, mode in {**modes, ".": 0o700}.items():
        (base / name).chmod(mode)
    for path in (tuned, tmp_path / "new"):
        export(base, path)
        assert not any((path / name).stat().st_mode & 0o777 & ~x for name, x in modes.items())
    assert not (tmp_path / "new").stat().st_mode & 0o077


@pytest.mark.parametrize("chunks", [1, 3])
def test_external_data_keeps_its_names_and_their_number(tmp_path, chunks):
    """The source is laid out as a download cache is, whose real files have other names."""
    blobs, base = published(tmp_path / "blobs"), tmp_path / "base"
    model = onnx.load(blobs / "model.onnx")
    for n, weight in enumerate(model.graph.initializer):
        location = "model.onnx_data" + (f"_{n}" if n % chunks else "")
        onnx.external_data_helper.set_external_data(weight, location)
    onnx.save(model, blobs / "model.onnx")
    base.mkdir()
    for n, name in enumerate(files(blobs)):
        (base / name).symlink_to((blobs / name).rename(blobs / str(n)))
    for _ in range(2):
        export(base, tmp_path / "tuned")
        assert files(tmp_path / "tuned") == files(base)
    written = onnx.load(tmp_path / "tuned/model.onnx").graph.initializer
    original = onnx.load(published(tmp_path / "plain") / "model.onnx").graph.initializer
    assert [x.raw_data for x in written] == [x.raw_data for x in original]


def test_an_earlier_export_makes_way_and_other_files_stay(tmp_path):
    first = published(tmp_path / "first", "net.onnx", "net.onnx.data", genai=True)
    second, tuned = published(tmp_path / "second", "onnx/model.onnx"), tmp_path / "tuned"
    put(first, {"chat_template.jinja": "old"})
    put(second, {"LICENSE": "theirs"})
    export(first, tuned)
    mine = dict.fromkeys(["notes.txt", "best.onnx", "LICENSE", "runs/config.json"], "mine")
    put(tuned, mine | {"onnx/model_quantized.onnx": "old"})
    export(second, tuned)
    stale = (files(first) - files(second)) | {"onnx/model_quantized.onnx"}
    assert files(tuned) == files(second) | {*mine} | {f"previous/{name}" for name in stale}
    assert all((tuned / name).read_text() == "mine" for name in mine)
    ort.InferenceSession(tuned / "previous/net.onnx")


def test_files_of_the_user_are_not_replaced(tmp_path):
    base, tuned = published(tmp_path / "base", data="model.onnx_data"), tmp_path / "tuned"
    put(tuned, {"tokenizer.json": "mine"})
    with pytest.raises(OrtgradError, match=r"tokenizer\.json.*did not name"):
        export(base, tuned)
    (tuned / "tokenizer.json").unlink()
    export(base, tuned)
    (tuned / "best.onnx").write_bytes((tuned / "model.onnx").read_bytes())
    with pytest.raises(OrtgradError, match=r"model\.onnx_data.*did not name"):
        export(base, tuned)


def test_a_run_keeps_its_records_in_the_folder_that_it_exports(tmp_path, texts, monkeypatch):
    base = published(tmp_path / "base", data="model.onnx.data")
    (tmp_path / "tuned").mkdir()
    monkeypatch.chdir(tmp_path / "tuned")
    command = f"train {base} --data {texts} --loss causal_lm --lora 2 --kernels portable -o . "
    command += "--log log.jsonl --checkpoint run --resume --save-adapter lora --adapter-format onnx"
    for epochs in "12":
        assert main([*command.split(), "--epochs", epochs]) == 0
    adapter = {f"lora/{name}" for name in (*files(base), "adapter.onnx_adapter")}
    assert files(tmp_path / "tuned") == files(base) | adapter | {"log.jsonl", "run"}


def test_ctc_takes_its_blank_from_the_config(tmp_path):
    model = parse("g (float[N, T, 3] x) => (float[N, T, 4] y) { y = MatMul(x, w) }", w=normal(3, 4))
    onnx.save(model, tmp_path / "model.onnx")
    batch = {"x": normal(1, 1, 3), "target": np.array([[0]])}
    logits = (batch["x"] @ normal(3, 4)).ravel()
    with pytest.raises(OrtgradError, match="range of 1 to 3"):
        trainer(tmp_path, "ctc").evaluate(batch)
    (tmp_path / "config.json").write_text('{"pad_token_id": 3}')
    loss = trainer(tmp_path, "ctc").evaluate(batch)["loss"]
    assert loss == pytest.approx(np.logaddexp.reduce(logits) - logits[0], rel=1e-5)
