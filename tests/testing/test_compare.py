import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ortgrad
from models import mlp
from ortgrad import OrtgradError
from ortgrad.testing import RegressionError, compare, record
from ortgrad.testing.summary import summarize
from tests.graphs import normal, parse
from tests.testing import mutations


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    path = tmp_path_factory.mktemp("baselines") / "mlp.safetensors"
    record(mlp.build(), path, loss="cross_entropy", kernels="portable")
    return path


def failure(model, reference, **options):
    with pytest.raises(RegressionError) as raised:
        compare(model, reference, kernels="portable", **options)
    return raised.value.report


def test_a_sketch_estimates_the_distance():
    x, change = normal(300, 400), 1e-3 * normal(300, 400, seed=1)
    distance = summarize(x).distance(summarize(x + change))
    assert distance == pytest.approx(np.linalg.norm(change), rel=0.35)


def test_a_sketch_sees_one_element_and_the_place_of_a_nan():
    x = normal(300, 400)
    moved, first, second = x.copy(), x.copy(), x.copy()
    moved[7, 9] += 0.5
    first[0, 0] = second[0, 1] = np.nan
    assert summarize(x).distance(summarize(moved)) == pytest.approx(0.5, rel=1e-5)
    assert summarize(first).distance(summarize(second)) == np.inf


def test_recording_again_gives_the_same_bytes(baseline, tmp_path):
    record(mlp.build(), tmp_path / "again", loss="cross_entropy", kernels="portable")
    assert (tmp_path / "again").read_bytes() == baseline.read_bytes()


def test_a_changed_weight_is_named(baseline):
    report = failure(mutations.weight(mlp.build(), "fc2.bias").model, baseline)
    assert (report.parting.node, report.parting.weight) == ("fc2", "fc2.bias")
    (changed,) = (tensor for tensor in report.worst if tensor.kind == "weight")
    assert changed.error == pytest.approx(0.01, rel=0.1)


def test_a_tolerance_can_be_overridden_by_kind_and_name(baseline):
    model = mutations.weight(mlp.build(), "fc2.bias").model
    assert compare(model, baseline, tolerance=0.1, kernels="portable")
    report = failure(model, baseline, tolerance={"*": 0.1, "weight:fc2.*": 1e-3})
    assert [tensor.name for tensor in report.worst] == ["fc2.bias"]


def test_another_optimizer_is_seen_in_training_alone(baseline):
    report = failure(mlp.build(), baseline, optimizer="adamw")
    assert {tensor.kind for tensor in report.worst} == {"loss", "update"}
    assert report.parting is None and "the optimizer" in str(report)


def test_weights_are_matched_though_renamed_and_transposed(baseline):
    model = mlp.build()
    weight, node = model.graph.initializer[0], model.graph.node[0]
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).T, "MatMul_7"))
    node.input[1] = weight.name
    del node.attribute[:]
    report = compare(model, baseline, kernels="portable")
    assert not report.unmatched
    renamed = {
        t.kind for t in report.tensors if (t.name, t.reference) == ("MatMul_7", "fc1.weight")
    }
    assert renamed == {"weight", "gradient", "update"}


def test_a_lost_output_is_a_difference():
    both = parse("m (float[3] x) => (y, z) { y = Sin(x) z = Cos(x) }")
    one = parse("m (float[3] x) => (y) { y = Sin(x) }")
    assert 'output "z"' in failure(one, both).problems[0]


def test_other_inputs_than_the_baselines_are_refused(baseline):
    with pytest.raises(OrtgradError, match="Record it again"):
        compare(mlp.build(), baseline, {"x": normal(5, 64)})


def test_a_random_model_is_refused(tmp_path):
    model = parse("m (float[3] x) => (y) { noise = RandomNormalLike(x) y = Add(x, noise) }")
    with pytest.raises(OrtgradError, match="draws random numbers"):
        record(model, tmp_path / "baseline.safetensors")


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-40], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]]
)
def test_a_damaged_baseline_is_refused(damage, baseline, tmp_path):
    (path := tmp_path / "damaged.safetensors").write_bytes(damage(baseline.read_bytes()))
    with pytest.raises(OrtgradError, match=r"damaged\.safetensors") as raised:
        compare(mlp.build(), path)
    assert not isinstance(raised.value, RegressionError)


def test_a_gradient_graph_can_be_read_and_compared():
    first, second = (ortgrad.gradient_graph(mlp.build()).model for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()
    assert first.producer_version == ortgrad.__version__
    described = [*first.graph.value_info, *first.graph.output]
    shaped = {value.name for value in described if value.type.tensor_type.HasField("shape")}
    assert {name for node in first.graph.node for name in node.output} <= shaped
    onnx.checker.check_model(first, full_check=True)
