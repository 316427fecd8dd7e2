import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from sklearn import metrics as sk

import ortgrad
from models import mlp
from ortgrad import OrtgradError, losses, optim
from ortgrad.callbacks import JsonLog
from ortgrad.metrics import F1
from ortgrad.serving.picture import draw_confusion
from tests.graphs import normal, parse
from tests.serving.models import WORDS, linear, lines, per_token, sigmoid, softmax, text_folder
from tests.trainer.common import DATA, trainer

X, RANDOM = normal(50, 4, seed=1), np.random.default_rng(0)
LABELS, MARKS = RANDOM.integers(3, size=50), RANDOM.integers(2, size=(50, 3))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluate(*arguments, **options):
    return ortgrad.evaluate(*arguments, **{"threads": 1, "device": "cpu", **options})


def assert_figures(result, truth, chosen, count):
    wanted = sk.precision_recall_fscore_support(truth, chosen, labels=range(count), zero_division=0)
    found = [list(figures.values()) for figures in result.per_class.values()]
    np.testing.assert_allclose(np.transpose(found), wanted)
    if np.ndim(truth) == 1:
        matrix = sk.confusion_matrix(truth, chosen, labels=range(count))
        np.testing.assert_array_equal(result.confusion_matrix, matrix)


@pytest.mark.parametrize(("last", "rows"), [("Identity", "N"), ("Softmax", "N"), ("Identity", 8)])
def test_a_classifiers_figures_are_scikit_learns(last, rows):
    model, scores = linear(4, last, rows=rows)  # the data lacks the last class
    result = evaluate(model, {"x": X, "target": LABELS}, metrics=["f1_weighted"], batch_size=8)
    p, chosen = softmax(scores(X)), scores(X).argmax(1)
    assert result == pytest.approx(
        {
            "loss": sk.log_loss(LABELS, p, labels=range(4)),
            "accuracy": sk.accuracy_score(LABELS, chosen),
            "f1_weighted": sk.f1_score(LABELS, chosen, average="weighted"),
        },
        rel=1e-5,
    )
    assert_figures(result, LABELS, chosen, 4)


def test_independent_labels_have_figures_and_only_a_single_one_has_a_matrix():
    model, scores = linear(3)
    result = evaluate(model, {"x": X, "target": MARKS}, "bce_with_logits", batch_size=7)
    assert_figures(result, MARKS, scores(X) > 0, 3)
    assert result.confusion_matrix is None
    with pytest.raises(OrtgradError, match="needs one class for each"):
        evaluate(model, {"x": X, "target": MARKS}, "bce_with_logits", confusion_matrix="a.png")
    model, scores = linear(1)
    result = evaluate(model, {"x": X, "target": MARKS[:, 0]}, "bce_with_logits")
    assert result["loss"] == pytest.approx(sk.log_loss(MARKS[:, 0], sigmoid(scores(X))), 1e-5)
    assert_figures(result, MARKS[:, 0], scores(X)[:, 0] > 0, 2)


def test_pixels_that_are_ignored_are_not_counted():
    model = parse("g (float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Identity(x) }")
    x, masks = normal(5, 3, 4, 6), np.random.default_rng(1).choice([0, 1, 2, -100], (5, 4, 6))
    result = evaluate(model, {"x": x, "target": masks}, batch_size=2)
    assert_figures(result, masks[masks >= 0], x.argmax(1)[masks >= 0], 3)


def test_words_are_counted_under_the_folders_own_labels():
    classes, table = ["O", "B-PER", "B-LOC"], normal(len(WORDS), 3)
    words, tags = ["ada", "lovelace", "met", "bob", "in", "york"], [1, 0, 0, 1, 0, 2]
    data = lines([{"tokens": words[:n], "tags": [classes[x] for x in tags[:n]]} for n in (6, 2)])
    result = evaluate(text_folder(per_token(table), classes), data)
    chosen = table[[WORDS.index(word[:4]) for word in words + words[:2]]].argmax(1)
    assert list(result.per_class) == classes
    assert_figures(result, tags + tags[:2], chosen, 3)


def test_a_model_that_cannot_train_is_evaluated_without_a_backward_pass(monkeypatch):
    model = parse(
        """g (float[N, 4] x) => (float[N, 3] logits) {
            q, scale, zero = DynamicQuantizeLinear(x)
            z = MatMulInteger(q, w, zero)
            f = Cast<to=1>(z)
            logits = Mul(f, scale)
        }""",
        w=np.eye(4, 3, dtype=np.int8),
    )
    with pytest.raises(OrtgradError, match="nothing to train"):
        trainer(model)
    monkeypatch.delattr("ortgrad.step.step.Step.__init__")
    x = 5 * np.eye(4, dtype="f")[LABELS]
    result = evaluate(model, {"x": x, "target": LABELS})
    assert result == pytest.approx({"loss": np.log(1 + 2 * np.exp(-5)), "accuracy": 1}, rel=1e-3)


def two_outputs():
    return parse(
        "g (float[N, 4] x) => (float[N, 3] a, float[N, 3] b) { a = MatMul(x, v) b = MatMul(x, w) }",
        v=normal(4, 3, seed=1),
        w=normal(4, 3, seed=2),
    )


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (losses.CrossEntropy(label_smoothing=0.2, weight=np.array([1, 2, 3])), LABELS),
        (losses.CrossEntropy(soft_targets=True), softmax(X[:, :3])),
        (losses.BCEWithLogits(pos_weight=np.array([1.0, 2, 3])), MARKS),
        (losses.Huber(0.3), X[:, :3]),
        (losses.Focal, LABELS),
    ],
)
def test_an_export_needs_no_option_that_training_had(loss, target):
    made = trainer(two_outputs(), loss, output="b", target="y", materialize_grads=True)
    made.fit(data := {"x": X, "y": target}, export="out.onnx")
    assert evaluate("out.onnx", data) == pytest.approx(made.evaluate(data))
    again = ortgrad.Trainer("out.onnx", target="y", train="w")
    assert again.evaluate(data) == pytest.approx(made.evaluate(data))


