"""Each metric against scikit-learn or a count by hand, in batches that do not divide the data."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

from ortgrad import OrtgradError, metrics, optim
from ortgrad.losses import CrossEntropy, Target
from tests.graphs import normal, parse
from tests.trainer.common import trainer

ROWS = 50


def passing_on(*shape):
    sizes = ", ".join(map(str, ["N", *shape]))
    text = f"g (float[{sizes}] x) => (float[{sizes}] y) {{ y = Add(x, bias) }}"
    return parse(text, bias=np.zeros(shape[-1], "f"))


def measured(metric, scores, target, loss="cross_entropy", **options):
    made = trainer(passing_on(*scores.shape[1:]), loss, train="bias", metrics=metric)
    return made.evaluate({"x": scores.astype("f"), "target": target}, batch_size=7, **options)


def labelled(*shape):
    scores = normal(ROWS, *shape)
    return scores, (scores + normal(ROWS, *shape, seed=5)).argmax(-1)


OF_COUNTS = [
    (metrics.F1, sk.f1_score),
    (metrics.Precision, sk.precision_score),
    (metrics.Recall, sk.recall_score),
    (metrics.IoU, sk.jaccard_score),
]


@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_counts_of_classes_and_of_labels(average):
    chosen = [kind(average) for kind, _ in OF_COUNTS]
    scores, target = labelled(4)
    labels = scores + normal(ROWS, 4, seed=5) > 0
    of_classes = measured(chosen, scores, target)
    of_labels = measured(chosen, scores, labels.astype("f"), "bce_with_logits")
    for metric, (_, peer) in zip(chosen, OF_COUNTS, strict=True):
        expected = peer(target, scores.argmax(1), average=average)
        assert of_classes[metric.name] == pytest.approx(expected)
        assert of_labels[metric.name] == pytest.approx(peer(labels, scores > 0, average=average))


CLASS = Target("int64")


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, target=CLASS: CrossEntropy()(y, target) + abs(y).mean(),
        lambda y, target=CLASS: (y.max(1) - target.astype("float32")) ** 2,
    ],
    ids=["around a built-in one", "of its own"],
)
def test_a_python_loss_has_metrics_too(loss):
    scores, target = labelled(4)
    expected = sk.f1_score(target, scores.argmax(1), average="macro")
    assert measured("f1", scores, target, loss)["f1"] == pytest.approx(expected)


def test_of_two_classes_the_second_is_the_positive():
    scores, target = labelled(2)
    found = measured(["f1", "auroc"], scores, target)
    assert found["f1"] == pytest.approx(sk.f1_score(target, scores.argmax(1)))
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(target, softmax(scores, 1)[:, 1]))


def test_ignored_tokens_do_not_count():
    scores, target = labelled(3, 4)
    target[::2, -1] = -100

    def rows(scores, target):
        return len(target)

    found = measured(["auroc", "top2", "perplexity", rows], scores, target)
    p, truth = softmax(scores, -1)[target >= 0], target[target >= 0]
    assert found["rows"] == len(truth)
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(truth, p, multi_class="ovr"))
    assert found["top2"] == pytest.approx(sk.top_k_accuracy_score(truth, p, k=2))
    assert found["perplexity"] == pytest.approx(np.exp(sk.log_loss(truth, p)), rel=1e-5)


def test_an_entity_counts_only_whole():
    classes = ["O", "B-PER", "I-PER", "B-LOC"]
    true, chosen = np.array([[1, 2, 0, 1], [2, 0, 3, 3]]), np.array([[1, 0, 0, 1], [2, 0, 3, 0]])
    found = measured("entity_f1", np.eye(5)[chosen], true, classes=[*classes, "I-LOC"])
    assert found["entity_f1"] == pytest.approx(2 * 3 / (5 + 4))


def test_the_error_rate_is_of_decoded_texts():
    frames = np.array([[1, 1, 0, 1, 2], [0, 2, 2, 0, 0]])  # 1 1 2, and 2
    found = measured("error_rate", 9 * np.eye(3)[frames], np.array([[1, 2], [1, 1]]), "ctc")
    assert found["error_rate"] == (1 + 2) / 4


@pytest.mark.parametrize(("monitor", "best"), [("f1", max), ("perplexity", min)])
def test_fit_keeps_the_best_epoch(monitor, best):
    scores, target = labelled(4)
    data = {"x": (scores + np.arange(4)).astype("f"), "target": target}
    made = trainer(passing_on(4), optimizer=optim.SGD(0.5), train="bias", metrics=monitor)
    history = made.fit(data, 5, validation=data, monitor=monitor, keep_best=True)
    values = [report.validation[monitor] for report in history]
    assert made.evaluate(data)[monitor] == best(values) != values[0]


def test_a_metric_that_does_not_fit_the_loss_is_refused():
    with pytest.raises(OrtgradError, match="needs the ctc loss"):
        trainer(metrics="error_rate")
    with pytest.raises(OrtgradError, match="auroc"):
        trainer(metrics="aucroc")
