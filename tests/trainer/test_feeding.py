"""A trainer must get from its data what the user meant."""

import json
import sqlite3

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest

import ortgrad
from ortgrad import OrtgradError
from tests.data.common import VOCABULARY, save_tokenizer, write
from tests.graphs import normal, parse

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
def test_columns_follow_into_a_checkpoint_and_an_adapter(tmp_path):
    lora = ortgrad.LoRA(1, targets=["w"])
    with trainer(lora=lora) as first:
        first.fit((FRAME, Y), checkpoint=tmp_path / "checkpoint")
        first.export_adapter(tmp_path / "adapter")
    ortgrad.export_state(LINEAR, tmp_path / "checkpoint", tmp_path / "out.onnx", lora=lora)
    renamed = tmp_path / "renamed.csv"
    FRAME.set_axis(["p", "q", "r"], axis=1).assign(target=Y).to_csv(renamed, index=False)
    for made in ({"lora": tmp_path / "adapter"}, {"model": tmp_path / "out.onnx"}):
        with trainer(**made) as later:
            named = later.evaluate(renamed, columns=["p", "q", "r"])
            assert later.evaluate((MIXED, Y)) == later.evaluate((X, Y)) == named
            with pytest.raises(ortgrad.OrtgradError, match='no single "a", "b" or "c"'):
                later.evaluate(renamed)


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


def sized(inputs):
    nodes = "{ z = Mul(x, w) y = Add(z, other) }"
    source = parse(f"m ({inputs}) => (float[?,?,?] y) {nodes}", w=np.float32([2]))
    return ortgrad.Trainer(source, "mse", train="w", threads=1)


@pytest.mark.parametrize(
    ("inputs", "other", "target", "message"),
    [
        ("float[n,s,s] x, float[n,1,1] other", (2, 1, 1), (2, 3, 4), '"s" is 3 in axis 1 of "x"'),
        ("float[n,h,w] x, float[n,1,w] other", (2, 1, 1), (2, 3, 4), '1 in axis 2 of "other"'),
        (
            "float[n,h,w] x, float[1,n,1] other",
            (1, 3, 1),
            (2, 3, 4),
            '3 in axis 1 of|"other" has 3',
        ),
        ("float[n,h,w] x, float[n,1,1] other", (2, 1, 1), (2, 4, 3), '4 in axis 1 of "target"'),
    ],
)
def test_sizes_with_one_name_must_be_equal(inputs, other, target, message):
    made, batch = sized(inputs), (normal(2, 3, 4), normal(*other), normal(*target))
    for use in (made.step, made.gradients, made.fit, made.evaluate, made.predict):
        with pytest.raises(OrtgradError, match=message):
            use(batch)


def test_first_axes_that_are_not_the_batch_must_be_equal_too():
    nodes = "{ a = Mul(u, v) b = ReduceSum(a) z = Mul(x, w) y = Add(z, b) }"
    inputs = "float[n,1] x, float[edges] u, float[edges] v"
    source = parse(f"m ({inputs}) => (float[n,1] y) {nodes}", w=np.float32([2]))
    with pytest.raises(OrtgradError, match='"edges" is 3'):
        ortgrad.Trainer(source, "mse", train="w").step((X[:, :1], X[0], X[0, :1], X[:, :1]))


@pytest.mark.parametrize("name", ["?", '"None"', '"-1"', '"*"'])
def test_an_exporters_word_for_unknown_names_no_size(name):
    made, x = sized(f"float[n,{name},{name}] x, float[n,1,1] other"), normal(2, 3, 4)
    assert made.step((x, np.zeros((2, 1, 1)), x)) == pytest.approx((x**2).mean())


def regression(body="y = MatMul(x, w)", loss="mse"):
    stored = {"w": np.ones((2, 1), np.float32), "zero": np.array(0, np.float32)}
    source = parse(f"m (float[n,2] x) => (float[n,1] y) {{ {body} }}", **stored)
    return ortgrad.Trainer(source, loss, train="w", threads=1)


def with_row_5(array, value=np.nan):
    return np.where(np.arange(len(array))[:, None] == 5, np.float32(value), array)


ROWS, GOALS = normal(8, 2), normal(8, 1)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(
    ("data", "place"),
    [
        (lambda x, y: (x, y), "row 5"),
        (lambda x, y: {"x": pd.DataFrame(x), "target": y}, "row 5"),
        (lambda x, y: list(zip(x, y, strict=True)), "example 5"),
        (lambda x, y: [(x[:4], y[:4]), (x[4:], y[4:])], "batch 1 .* row 1"),
    ],
    ids=["arrays", "frame", "examples", "batches"],
)
def test_rows_that_are_not_finite_are_named(data, place, value):
    made = regression()
    for arrays in ((with_row_5(ROWS, value), GOALS), (ROWS, with_row_5(GOALS, value))):
        for use in (made.fit, made.evaluate):
            with pytest.raises(OrtgradError, match=f"{place}.*allow_nan"):
                use(data(*arrays))


def test_allow_nan_is_for_models_and_losses_that_deal_with_it():
    def known(y, target):
        return (y - target)[target == target] ** 2

    filling = "m = IsNaN(x) f = Where(m, zero, x) y = MatMul(f, w)"
    for made, data in (
        (regression(filling), (with_row_5(ROWS), GOALS)),
        (regression(loss=known), (ROWS, with_row_5(GOALS))),
    ):
        made.fit(data, batch_size=2, allow_nan=True)
        assert made.steps == 4
    with pytest.raises(OrtgradError, match='NaN or infinity in "x"'):
        regression().fit((with_row_5(ROWS), GOALS), batch_size=2, allow_nan=True)


def test_a_prediction_of_nan_costs_no_other_row():
    found = regression().predict(with_row_5(ROWS), batch_size=2)["y"]
    np.testing.assert_allclose(found, with_row_5(ROWS).sum(1, keepdims=True), rtol=1e-6)