def test_the_jobs_settings_go_with_its_name_unless_others_are_given():
    model, scores = linear(3)
    trainer(model, losses.Huber(0.1)).export("out.onnx")
    error, data = abs(scores(X)), {"x": X, "target": np.zeros((50, 3))}

    def huber(delta):
        return np.where(error < delta, error**2 / 2, delta * (error - delta / 2)).mean()

    for options, wanted in [
        ({"loss": "huber"}, huber(0.1)),
        ({"loss_options": {"delta": 2}}, huber(2)),
        ({"loss": losses.Huber()}, huber(1)),
        ({"loss": "l1"}, error.mean()),
    ]:
        assert evaluate("out.onnx", data, **options)["loss"] == pytest.approx(wanted, 1e-5)
    with_head = ortgrad.Trainer("out.onnx", head=ortgrad.Head(3, on="z"))
    assert "accuracy" in with_head.evaluate({"x": X, "target": LABELS})


def test_metrics_are_recorded_by_what_they_measure():
    made = trainer(metrics=[F1("weighted"), "top3", lambda scores, target: 0.0])
    made.export("out.onnx")
    own, found = made.evaluate(DATA), evaluate("out.onnx", DATA, metrics=["recall"])
    assert list(found) == ["loss", "accuracy", "f1_weighted", "top3", "recall"]
    assert (found["f1_weighted"], found["top3"]) == (own["f1"], own["top3"])


def test_a_loss_that_has_no_name_is_asked_for():
    def quartic(output, target):
        return (output - target) ** 4

    model, scores = linear(3)
    trainer(model, quartic).export("out.onnx")
    data = {"x": X, "target": np.zeros((50, 3))}
    for call in (lambda: evaluate("out.onnx", data), lambda: ortgrad.Trainer("out.onnx")):
        with pytest.raises(OrtgradError, match=r"custom loss.*--loss"):
            call()
    assert evaluate("out.onnx", data, quartic)["loss"] == pytest.approx((scores(X) ** 4).mean())
    np.testing.assert_allclose(ortgrad.predict("out.onnx", X)[0]["value"], scores(X)[0], 1e-5)


def test_a_student_is_evaluated_on_labels():
    trainer(None, losses.KLDivergence(temperature=2), teacher=mlp.build(1)).export("out.onnx")
    assert evaluate("out.onnx", DATA) == pytest.approx(trainer().evaluate(DATA))


def test_the_log_and_the_export_record_options_but_no_path_no_data_and_no_secret(tmp_path):
    onnx.save(mlp.build(), model := tmp_path / "secret-model.onnx")
    np.savez(data := str(tmp_path / "secret-data.npz"), x=DATA["x"])
    np.savez(held_out := "secret-held-out.npz", x=DATA["x"])
    privacy = optim.Privacy(1.0, insecure_seed=987654321)
    optimizer = optim.SGD(0.25, privacy=privacy, schedule=optim.Schedule("cosine"))
    made = trainer(model, "mse", optimizer, teacher=str(model), random_seed=41, freeze="fc1.*")
    options = {"validation": held_out, "checkpoint": "secret-run", "allow_nan": True}
    made.fit(data, 2, 20, callbacks=[JsonLog("secret-log")], export="out.onnx", **options)

    first, *rest = map(json.loads, Path("secret-log").read_text().splitlines())
    run = first["run"]
    assert first["event"] == "step" and not any("run" in line for line in rest)
    assert (run["random_seed"], run["versions"]["ortgrad"]) == (41, ortgrad.__version__)
    assert run["options"]["trainer"].items() >= {"freeze": "fc1.*", "teacher": "given"}.items()
    assert run["options"]["optimizer"].items() >= {"type": "SGD", "lr": 0.25}.items()
    assert run["options"]["fit"].items() >= {"epochs": 2, "validation": "given"}.items()
    assert run["options"]["data"] == {"allow_nan": True}
    metadata = " ".join(entry.value for entry in onnx.load("out.onnx").metadata_props)
    assert json.dumps(run) in metadata
    for word in ("secret", tmp_path.name, "987654321"):
        assert word not in metadata + Path("secret-log").read_text()


def test_a_bad_picture_is_refused_before_the_work_and_replaces_no_input():
    with pytest.raises(OrtgradError, match=r"End its name in \.png"):
        evaluate("absent.onnx", DATA, confusion_matrix="a.jpg")
    onnx.save(mlp.build(), "model.png", format="protobuf")
    with pytest.raises(OrtgradError, match="is also an input"):
        evaluate("model.png", DATA, confusion_matrix="model.png")
    with pytest.raises(OrtgradError, match="random_flip"):
        evaluate(mlp.build(), DATA, random_flip="both")


@pytest.mark.slow
def test_labels_are_drawn_as_plain_text_however_many_they_are():
    names = ["$5 to $10", r"$\undefined$", "<b>&", "猫", "long " * 100]
    draw_confusion(np.eye(5, dtype=int), names, "a.svg")
    drawn = Path("a.svg").read_text("utf-8")
    assert all(f">{x}<" in drawn for x in ("$5 to $10", r"$\undefined$", "&lt;b&gt;&amp;", "猫"))
    draw_confusion(np.eye(1000, dtype=int), [f"{names[n % 5]}{n}" for n in range(1000)], "a.png")
    with Image.open("a.png") as picture:
        assert 2000 < min(picture.size) <= max(picture.size) < 4000
