import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from sklearn import metrics as sk

from ortgrad.cli import main
from tests.graphs import normal, parse
from tests.serving.models import WORDS, linear, per_text, sigmoid, softmax, text_folder

X, LABELS = normal(20, 4), np.arange(20) % 3
MODEL, SCORES = linear(3)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.savez("data.npz", x=X, target=LABELS)


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main(shlex.split(f"{command} --threads 1")) == status
        out, error = capsys.readouterr()
        return error if status else json.loads(out) if "--json" in command else out

    return run


def test_evaluate_gives_a_key_for_each_metric_and_a_row_for_each_class(run):
    found = run("evaluate model.onnx --data data.npz --json")
    report = sk.classification_report(LABELS, SCORES(X).argmax(1), output_dict=True)
    assert list(found) == ["loss", "accuracy", "per_class"]
    assert found["loss"] == pytest.approx(sk.log_loss(LABELS, softmax(SCORES(X))), 1e-5)
    assert [*found["per_class"]["1"].values()] == pytest.approx([*report["1"].values()])
    *shares, support = report["2"].values()
    last = run("evaluate model.onnx --data data.npz").splitlines()[-1]
    assert last.split() == [*(f"{x:.3f}" for x in shares), f"{support:.0f}", "2"]


def test_a_table_is_read_as_in_training_and_the_loss_is_kept(run):
    names = np.array(["dog", "cat", "eel"])[LABELS]
    rows = [",".join([name, *map(str, x)]) for x, name in zip(X, names, strict=True)]
    Path("pets.csv").write_text("\n".join(["pet,a,b,c,d", *rows]))
    flags = "--data pets.csv --validation pets.csv --json"
    first = run(f"train model.onnx {flags} --target pet --label-smoothing 0.3 -o a.onnx")
    again = run(f"train a.onnx {flags} --lr 0 -o b.onnx")
    found = run("evaluate b.onnx --data pets.csv --json")
    assert [found["loss"], again["validation_loss"]] == pytest.approx(
        [first["validation_loss"]] * 2
    )
    chosen = [one["label"] for one in run("predict b.onnx pets.csv --json")]
    assert np.mean(names == chosen) == pytest.approx(found["accuracy"])


def test_predict_prints_a_line_for_each_input(run):
    p = sigmoid(SCORES(X))
    np.savez("data.npz", x=X)
    found = run("predict model.onnx data.npz data.npz --loss bce_with_logits --top-k 1")
    assert found.splitlines() == 2 * [
        f"data.npz:{row}\t{x.argmax()} {x.max():.4f}" for row, x in enumerate(p)
    ]
    assert "no file or folder" in run("predict model.onnx hello", 2)
    assert "nothing to predict" in run("predict model.onnx", 2)


def test_a_text_stays_text_and_a_mistyped_path_is_none(run):
    text_folder(per_text(normal(len(WORDS), 2)), ["no", "yes"])
    found = run("predict m 'ada\tbob\x1b' --text notes.txt").splitlines()
    assert [line.split("\t")[0] for line in found] == [r"ada\tbob\x1b", "notes.txt"]
    assert "--text" in run("predict m notes.txt", 2)


def test_images_are_named_by_their_paths_and_normalised_by_name(run):
    onnx.save(parse("g (float[N, 3, 1, 1] x) => (float[N, 3] y) { y = Flatten(x) }"), "flat.onnx")
    Path("photos").mkdir()
    Image.new("RGB", (1, 1), "white").save("photos/a.png")
    found = run("predict flat.onnx photos photos/a.png --image-mean imagenet --json")
    assert [one["input"] for one in found] == ["photos/a.png"] * 2
    wanted = (1 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225]
    assert found[0]["value"] == pytest.approx(wanted, 1e-5)
    assert "Give numbers" in run("predict flat.onnx photos --image-mean white", 2)
