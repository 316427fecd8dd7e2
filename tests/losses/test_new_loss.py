"""A loss that the package does not know is one record: all else follows its `ExampleSpec`."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest

from gradient_builders.formulas import softplus
from ortgrad import LoRA, OrtgradError, optim
from ortgrad.losses.objective import ExampleSpec, Loss, Objective
from tests.data.common import VOCABULARY, save_tokenizer, write
from tests.graphs import normal, parse
from tests.trainer.common import trainer

W = normal(3, 1)
SCORER = parse("g (float[N, 3] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=W)
X = normal(12, 3, seed=1)


@dataclass(frozen=True)
class Preference(Loss):
    """Bradley and Terry's loss: the first row of each pair should score above the second."""

    example = ExampleSpec(rows=2, text_keys=("chosen", "rejected"), has_target=False)

    def objective(self, scores):
        margin = scores[::2] - scores[1::2]
        mean = Objective.mean_of(softplus(-margin))
        wrong = (margin < 0).cast(scores.dtype).sum()
        return replace(mean, metrics={"inversions": (wrong, mean.weight)}, errors=["inversions"])


def gaps(x):
    return x[::2] - x[1::2]


def preference(margin):
    return np.logaddexp(0, -margin).mean()


def test_fit_counts_pairs_and_never_parts_them():
    made = trainer(SCORER, Preference(), optim.SGD(0.0))
    (report,) = made.fit({"x": X}, batch_size=2)
    assert made.steps == 3
    assert report.loss == pytest.approx(preference(gaps(X) @ W), rel=1e-5)


def test_its_metric_is_better_when_lower():
    made = trainer(SCORER, Preference(), optim.SGD(1.0))
    assert made.evaluate({"x": X})["inversions"] == pytest.approx((gaps(X) @ W < 0).mean())
    history = made.fit({"x": X}, 8, validation={"x": X}, monitor="inversions")
    found = [report.validation["inversions"] for report in history]
    assert made.best_epoch.validation["inversions"] == min(found) < max(found)


def test_each_pair_has_a_gradient_of_its_own():
    found = trainer(SCORER, Preference()).per_example_gradients({"x": X})["w"]
    np.testing.assert_allclose(found[..., 0], -gaps(X) / (1 + np.exp(gaps(X) @ W)), rtol=1e-4)


def test_examples_that_interact_have_none():
    class InBatch(Preference):
        example = replace(Preference.example, interacts=True)

    with pytest.raises(OrtgradError, match="compares each row with the others"):
        trainer(SCORER, InBatch()).per_example_gradients({"x": X})


def test_a_record_gives_its_texts_by_the_keys_of_the_loss(tmp_path):
    pytest.importorskip("tokenizers")
    table = normal(len(VOCABULARY), 1)
    model = parse("g (int64[N, T] input_ids) => (y) { y = Gather(w, input_ids) }", w=table)
    pairs = [("good", "bad"), ("very", "good")]
    lines = (json.dumps({"rejected": worse, "chosen": better}) for better, worse in pairs)
    data = write(tmp_path / "data.jsonl", "\n".join(lines))
    found = trainer(model, Preference()).evaluate(data, tokenizer=save_tokenizer(tmp_path))
    scores = table[[VOCABULARY.index(word) for pair in pairs for word in pair]]
    margins = np.pad(gaps(scores), [(0, 0), (1, 1)])  # both texts have the same [CLS] and [SEP]
    assert found["loss"] == pytest.approx(preference(margins), rel=1e-5)


def test_it_can_compare_the_model_with_its_view_without_adapters():
    class Relative(Preference):
        def input(self, ctx):
            return ctx.output() - ctx.model.inference(adapters=False).outputs["y"]

    made = trainer(SCORER, Relative(), optim.SGD(1.0), lora=LoRA(1))
    assert made.step({"x": X}) == pytest.approx(np.log(2))
    change = made.parameters["w.lora_A"] @ made.parameters["w.lora_B"]
    expected = preference(gaps(X) @ change)
    assert made.evaluate({"x": X})["loss"] == pytest.approx(expected, rel=1e-5)
    assert made.step({"x": X}) == pytest.approx(expected, rel=1e-5) and expected < 0.69
