"""The retrieval metrics in a trainer, its export and the command. tests/oracle checks values."""

import json

import numpy as np
import pytest

import ortgrad
from ortgrad import OrtgradError, cli, metrics, optim
from tests.graphs import parse
from tests.trainer.common import trainer
from tests.trainer.test_cached import LISTED, encoder, text, tokenizer_in

# On a circle: the first query has two relevant documents, which it ranks first and third.
ANGLES = np.radians([0, 10, 0, 50, 40, 30])
POINTS = {
    "x": np.c_[np.cos(ANGLES), np.sin(ANGLES)].astype("f")
    * np.float32([[1], [3], [1], [2], [5], [1]])
}
NAMES = ["ndcg@3", "mrr@1", "recall@2"]


def identity(rows="N"):
    return parse(f"g (float[{rows},2] x) => (y) {{ y = MatMul(x, w) }}", w=np.eye(2, dtype="f"))


def lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize(("rows", "batch_size"), [("N", 1), ("N", 3), (4, None)])
def test_arrays_in_closed_form(rows, batch_size):
    data = {"x": POINTS["x"].copy()}
    data["x"][4] = np.cos(0.5), np.sin(0.5)  # nearest to its own positive
    found = trainer(identity(rows), "multiple_negatives", metrics=NAMES).evaluate(data, batch_size)
    ndcg = (1 + 1 / 2) / (1 + 1 / np.log2(3))
    assert [found[name] for name in NAMES] == pytest.approx([(ndcg + 1) / 2, 1, (0.5 + 1) / 2])


@pytest.mark.parametrize(("weight", "most"), [(0, 0.1), (np.nan, np.nan)])
def test_a_collapsed_model_does_not_score(weight, most):
    made = trainer(identity(), "multiple_negatives", metrics=["recall@1"])
    made.parameters = np.full(4, weight)
    found = made.evaluate({"x": np.arange(40, dtype="f").reshape(20, 2)})["recall@1"]
    assert found == pytest.approx(most, nan_ok=True)


def test_a_run_is_judged_by_them_and_its_export_remembers(tmp_path, capsys):
    rng = np.random.default_rng(0)
    data = lines(
        tmp_path / "data.jsonl", [{"query": text(rng), "answer": text(rng)} for _ in range(24)]
    )
    corpus = lines(tmp_path / "corpus.jsonl", [{"text": text(rng)} for _ in range(50)])
    options = {
        "loss_options": {"matryoshka_dims": [6, 3]},
        "metrics": [metrics.NDCG(5, dimensions=3)],
    }
    made = trainer(encoder(), "multiple_negatives", optim.Adam(0.1), accumulate=2, **options)
    name, reading = "ndcg@5_dim3", {"tokenizer": tokenizer_in(tmp_path), "corpus": corpus}
    history = made.fit(data, 3, 6, validation=data, monitor=name, keep_best=True, **reading)
    best = max((report.validation for report in history), key=lambda found: found[name])
    assert made.evaluate(data, 6) == best
    assert made.evaluate(data, 6, corpus=None)[name] > best[name]
    assert made.predict(["a b"])["last_hidden_state"].shape == (1, 2, 6)

    made.export(tmp_path / "trained.onnx")
    words = ["evaluate", tmp_path / "trained.onnx", "--data", data, "--corpus", corpus, "--json"]
    words += ["--batch-size", 6, "--tokenizer", reading["tokenizer"]]
    assert not cli.main([*map(str, words)])
    assert json.loads(capsys.readouterr().out) == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "names", "corpus", "message"),
    [
        ("contrastive", ["mrr"], None, "needs queries with their positives"),
        ("triplet", ["mrr@0"], None, "k "),
        ("triplet", ["mrr@1_dim7"], None, "an embedding has 6"),
        ("multiple_negatives", [], [{"text": "a"}], "Add one of those"),
        ("multiple_negatives", ["mrr"], [{"body": "a"}], "has no texts"),
        ("multiple_negatives", ["mrr"], [{"text": "a"}, {"text": 1}], "line 2.*not valid text"),
        ("multiple_negatives", ["mrr"], [], "empty"),
    ],
)
def test_mistakes(loss, names, corpus, message, tmp_path):
    reading = {"tokenizer": tokenizer_in(tmp_path)}
    reading["corpus"] = None if corpus is None else lines(tmp_path / "corpus.jsonl", corpus)
    with pytest.raises(OrtgradError, match=message):
        ortgrad.evaluate(encoder(), LISTED, loss, metrics=names, **reading)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matryoshka_dims": [7]}, "up to 6"),
        ({"matryoshka_dims": 4}, "a list"),
        ({"matryoshka_dims": [4, 0]}, "each of matryoshka_dims"),
        ({"matryoshka_dims": [4], "matryoshka_weights": [1, 1]}, "one for each"),
    ],
)
def test_mistaken_matryoshka_sizes(options, message):
    with pytest.raises(OrtgradError, match=message):
        trainer(encoder(), "triplet", loss_options=options)
