"""A label in the data must mean the column that the model means by it."""

import json

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

import ortgrad
from models import mlp

X = np.random.default_rng(0).standard_normal((60, 3)).astype(np.float32)
ESTIMATORS = {
    "linear": LogisticRegression(),
    "network": MLPClassifier((4,), solver="lbfgs", alpha=5, tol=0.1, random_state=0),
}


def table(path, x, labels):
    rows = (",".join(map(str, [*row, label])) for row, label in zip(x, labels, strict=True))
    path.write_text("\n".join(["a,b,c,target", *rows]))
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("linear", ["ash", "elm", "oak"]),
        ("linear", [1, 2, 3]),
        ("linear", [-1, 1]),
        ("network", ["ash", "elm", "oak"]),
        ("network", [1, 2, 3]),
    ],
)
def test_a_table_that_lacks_a_class_is_read_by_the_models_own_labels(kind, names, tmp_path):
    columns = X[:, : len(names)].argmax(1)
    labels = np.array(names)[columns]
    estimator = ESTIMATORS[kind].fit(X, labels)
    kept = columns != (len(names) - 1 if names[0] == 1 else 0)
    expected = -np.log(estimator.predict_proba(X)[kept, columns[kept]]).mean()
    with ortgrad.Trainer(to_onnx(estimator, X), threads=1) as trainer:
        found = trainer.evaluate(table(tmp_path / "some.csv", X[kept], labels[kept]))
        assert found["loss"] == pytest.approx(expected, rel=1e-4)
        with pytest.raises(ortgrad.OrtgradError, match=r"not one of the classes|holds 7 in row 2"):
            trainer.evaluate(table(tmp_path / "other.csv", X[:1], [7]))


def test_a_new_head_drops_the_old_classes(tmp_path):
    model = mlp.build()
    onnx.helper.set_model_props(model, {"ortgrad.classes": '["cat", "dog"]'})
    with ortgrad.Trainer(model, head=ortgrad.Head(3), threads=1) as trainer:
        trainer.export(tmp_path / "new.onnx")
    assert "ortgrad.classes" not in {x.key for x in onnx.load(tmp_path / "new.onnx").metadata_props}


def classes_in(path):
    return json.loads({x.key: x.value for x in onnx.load(path).metadata_props}["ortgrad.classes"])


def test_classes_follow_the_head_into_an_adapter_and_a_checkpoint(tmp_path):
    model, new, data = mlp.build(), ["ash", "elm", "oak"], mlp.data(6)
    onnx.helper.set_model_props(model, {"ortgrad.classes": '["cat", "dog"]'})
    edits = {"head": ortgrad.Head(3), "lora": ortgrad.LoRA(2, alpha=np.float32(0.5))}
    with ortgrad.Trainer(model, threads=1, **edits) as trainer:
        ortgrad.convert(model, tmp_path, **edits)
        data["target"] = np.array(new * 2)
        trainer.fit(data, checkpoint=tmp_path / "checkpoint")
        trainer.export_adapter(tmp_path / "adapter")
        measures = trainer.evaluate(data)

    with ortgrad.Trainer(model, lora=tmp_path / "adapter", threads=1) as again:
        assert again.classes == new
        assert again.evaluate(data) == measures
    with pytest.raises(ortgrad.OrtgradError, match="its own head, of 3 classes"):
        ortgrad.Trainer(model, lora=tmp_path / "adapter", head=ortgrad.Head(4))
    ortgrad.export_state(model, tmp_path / "checkpoint", tmp_path / "resumed.onnx", **edits)
    assert classes_in(tmp_path / "resumed.onnx") == new
    ortgrad.export_state(model, tmp_path / "state.safetensors", tmp_path / "plain.onnx", **edits)
    assert not onnx.load(tmp_path / "plain.onnx").metadata_props
