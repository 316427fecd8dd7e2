"""Folders in which other files feed the decoder, or draft its tokens."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ortgrad
from ortgrad import OrtgradError
from tests.model.test_folder import WIDTH, files, published
from tests.oracle import session

# As PyTorch writes masked_scatter, in an opset that is not the decoder's.
EMBEDDING = f"""<ir_version: 10, opset_import: ["": 18]>
g (int64[rows, tokens] input_ids, float[patches, {WIDTH}] image_features)
        => (float[rows, tokens, {WIDTH}] inputs_embeds) <int64 image = {{7}}> {{
    words = Gather(head, input_ids)
    is_image = Equal(input_ids, image)
    found = NonZero(is_image)
    places = Transpose(found)
    inputs_embeds = ScatterND(words, places, image_features)
}}"""
DECODER = f"""<ir_version: 10, opset_import: ["": 21]>
g (float[n, t, {WIDTH}] inputs_embeds) => (float[n, t, 5] logits) {{
    logits = MatMul(inputs_embeds, head)
}}"""
GENAI = {"decoder": "model.onnx", "embedding": "embedding.onnx", "vision": "vision.onnx"}
TRANSFORMERS_JS = {
    "decoder": "onnx/decoder_model_merged.onnx",
    "embedding": "onnx/embed_tokens.onnx",
    "vision": "onnx/vision_encoder.onnx",
}
IDS, TEXTS = np.array([[1, 3, 2]]), [{"text": "a c b"}] * 4


def write(text, shape, path, data=None):
    """Each file has a weight named "head"."""
    model = onnx.parser.parse_model(text)
    head = np.random.default_rng(shape).normal(0, 0.1, shape).astype("f")
    model.graph.initializer.append(numpy_helper.from_array(head, "head"))
    onnx.save(model, path, save_as_external_data=True, location=data or f"{path.name}.data")


def describe(folder, parts):
    model = {"type": "qwen3_5", **parts}
    (folder / "genai_config.json").write_text(json.dumps({"model": model}))


def multimodal(folder, names=GENAI, data=None):
    published(folder, names["decoder"])
    write(DECODER, (WIDTH, 5), folder / names["decoder"])
    write(EMBEDDING, (5, WIDTH), folder / names["embedding"], data)
    write(DECODER, (WIDTH, 5), folder / names["vision"], "tower.bin")
    if names is GENAI:
        describe(folder, {role: {"filename": name} for role, name in names.items()})
    return folder


def served(folder, names):
    embedding, decoder = (session(onnx.load(folder / names[x])) for x in ("embedding", "decoder"))
    feed = {"input_ids": IDS, "image_features": np.zeros((0, WIDTH), "f")}
    return decoder(embedding(feed))["logits"]


@pytest.mark.slow
@pytest.mark.parametrize(("names", "has_adapters"), [(GENAI, False), (TRANSFORMERS_JS, True)])
def test_the_decoder_trains_on_texts_and_the_other_files_come_along(tmp_path, names, has_adapters):
    base, tuned = multimodal(tmp_path / "base", names), tmp_path / "tuned"
    lora = ortgrad.LoRA(2, targets="head") if has_adapters else None
    with ortgrad.Trainer(base, "causal_lm", ortgrad.optim.AdamW(0.05), lora=lora) as trainer:
        before = trainer.predict({"input_ids": IDS})["logits"]
        trainer.fit(TEXTS, epochs=20, batch_size=4)
        after = trainer.predict({"input_ids": IDS})["logits"]
        assert trainer.generate(["a"], max_new_tokens=2) == ["c b"]
        trainer.export(tuned)
    np.testing.assert_allclose(before, served(base, names), atol=1e-5)
    np.testing.assert_allclose(after, served(tuned, names), atol=1e-4)
    assert files(tuned) >= files(base)


def test_a_file_that_shares_the_decoders_data_is_refused(tmp_path):
    base = multimodal(tmp_path / "base", data="model.onnx.data")
    with ortgrad.Trainer(base, "causal_lm") as trainer, pytest.raises(OrtgradError, match="own"):
        trainer.export(tmp_path / "tuned")


def test_a_decoder_without_its_embedding_says_what_it_lacks(tmp_path):
    base = multimodal(tmp_path / "base")
    describe(base, {"decoder": {"filename": "model.onnx"}})
    with pytest.raises(OrtgradError, match="exclude_embeds"):
        ortgrad.Trainer(base, "causal_lm").fit(TEXTS)


def test_a_draft_model_is_left_out_of_the_export(tmp_path):
    base, tuned = published(tmp_path / "base", data="model.onnx.data"), tmp_path / "tuned"
    shared = {"shared_initializers": [{"name": "head", "data_file": "model.onnx.data"}]}
    (base / "mtp.onnx").touch()
    names = {"decoder": "model.onnx", "mtp": "mtp.onnx"}
    describe(base, {role: {"filename": name} | shared for role, name in names.items()})
    with ortgrad.Trainer(base, "causal_lm") as trainer:
        trainer.export(tuned)
    config = json.loads((tuned / "genai_config.json").read_text())["model"]
    assert config["decoder"] == {"filename": "model.onnx"}
    assert "mtp" not in config
    assert "mtp.onnx" not in files(tuned)
