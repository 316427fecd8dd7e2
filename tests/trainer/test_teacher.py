"""Distillation from a second model, whose weights have the student's names."""

import numpy as np
import onnx
import pytest
from scipy.special import rel_entr, softmax

from models import mlp
from tests.trainer.common import DATA, mlp_by_hand, stored, trainer


@pytest.fixture
def teacher():
    model = mlp.build()
    for weight in model.graph.initializer:
        changed = onnx.numpy_helper.to_array(weight)[::-1] * 2
        weight.CopyFrom(onnx.numpy_helper.from_array(changed, weight.name))
    return model


def logits_of(*models):
    return (mlp_by_hand(stored(model), DATA)[0] for model in models)


def test_the_teachers_output_is_the_target(teacher):
    p, q = (softmax(logits, 1) for logits in logits_of(teacher, mlp.build()))
    found = trainer(loss="kl_div", teacher=teacher).gradients({"x": DATA["x"]})
    assert found.keys() == stored(teacher).keys()
    assert found.loss == pytest.approx(rel_entr(p, q).sum(1).mean(), rel=1e-5)
    np.testing.assert_allclose(found["fc2.bias"], (q - p).mean(0), atol=1e-6)


def test_a_function_gets_it_and_the_export_does_not(teacher, tmp_path):
    made = trainer(loss=lambda logits, teacher: ((logits - teacher) ** 2).mean(), teacher=teacher)
    theirs, own = logits_of(teacher, mlp.build())
    assert made.step({"x": DATA["x"]}) == pytest.approx(((own - theirs) ** 2).mean(), rel=1e-5)
    made.export(tmp_path / "student.onnx")
    assert stored(tmp_path / "student.onnx").keys() == stored(teacher).keys()
