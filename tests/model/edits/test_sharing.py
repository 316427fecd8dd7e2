"""Tying what an exporter stored twice, and separating what it merged."""

import io
import warnings

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad.losses.attach import attach
from ortgrad.model.edits import load_edited
from ortgrad.model.parameters import find_parameters
from ortgrad.model.repairs import Repairs
from tests.evaluation import with_gradients
from tests.graphs import normal, parse
from tests.oracle import session
from tests.trainer.common import plain_session, trainer


@pytest.mark.parametrize("transposed", [True, False])
def test_a_tied_matrix_gets_both_gradients_and_is_written_twice(transposed):
    w, ids = normal(5, 3), np.array([4, 0])
    last = "MatMul" if transposed else "Gemm<transB = 1>"
    text = f"m (int64[n] ids) => (float[n,5] y) {{ h = Gather(table, ids) y = {last}(h, copy) }}"
    edited = load_edited(parse(text, table=w, copy=w.T if transposed else w))
    assert find_parameters(edited.graph) == ["table"]

    step = with_gradients(edited.graph, attach(edited.graph, lambda y: y.sum()), ["table"])
    expected = np.tile(w[ids].sum(0), (5, 1))
    expected[ids] += w.sum(0)
    np.testing.assert_allclose(session(step)({"ids": ids})["d_table"], expected, rtol=1e-5)
    copy = edited.exported({"table": 2 * w}).graph.initializers["copy"].const_value.numpy()
    np.testing.assert_array_equal(copy.T if transposed else copy, 2 * w)


def tied(**changes):
    text = """m (int64[n] ids) => (float[n,5] y) {
        e = Gather(table, ids) h = MatMul(e, w) y = MatMul(h, out) }"""
    return parse(
        text, **{"table": normal(5, 3), "w": normal(3, 3), "out": normal(5, 3).T} | changes
    )


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"train": "out"}, ["table"]),
        ({"freeze": "out"}, ["w"]),
        ({"freeze": "table"}, ["w"]),
        ({"tie": False}, ["table", "w", "out"]),
        ({"tie": "out"}, ["table", "w"]),
    ],
)
def test_either_name_picks_a_tied_matrix(options, trained):
    assert list(trainer(tied(), **options).parameters) == trained


def test_a_frozen_matrix_is_left_beside_its_copy():
    for options in ({"lora": ortgrad.LoRA(1)}, {"train": "w"}):
        np.testing.assert_array_equal(trainer(tied(), **options).weights["out"], normal(5, 3).T)


def test_matrices_that_differ_in_one_element_are_not_tied():
    text = "m (int64[n] ids) => (float[n,64] y) { e = Gather(table, ids) y = MatMul(e, out) }"
    out = normal(64, 64).T.copy()
    out[33, 17] += 1e-3  # which no sample reads
    model = parse(text, table=normal(64, 64), out=out)
    assert list(trainer(model).parameters) == ["table", "out"]
    with pytest.raises(ortgrad.OrtgradError, match="nothing to tie"):
        trainer(model, tie=True)


@pytest.mark.parametrize("said", ["true", "false"])
def test_a_folders_config_says_whether_equal_embeddings_are_tied(said, tmp_path):
    onnx.save(tied(), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(f'{{"tie_word_embeddings": {said}}}')
    assert ("out" in trainer(tmp_path).parameters) == (said == "false")


def test_untie_gives_each_reader_a_copy():
    text = "m (float[n,3] x) => (float[n,3] y) { [a] h = Add(x, bias) [b] y = Add(h, bias) }"
    source = parse(text, bias=np.zeros(3, np.float32))
    assert find_parameters(load_edited(source).graph) == ["bias"]
    for untie in (True, "bi*"):
        edited = load_edited(source, repairs=Repairs(untie=untie))
        assert find_parameters(edited.graph) == ["bias", "b.bias"]


@pytest.mark.slow
def test_a_fresh_network_whose_weights_were_merged_trains_as_in_pytorch():
    import torch
    from torch import nn

    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3)).eval()
    x, target, file = normal(6, 4), normal(6, 3), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.tensor(x),), file, dynamo=False, input_names=["x"])

    optimizer = torch.optim.SGD(module.train().parameters(), lr=0.1)
    sgd = ortgrad.optim.SGD(lr=0.1)
    with ortgrad.Trainer(file.getvalue(), "mse", sgd, batch_norm="update") as trainer:
        assert trainer.parameters.keys() == dict(module.named_parameters()).keys()
        for _ in range(3):
            optimizer.zero_grad()
            (
                loss := nn.functional.mse_loss(module(torch.tensor(x)), torch.tensor(target))
            ).backward()
            optimizer.step()
            assert trainer.step({"x": x, "target": target}) == pytest.approx(loss.item(), rel=1e-4)


def test_each_form_of_a_decoder_gets_the_weights_that_were_parted(tmp_path):
    ids, states = "int64[N, T] input_ids", "float[N, T, 4] encoder_hidden_states"
    encoder = f"""g ({ids}) => (float[N, T, 4] last_hidden_state) {{
        last_hidden_state = Gather(table, input_ids) }}"""
    decoder = f"""g ({ids}, {states}) => (float[N, T, 4] logits) {{
        [Identity_0] "b.weight" = Identity("a.weight")
        e = Gather(table, input_ids) n = LayerNormalization(e, "a.weight")
        h = Add(n, encoder_hidden_states) logits = LayerNormalization(h, "b.weight") }}"""
    (folder := tmp_path / "model").mkdir()
    onnx.save(parse(encoder, table=normal(4, 4)), folder / "encoder_model.onnx")
    forms = "decoder_model.onnx", "decoder_with_past_model.onnx"
    for name in forms:
        weights = {"table": normal(4, 4, seed=1), "a.weight": np.ones(4, np.float32)}
        onnx.save(parse(decoder, **weights), folder / name)
    made, tokens = trainer(folder, optimizer=ortgrad.optim.SGD(1)), np.arange(6).reshape(2, 3) % 4
    made.step({"input_ids": tokens, "decoder_input_ids": tokens, "target": tokens})
    made.export(tmp_path / "out")
    trained = made.parameters
    assert not np.allclose(trained["decoder/a.weight"], trained["decoder/b.weight"])
    feeds = {"input_ids": tokens, "encoder_hidden_states": trained["encoder/table"][tokens]}
    expected = made.predict({"input_ids": tokens, "decoder_input_ids": tokens})["logits"]
    for name in forms:
        (logits,) = plain_session(tmp_path / "out" / name).run(None, feeds)
        np.testing.assert_allclose(logits, expected, atol=1e-5)
