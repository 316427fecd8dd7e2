"""An encoder's and a decoder's files train as the one model that they were cut from."""

import numpy as np
import onnx
import pytest

from ortgrad import LoRA, OrtgradError, optim
from ortgrad.losses import CrossEntropy
from ortgrad.model.edits import load_edited
from tests.graphs import normal, parse
from tests.trainer.common import assert_same, plain_session, stored, trainer

SOURCE, TABLE, OUT = (
    normal(*s, seed=i).astype("f") for i, s in enumerate([(7, 4), (7, 4), (4, 7)])
)
ENCODER = "e = Gather(table, input_ids)  last_hidden_state = Tanh(e)"
DECODER = """
    axes = Constant<value_ints=[1]>()
    context = ReduceMean(encoder_hidden_states, axes)
    e = Gather(table, input_ids)
    h = Add(e, context)
    logits = MatMul(h, out)
"""
IDS = np.random.default_rng(0).integers(7, size=(3, 9))
INPUTS = {"input_ids": IDS[:, :5], "decoder_input_ids": IDS[:, 5:7]}
BATCH = {**INPUTS, "target": IDS[:, 7:]}


@pytest.fixture
def folder(tmp_path):
    ids, states = "int64[N, T] input_ids", "float[N, S, 4] encoder_hidden_states"
    encoder = f"g ({ids}) => (float[N, T, 4] last_hidden_state) {{ {ENCODER} }}"
    decoder = f"g ({ids}, {states}) => (float[N, T, 7] logits) {{ {DECODER} }}"
    (folder := tmp_path / "model").mkdir()
    onnx.save(parse(encoder, table=SOURCE), folder / "encoder_model.onnx")
    for name in "decoder_model", "decoder_with_past_model":
        onnx.save(parse(decoder, table=TABLE, out=OUT), folder / f"{name}.onnx")
    return folder


def whole():
    decoder = DECODER.replace("input_ids", "decoder_input_ids")
    return parse(
        f"""g (int64[N, S] input_ids, int64[N, T] decoder_input_ids) => (float[N, T, 7] logits) {{
            read = Gather(words, input_ids)
            encoder_hidden_states = Tanh(read)
            {decoder}
        }}""",
        words=SOURCE,
        table=TABLE,
        out=OUT,
    )


def test_each_file_gets_the_weights_of_the_whole_model(folder, tmp_path):
    joined, one = (trainer(model, optimizer=optim.SGD(0.5)) for model in (folder, whole()))
    for _ in range(3):
        assert joined.step(BATCH) == pytest.approx(one.step(BATCH))
    joined.export(out := tmp_path / "out")
    expected = dict(one.parameters)
    assert_same(stored(out / "encoder_model.onnx"), {"table": expected.pop("words")}, 1e-6)
    for name in "decoder_model", "decoder_with_past_model":
        assert_same(stored(out / f"{name}.onnx"), expected, 1e-6)
    with pytest.raises(OrtgradError, match="written as a folder"):
        joined.export(tmp_path / "out.onnx")


@pytest.mark.parametrize("decoder", ["decoder_model", "decoder_with_past_model"])
def test_the_files_serve_what_lora_trained(folder, decoder, tmp_path):
    made = trainer(folder, optimizer=optim.SGD(0.5), lora=LoRA(2))
    before = made.predict(INPUTS)["logits"]
    made.fit(BATCH, 3)
    made.export(out := tmp_path / "out")
    (states,) = plain_session(out / "encoder_model.onnx").run(None, {"input_ids": IDS[:, :5]})
    feeds = {"input_ids": IDS[:, 5:7], "encoder_hidden_states": states}
    (logits,) = plain_session(out / f"{decoder}.onnx").run(None, feeds)
    assert np.abs(logits - before).max() > 0.1
    np.testing.assert_allclose(logits, made.predict(INPUTS)["logits"], atol=1e-5)


def test_the_decoders_file_carries_the_settings(folder, tmp_path):
    trainer(folder, loss=CrossEntropy(label_smoothing=0.25)).export(out := tmp_path / "out")
    assert load_edited(out).settings.job.loss_settings == {"label_smoothing": 0.25}
