"""A trainer must get from its data what the user meant."""

import json
import sqlite3

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest

import ortgrad
from tests.data.common import VOCABULARY, save_tokenizer, write

RNG = np.random.default_rng(0)
WEIGHT = RNG.standard_normal((3, 2)).astype(np.float32)
X = RNG.standard_normal((12, 3)).astype(np.float32)
Y = np.arange(12) % 2
FRAME = pd.DataFrame(X, columns=["a", "b", "c"], index=pd.Index(range(50, 62), name="id"))
MIXED = FRAME[["c", "a", "b"]]


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


LINEAR = parsed("(float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }", w=WEIGHT)


def trainer(model=LINEAR, **options):
    return ortgrad.Trainer(model, optimizer=ortgrad.optim.SGD(0.1), threads=1, **options)


def test_a_generator_may_refill_its_buffer_from_a_database():
    database = sqlite3.connect(":memory:")
    database.execute("create table rows(a, b, c, y)")
    database.executemany("insert into rows values(?, ?, ?, ?)", np.c_[X, Y].tolist())

    def batches():
        x, y = np.empty((4, 3), np.float32), np.empty(4, np.int64)
        cursor = database.execute("select * from rows")
        while rows := cursor.fetchmany(4):
            x[:], y[:] = np.array(rows)[:, :3], np.array(rows)[:, 3]
            yield x, y

    with trainer() as fitted, trainer() as expected:
        fitted.fit(batches())
        expected.fit((X, Y), batch_size=4, shuffle=False)
        np.testing.assert_array_equal(fitted.parameters.vector, expected.parameters.vector)
    database.close()


@pytest.mark.parametrize("kind", [pd.DataFrame, pa.Table])
def test_a_frame_trains_like_its_arrays(kind):
    frame = FRAME.assign(kind=pd.Categorical(np.array(["no", "yes"])[Y]))
    if kind is pa.Table:
        frame = pa.Table.from_pandas(frame, preserve_index=False)
    with trainer() as fitted, trainer() as expected:
        fitted.fit(frame, target="kind")
        expected.fit((X, Y))
        np.testing.assert_array_equal(fitted.parameters.vector, expected.parameters.vector)
        assert fitted.classes == ["no", "yes"]
        np.testing.assert_allclose(fitted.predict(frame)["y"], X @ fitted.parameters["w"], 1e-5)
        with pytest.raises(ortgrad.OrtgradError, match=r'"b", row 0 .* data frame, is missing'):
            fitted.evaluate(FRAME.assign(b=np.nan, kind="no"))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "table", "arrays", "batches", "step"])
def test_columns_keep_the_order_of_training(source, tmp_path, caplog):
    FRAME.assign(target=Y).to_csv(tmp_path / "a.csv", index=False)
    MIXED.assign(target=Y).to_csv(tmp_path / "mixed.csv", index=False)
    sources = {"file": tmp_path / "a.csv", "table": FRAME.assign(target=Y), "arrays": (FRAME, Y)}
    with trainer() as first:
        first.predict(MIXED)  # only training decides
        if source == "step":
            first.step((FRAME, Y))
        else:
            first.fit(sources.get(source, [(FRAME, Y)]))
        first.export(tmp_path / "trained.onnx")
        with trainer(tmp_path / "trained.onnx") as reopened:
            for later in (first, reopened):
                expected = later.evaluate((X, Y))
                for data in (tmp_path / "mixed.csv", (MIXED, Y), [(MIXED, Y)]):
                    assert later.evaluate(data) == expected
                np.testing.assert_array_equal(later.predict(MIXED)["y"], later.predict(X)["y"])
                gradients = [later.gradients((x, Y)).vector for x in (MIXED, X)]
                np.testing.assert_array_equal(*gradients)
    assert not caplog.text


@pytest.mark.slow
def test_columns_follow_into_a_checkpoint_and_an_adapter(tmp_path, caplog):
    lora = ortgrad.LoRA(1, targets=["w"])
    with trainer(lora=lora) as first:
        first.fit((FRAME, Y), checkpoint=tmp_path / "checkpoint")
        first.export_adapter(tmp_path / "adapter")
    ortgrad.export_state(LINEAR, tmp_path / "checkpoint", tmp_path / "out.onnx", lora=lora)
    renamed = tmp_path / "renamed.csv"
    FRAME.set_axis(["p", "q", "r"], axis=1).assign(target=Y).to_csv(renamed, index=False)
    for made in ({"lora": tmp_path / "adapter"}, {"model": tmp_path / "out.onnx"}):
        caplog.clear()
        with trainer(**made) as later:
            assert later.evaluate((MIXED, Y)) == later.evaluate((X, Y)) == later.evaluate(renamed)
        assert '"p", "q" and "r" are taken in their own order' in caplog.text


def test_the_contrastive_loss_compares_a_pairs_two_texts(tmp_path):
    table = RNG.standard_normal((len(VOCABULARY), 4)).astype(np.float32)
    model = parsed(
        "(int64[N,T] input_ids) => (float[N,4] y) "
        "{ e = Gather(table, input_ids) y = ReduceMean<axes=[1], keepdims=0>(e) }",
        table=table,
    )
    pairs = [{"sentence1": "good", "sentence2": "bad"}, {"sentence1": "very", "sentence2": "film"}]
    path = write(tmp_path / "pairs.jsonl", "\n".join(map(json.dumps, pairs)))
    embeddings = table[4:] + table[2] + table[3]
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    scores = np.exp(embeddings @ embeddings.T / 0.05) * (1 - np.eye(4))
    expected = -np.log(scores[range(4), [1, 0, 3, 2]] / scores.sum(1)).mean()
    with trainer(model, loss="contrastive") as contrastive:
        [epoch] = contrastive.fit(path, tokenizer=save_tokenizer(tmp_path))
    assert epoch.loss == pytest.approx(expected, rel=1e-4)
