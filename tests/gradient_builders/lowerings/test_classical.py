"""Real exports of scikit-learn: read, differentiated, trained and written back."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, PolynomialFeatures, StandardScaler
from sklearn.svm import LinearSVC

import ortgrad
from tests.oracle import assert_close, assert_gradients, session

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).standard_normal((60, 3)).astype(np.float32)
THREE = X.argmax(1)
TWO = (X[:, 0] > X[:, 1]).astype(np.int64)
NAMES = np.array(["ash", "elm", "oak"])


def as_array(scores):
    return np.array([list(row.values()) for row in scores]) if isinstance(scores, list) else scores


COLUMNS = make_column_transformer((MinMaxScaler(), [0, 2]), (PolynomialFeatures(), [1]))
PIPELINES = {
    "multinomial": (make_pipeline(StandardScaler(), LogisticRegression()), NAMES[THREE]),
    "binary": (LogisticRegression(), TWO),
    "one against the rest": (OneVsRestClassifier(LogisticRegression()), THREE),
    "sgd": (SGDClassifier(loss="log_loss", alpha=0.1, random_state=0), TWO),
    "margin": (LinearSVC(), TWO),
    "regression": (make_pipeline(SimpleImputer(), Normalizer(), PCA(2), Ridge()), X[:, :2]),
    "columns": (make_pipeline(COLUMNS, Ridge()), X[:, 0]),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_outputs_and_input_gradients(name):
    estimator, y = PIPELINES[name]
    model = to_onnx(estimator.fit(X, y), X)
    *labels, scores = (output.name for output in model.graph.output)
    run, feed = session(model), {"X": X[:4]}

    def forward(feed):
        return {scores: as_array(run(feed)[scores]).astype(np.float32)}

    assert_gradients(model, feed, forward=forward)
    results = session(ortgrad.gradient_graph(model, wrt="X", seed_with_ones=True).model)({"X": X})
    for label in labels:
        np.testing.assert_array_equal(results[label], run({"X": X})[label])


def test_coefficients_have_the_gradient_of_least_squares():
    model = to_onnx(Ridge().fit(X, X[:, :2]), X)
    built = ortgrad.gradient_graph(model)
    seed = X[:, 1:]
    results = session(built.model)({"X": X, built.seeds["variable"]: seed})
    assert_close(results[built.grads["LinearRegressor.coefficients"]], seed.T @ X, 1e-5)
    assert_close(results[built.grads["LinearRegressor.intercepts"]], seed.sum(0), 1e-5)


@pytest.mark.parametrize("y", [TWO, THREE], ids=["binary", "multinomial"])
def test_training_continues_and_is_written_back(y, tmp_path):
    """A heavily regularised classifier has much left to learn."""
    estimator = make_pipeline(StandardScaler(), LogisticRegression(C=0.01)).fit(X, y)
    model = to_onnx(estimator, X)
    onnx.save(model, tmp_path / "before.onnx")
    batch = {"X": X, "target": y}

    def log_loss(probabilities):
        return -np.log(probabilities[np.arange(len(y)), y]).mean()

    optimizer = ortgrad.optim.AdamW(lr=0.1)
    with ortgrad.Trainer(
        tmp_path / "before.onnx", "cross_entropy", optimizer, threads=1
    ) as trainer:
        losses = [trainer.step(batch) for _ in range(30)]
        trainer.export(tmp_path / "after.onnx")
        final = trainer.step(batch)
    trained = onnx.load(tmp_path / "after.onnx")
    assert trained.graph.output == model.graph.output
    assert [n.op_type for n in trained.graph.node] == [n.op_type for n in model.graph.node]
    probabilities = as_array(session(trained)({"X": X})["output_probability"])
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-6)
    assert losses[0] == pytest.approx(log_loss(estimator.predict_proba(X)), rel=1e-5)
    assert final == pytest.approx(log_loss(probabilities), rel=1e-4)
    assert final < losses[0] / 2
