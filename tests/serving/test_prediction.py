from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ortgrad
from ortgrad import OrtgradError, losses
from tests.graphs import normal, parse
from tests.serving.models import (
    WORDS,
    linear,
    lines,
    per_text,
    per_token,
    put,
    rows_of,
    sigmoid,
    softmax,
    text_folder,
)
from tests.trainer.common import trainer

X, TABLE = normal(5, 4, seed=1), normal(len(WORDS), 3)
TEXTS = ["ada met bob in york", "bob", "new york"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict(*arguments, **options):
    return ortgrad.predict(*arguments, **{"threads": 1, "device": "cpu", **options})


def column(found, key):
    return [one[key] for one in found]


@pytest.mark.parametrize(
    ("last", "name", "rows", "loss", "link"),
    [
        ("Identity", "logits", "N", None, softmax),
        ("Identity", "logits", 2, None, softmax),
        ("Softmax", "y", "N", None, softmax),
        ("LogSoftmax", "y", "N", None, softmax),
        ("Sigmoid", "y", "N", None, sigmoid),
        ("Identity", "y", "N", "bce_with_logits", sigmoid),
        ("Identity", "y", "N", "focal", softmax),
    ],
)
def test_scores_are_probabilities_by_the_jobs_own_link(last, name, rows, loss, link):
    model, scores = linear(3, last, name, rows)
    if loss:
        trainer(model, loss).export(model := "out.onnx")
    found = predict(model, X, top_k=2, classes=list("abc"))
    assert column(found, "input") == [0, 1, 2, 3, 4]
    for one, p in zip(found, link(scores(X)), strict=True):
        wanted = {"abc"[n]: p[n] for n in np.argsort(-p)}
        assert list(one["scores"]) == [*wanted][:2] and one["label"] == next(iter(wanted))
        assert one["scores"] == pytest.approx({x: wanted[x] for x in one["scores"]}, 1e-5)
        marked = [x for x in wanted if wanted[x] > 0.5]
        assert one.get("labels") == (marked if link is sigmoid else None)


def test_no_input_and_no_number_get_no_label():
    assert predict(linear(3)[0], []) == []
    assert predict(linear(3)[0], X * np.nan, allow_nan=True)[0]["label"] is None


def test_an_output_that_nothing_explains_is_given_as_it_is():
    model, scores = linear(1, name="y")
    assert column(predict(model, X), "value") == pytest.approx(scores(X)[:, 0], 1e-5)
    with pytest.raises(OrtgradError, match="Leave out top_k"):
        predict(model, X, top_k=2)
    model = parse(
        """g (float[N, 4] x) => (int64[N] best, bool[N, 4] odd) {
            best = ArgMax<axis=1, keepdims=0>(x)
            odd = IsNaN(x)
        }"""
    )
    found = column(predict(model, {"x": X, "target": np.arange(5)}), "outputs")
    assert column(found, "best") == X.argmax(1).tolist()
    assert column(predict(model, X, output="best"), "value") == X.argmax(1).tolist()


def test_texts_are_named_and_labelled_from_every_source():
    model = text_folder(per_text(TABLE), ["no", "maybe", "yes"])
    p = softmax(np.array([rows_of(TABLE, text).sum(0) for text in TEXTS]))
    records = [{"text": text, "label": -1} for text in TEXTS]  # as test sets are published
    Path("a.csv").write_text("\n".join(["text", *TEXTS]))
    predictor = ortgrad.Predictor(model, batch_size=2, threads=1)
    for inputs in (TEXTS, [TEXTS], [records], [lines(records)], ["a.csv"]):
        found = list(predictor(*inputs))
        assert column(found, "input") == TEXTS
        assert column(found, "label") == [["no", "maybe", "yes"][n] for n in p.argmax(1)]
        assert column(found, "score") == pytest.approx(p.max(1), 1e-5)
    for mistyped in ("reviews.jsonl", "my cat.JPG", "reviews/", Path("bob")):
        with pytest.raises(OrtgradError, match="There is no file"):
            predictor("bob", mistyped)


def test_a_reranker_gives_a_value_for_each_pair():
    model = text_folder(per_text(TABLE[:, :1]), problem_type="regression")
    [found] = predict(model, [{"text": "ada", "text_pair": "bob"}])
    assert found["value"] == pytest.approx(rows_of(TABLE, "ada bob")[:, 0].sum(), 1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_entities_have_their_places_in_the_text(side):
    classes = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    tags = {"ada": 1, "love": 2, "##lace": 3, "bob": 1, "new": 3, "york": 4}
    table = 4 * np.eye(5)[[tags.get(word, 0) for word in WORDS]]
    texts = ["ada lovelace met bob in new  york.", "bob, bob", "met"]
    found = predict(text_folder(per_token(table), classes, side), texts)
    assert [[(x["text"], x["label"], x["start"]) for x in one["entities"]] for one in found] == [
        [("ada lovelace", "PER", 0), ("bob", "PER", 17), ("new  york", "LOC", 24)],
        [("bob", "PER", 0), ("bob", "PER", 5)],
        [],
    ]
    assert column(found[1]["words"], "label") == ["B-PER", "O", "B-PER"]
    assert found[0]["entities"][0]["score"] == pytest.approx(softmax(table[0])[0])


def sentence_folder(mode, *further):
    kinds = ["Transformer", "Pooling", *further]
    put(
        "m/modules.json", [{"path": f"{n}_{x}", "type": f"models.{x}"} for n, x in enumerate(kinds)]
    )
    put("m/1_Pooling/config.json", {f"pooling_mode_{mode}": True})
    return text_folder(per_token(TABLE, "last_hidden_state"))


def test_embeddings_are_pooled_as_the_model_is_served():
    tokens = [rows_of(TABLE, text) for text in TEXTS]
    plain = predict(text_folder(per_token(TABLE, "last_hidden_state")), TEXTS)
    np.testing.assert_allclose(column(plain, "embedding"), [x.mean(0) for x in tokens], 1e-5)
    found = predict(sentence_folder("lasttoken", "Normalize"), TEXTS)
    wanted = [x[-1] / np.linalg.norm(x[-1]) for x in tokens]
    np.testing.assert_allclose(column(found, "embedding"), wanted, 1e-5)
    with pytest.raises(OrtgradError, match="Dense"):
        predict(sentence_folder("mean_tokens", "Dense"), TEXTS)


def test_an_export_is_pooled_as_it_was_trained():
    model = text_folder(per_token(TABLE, "last_hidden_state"))
    trainer(model, losses.MultipleNegatives(pooling="max")).export("out.onnx")
    wanted = [rows_of(TABLE, text).max(0) for text in TEXTS]
    np.testing.assert_allclose(column(predict("out.onnx", TEXTS), "embedding"), wanted, 1e-5)
    [pair] = predict("out.onnx", [{"anchor": TEXTS[0], "positive": TEXTS[1]}])
    np.testing.assert_allclose(pair["embedding"], wanted[:2], 1e-5)


def test_ctc_is_decoded_greedily_with_the_models_own_blank():
    model = parse(
        "g (float[N, T, 4] x) => (float[N, T, 4] y) { y = MatMul(x, w) }", w=np.eye(4, dtype="f")
    )
    trainer(model, losses.CTC(blank=3)).export("first.onnx")
    trainer("first.onnx", losses.CTC(zero_infinity=True)).export("out.onnx")
    put("words/vocab.json", {"a": 0, "b": 1, "|": 2, "<pad>": 3})
    frames = np.eye(4, dtype="f")[[[0, 0, 3, 0, 2, 2, 1, 3]]]
    assert predict("out.onnx", frames)[0]["tokens"] == [0, 0, 2, 1]
    assert predict("out.onnx", frames, tokenizer="words")[0]["text"] == "aa b"


def test_masks_have_their_images_size_and_replace_only_earlier_predictions():
    model = parse("g (float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] logits) { logits = Relu(x) }")
    wanted = np.zeros((16, 48), np.uint8)
    wanted[:, :6], wanted[:, 24:] = 1, 2  # a centre crop would lose the first stripe
    for name in ("in/a/1.png", "in/b/1.png", "truth/a/1.png"):
        Path(name).parent.mkdir(parents=True)
        Image.fromarray(255 * np.eye(3, dtype=np.uint8)[wanted]).save(name)
    options = {"image_mean": [0], "image_std": [1], "classes": ["red", "green", "blue"]}
    for _ in range(2):
        found = predict(model, ["in/a/1.png", "in/b/1.png"], save_masks="out", **options)
    assert column(found, "mask_file") == ["out/a/1.png", "out/b/1.png"]
    assert found[0]["shares"] == {"blue": 0.5, "red": 0.375, "green": 0.125}
    with Image.open("out/b/1.png") as saved:
        np.testing.assert_array_equal([saved, found[1]["mask"]], [wanted, wanted])
    for folder, problem in ("in", "is also an input"), ("truth", "would replace"):
        with pytest.raises(OrtgradError, match=problem):
            predict(model, ["in/a/1.png", "in/b/1.png"], save_masks=folder, **options)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_trainer_joins_batches_of_different_lengths_on_the_tokenizers_side(side):
    made = trainer(text_folder(per_token(TABLE), side=side))
    found = made.predict(lines({"text": text} for text in TEXTS), batch_size=1)["logits"]
    for row, text in zip(found, TEXTS, strict=True):
        own = rows_of(TABLE, text)
        gap = 0, 6 - len(own)
        np.testing.assert_array_equal(
            row, np.pad(own, [gap[::-1] if side == "left" else gap, (0, 0)])
        )
