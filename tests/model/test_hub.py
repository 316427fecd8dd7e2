"""Names on the hub, against a stand-in for its client, and models that are not ONNX yet."""

import json
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import onnx
import pytest

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli import main
from ortgrad.model import hub
from ortgrad.model.folder import on_disk
from tests.data.text.common import chat, save_folder, save_lines
from tests.graphs import normal, parse
from tests.trainer.test_recipes import DATA, published, tuner


class Hub:
    """One repository, "owner/name"."""

    def __init__(self, root):
        self.repository, self.cache, self.calls = root / "repository", root / "cache", 0
        self.repository.mkdir()
        self.cache.mkdir()

    def put(self, *names, content=""):
        for name in names:
            (self.repository / name).parent.mkdir(parents=True, exist_ok=True)
            (self.repository / name).write_text(content)

    def download(self, repo, allow_patterns):
        self.calls += 1
        if repo != "owner/name":
            raise OSError("404")
        for name in files_in(self.repository):
            if any(fnmatchcase(name, pattern) for pattern in allow_patterns):
                (self.cache / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.repository / name, self.cache / name)
        return str(self.cache)


def files_in(folder):
    return {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()}


@pytest.fixture
def remote(tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.snapshot_download", (made := Hub(tmp_path)).download)
    monkeypatch.chdir(tmp_path)
    hub._snapshot.cache_clear()
    yield made
    hub._snapshot.cache_clear()


def test_a_name_works_as_the_model_with_one_download(remote):
    published(remote.repository)
    remote.put("onnx/model_q4.onnx", "model.safetensors", "README.md")
    tuner("owner/name").fit(DATA, export="tuned")
    assert files_in(remote.cache) == files_in(Path("tuned")) == {"config.json", "model.onnx"}
    assert ortgrad.evaluate("owner/name", DATA) == ortgrad.evaluate(remote.repository, DATA)
    assert main(["inspect", "owner/name"]) == 0
    assert remote.calls == 1


@pytest.mark.parametrize(
    ("within", "needed", "others"),
    [
        ("", "onnx/model.onnx onnx/model.onnx_data_1", "onnx/decoder_model_merged.onnx"),
        ("", "onnx/encoder_model.onnx onnx/decoder_model_merged.onnx", "onnx/decoder_model.onnx"),
        ("", "encoder_model.onnx decoder_model.onnx decoder_with_past_model.onnx", "a.onnx"),
        ("", "model.onnx LICENSE 1_Pooling/config.json", "pytorch_model.bin"),
        (":onnx/model_q4.onnx", "onnx/model_q4.onnx config.json", "onnx/model.onnx"),
        (":cpu/int4", "cpu/int4/model.onnx cpu/int4/model.onnx.data", "cuda/model.onnx"),
    ],
)
def test_only_one_form_of_the_model_is_fetched(remote, within, needed, others):
    remote.put(*needed.split(), others, "onnx/model_int8.onnx")
    assert on_disk(f"owner/name{within}") == remote.cache / within.lstrip(":")
    assert files_in(remote.cache) == set(needed.split())


def test_the_builders_config_names_the_file(remote):
    remote.put("phi.onnx", "phi.onnx.data", "other.onnx")
    remote.put("genai_config.json", content='{"model": {"decoder": {"filename": "phi.onnx"}}}')
    assert files_in(on_disk("owner/name")) == {"genai_config.json", "phi.onnx", "phi.onnx.data"}


@pytest.mark.parametrize("path", "name ./a/b ../b a/b/ a/b/c a/b.onnx /a/b cache/typo".split())
def test_a_mistyped_path_is_not_sent_off(remote, path, capsys):
    assert main(["inspect", path]) == 2
    assert "Check the path" in capsys.readouterr().err and not remote.calls


def test_an_unknown_name_may_be_either(remote):
    with pytest.raises(OrtgradError, match='no file or folder "a/b", and it cannot be fetched'):
        tuner("a/b")


@pytest.mark.parametrize(
    ("architecture", "local", "named"),
    [
        ("LlamaForCausalLM", "models.builder -i {} -o", "models.builder -m owner/name -o"),
        ("BertForMaskedLM", "--model {} --task fill-mask", "export onnx --model owner/name"),
    ],
)
def test_a_pytorch_model_is_told_how_to_convert(remote, architecture, local, named):
    remote.put("model.safetensors")
    config = {"model_type": "any", "architectures": [architecture]}
    remote.put("config.json", content=json.dumps(config))
    for model, command in [(remote.repository, local), ("owner/name", named)]:
        with pytest.raises(OrtgradError) as raised:
            tuner(model)
        assert command.format(remote.repository) in str(raised.value)
    assert files_in(remote.cache) == {"config.json"}


def test_a_decoders_folder_implies_its_loss_without_a_config(tmp_path):
    folder = save_folder(tmp_path / "model")
    text = "g (int64[N,T] input_ids) => (float[N,T,400] logits) { logits = Gather(w, input_ids) }"
    onnx.save(parse(text, w=normal(400, 400).astype("f")), folder / "model.onnx")
    data = save_lines(tmp_path / "chat.jsonl", [{"messages": chat("Yes", "a cat")}])
    assert ortgrad.evaluate(folder, data) == ortgrad.evaluate(folder, data, "causal_lm")
    assert tuner(folder).run_info["options"]["trainer"]["loss"] == "causal_lm"
