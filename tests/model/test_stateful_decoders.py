"""Decoders with a state, and with positions on three axes, as Qwen3.5 has both."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ortgrad
from ortgrad import OrtgradError
from tests.model.test_folder import published
from tests.oracle import session

DECODER = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
g (int64[n, t] input_ids, int64[n, all] attention_mask, int64[3, n, t] position_ids,
        float[n, 8, 2] "{conv}", float[n, 1, 8, 8] "{recurrent}") => (float[n, t, 5] logits) {{
    x = Gather(embedding, input_ids)
    channels_first = Transpose<perm = [0, 2, 1]>(x)
    mixed, next_conv = com.microsoft.CausalConvWithState(channels_first, filter, "", "{conv}")
    v = Transpose<perm = [0, 2, 1]>(mixed)
    k = com.microsoft.MRotaryEmbedding<num_heads = 1, mrope_section = [2, 1, 1]>(
        x, position_ids, cos, sin)
    y, next_recurrent = com.microsoft.LinearAttention<
        q_num_heads = 1, kv_num_heads = 1, update_rule = "linear">(k, k, v, "{recurrent}")
    logits = MatMul(y, head)
}}"""
BUILDERS = {"conv": "past.0.conv", "recurrent": "past.0.recurrent"}
TRANSFORMERS_JS = {"conv": "past_conv.0", "recurrent": "past_recurrent.0"}
SHAPES = {"embedding": (5, 8), "filter": (8, 1, 3), "head": (8, 5), "cos": (32, 4), "sin": (32, 4)}
TEXTS = [{"text": "a c b a"}, {"text": "b a"}]


def stateful(folder, names=BUILDERS):
    model, rng = onnx.parser.parse_model(DECODER.format(**names)), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        array = rng.normal(0, 0.5, shape).astype("f")
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, published(folder) / "model.onnx")
    config = '{"eos_token": "end", "pad_token": "end", "padding_side": "left"}'
    (folder / "tokenizer_config.json").write_text(config)
    return folder


def alone(folder, ids, names=BUILDERS):
    """The runtime's logits for one text."""
    feed = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
    feed["position_ids"] = np.tile(np.arange(len(ids)), (3, 1, 1))
    feed[names["conv"]] = np.zeros((1, 8, 2), "f")
    feed[names["recurrent"]] = np.zeros((1, 1, 8, 8), "f")
    return session(onnx.load(folder / "model.onnx"))(feed)["logits"][0]


@pytest.mark.parametrize(
    ("names", "loss"), [(BUILDERS, "causal_lm"), (TRANSFORMERS_JS, "cross_entropy")]
)
def test_padding_reaches_no_state_though_the_tokenizer_pads_on_the_left(tmp_path, names, loss):
    folder = stateful(tmp_path, names)
    expected = [alone(folder, ids, names) for ids in ([1, 3, 2, 1], [2, 1])]
    with ortgrad.Trainer(folder, loss) as trainer:
        assert {*trainer.parameters} == {"embedding", "filter", "head"}
        for batch_size in 1, 2:
            logits = trainer.predict(TEXTS, batch_size)["logits"]
            for found, own in zip(logits, expected, strict=True):
                np.testing.assert_allclose(found[: len(own)], own, atol=1e-5)


def test_arrays_that_are_padded_on_the_left_are_refused(tmp_path):
    mask = np.array([[1, 1], [0, 1]])
    batch = {"input_ids": mask, "attention_mask": mask, "position_ids": np.stack([mask] * 3)}
    trainer = ortgrad.Trainer(stateful(tmp_path), "causal_lm")
    with trainer, pytest.raises(OrtgradError, match=r"row 1 .* Pad on the right"):
        trainer.predict(batch)


def test_packing_is_refused(tmp_path):
    trainer = ortgrad.Trainer(stateful(tmp_path), "causal_lm")
    with trainer, pytest.raises(OrtgradError, match="cannot keep packed examples apart"):
        trainer.fit(TEXTS, packing=True)
