"""What needs no old wheel. tests/ort_training/test_migration.py compares the two directly."""

import numpy as np
import onnx
import pytest
from onnxruntime import OrtValue

from models import mlp
from ortgrad import OrtgradError
from ortgrad.artifacts.convert import convert
from ortgrad.compat import artifacts, onnxblock
from ortgrad.compat.api import CheckpointState, LinearLRScheduler, Module, Optimizer
from ortgrad.compat.artifacts import LossType, OptimType
from tests.graphs import normal, parse
from tests.oracle import session

X, TARGET, W = normal(5, 3), normal(5, 2), normal(3, 2)


def linear():
    return parse("m (float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=W)


def load(folder, model, weights, loss=LossType.MSELoss, optimizer=OptimType.AdamW, **options):
    artifacts.generate_artifacts(
        model, weights, loss=loss, optimizer=optimizer, artifact_directory=folder, **options
    )
    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    module = Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    return state, module, Optimizer(folder / "optimizer_model.onnx", module)


def test_gradients_add_up_until_they_are_reset(tmp_path):
    state, module, _ = load(tmp_path, linear(), ["w"])
    gradient = X.T @ (X @ W - TARGET) / 5

    assert module(X, TARGET) == pytest.approx(np.mean((X @ W - TARGET) ** 2))
    module(X, TARGET)
    module.lazy_reset_grad()
    np.testing.assert_allclose(state.parameters["w"].grad, 2 * gradient, rtol=1e-5)
    module(X, TARGET)
    module.eval()(X, TARGET)
    np.testing.assert_allclose(state.parameters["w"].grad, gradient, rtol=1e-5)


def test_ort_values_are_answered_with_ort_values(tmp_path):
    state, module, _ = load(tmp_path, linear(), ["w"], additional_output_names=["y"])

    for training in (True, False):
        loss, y = module.train(training)(*map(OrtValue.ortvalue_from_numpy, (X, TARGET)))

        assert isinstance(loss, OrtValue) and loss.shape() == []
        assert loss.numpy() == pytest.approx(np.mean((X @ W - TARGET) ** 2))
        np.testing.assert_allclose(y.numpy(), X @ W, rtol=1e-5)
    np.testing.assert_allclose(state.parameters["w"].grad, X.T @ (X @ W - TARGET) / 5, rtol=1e-5)


def test_a_model_with_nothing_to_train_still_runs_in_both_modes(tmp_path):
    model = parse(
        "m (float[N, 3] x) => (float[N, 3] y) { y = Dropout(x, rate, on) }",
        rate=np.float32(0.5),
        on=np.array(True),
    )
    _, module, optimizer = load(tmp_path, model, None)

    # Each element is dropped or doubled, and so is as far from itself as it is from 0.
    assert module(X, X) == pytest.approx(np.mean(X**2))
    optimizer.step()
    assert module.eval()(X, X) == 0
    assert module.get_contiguous_parameters().size == 0
    assert onnx.load(tmp_path / "eval_model.onnx").graph.node[0].input == ["x", "rate", ""]


def test_a_nominal_checkpoint_trains_once_it_is_given_values(tmp_path):
    options = {"frozen_params": ["fc1.bias"], "nominal_checkpoint": True}
    _, whole, _ = load(tmp_path, mlp.build(), ["fc2.weight"], LossType.L1Loss, **options)
    assert (tmp_path / "nominal_checkpoint").stat().st_size < 300
    state = CheckpointState.load_checkpoint(tmp_path / "nominal_checkpoint")
    module = Module(tmp_path / "training_model.onnx", state)
    optimizer = Optimizer(tmp_path / "optimizer_model.onnx", module)
    batch, values = (normal(4, 64), normal(4, 10)), whole.get_contiguous_parameters()

    assert "fc1.bias" in state.parameters and module.get_parameters_size(False) == values.size
    for too_early in (
        lambda: state.parameters["fc1.bias"],
        lambda: module(*batch),
        lambda: module.copy_buffer_to_parameters(values),
        module.get_contiguous_parameters,
        optimizer.step,
    ):
        with pytest.raises(OrtgradError, match="nominal"):
            too_early()
    module.copy_buffer_to_parameters(values, trainable_only=False)

    assert module(*batch) == whole(*batch)
    before, parameter = module.get_contiguous_parameters(True), state.parameters["fc2.weight"]
    optimizer.step()
    first_step = 1e-3 * parameter.grad / (np.abs(parameter.grad) + 1e-6 / np.sqrt(1 - 0.999))
    np.testing.assert_allclose(parameter.data.ravel(), before - first_step.ravel(), atol=1e-6)


def test_adamw_adds_its_epsilon_before_the_bias_is_corrected(tmp_path):
    state, module, optimizer = load(tmp_path, linear(), ["w"])
    module(X, X @ W - np.float32(1e-4))
    g = state.parameters["w"].grad

    optimizer.step()

    expected = W - 1e-3 * g / (np.abs(g) + 1e-6 / np.sqrt(1 - 0.999))
    np.testing.assert_allclose(state.parameters["w"].data, expected, atol=1e-6)


def test_the_scheduler_warns_that_its_counts_are_swapped(tmp_path):
    with pytest.warns(UserWarning, match="rise for all 10 steps"):
        LinearLRScheduler(load(tmp_path, linear(), ["w"])[2], 2, 10, 0.1)


def test_running_statistics_move_in_training_and_serve_in_evaluation(tmp_path):
    ones, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    model = parse(
        """m (float[N, 3] x) => (float[N, 3] y) {
            y, m, v = BatchNormalization<training_mode = 1>(x, scale, bias, mean, variance)
        }""",
        scale=ones,
        bias=zeros,
        mean=zeros,
        variance=ones,
    )
    state, module, _ = load(tmp_path, model, ["scale", "bias"], frozen_params=["mean", "variance"])

    module(X, X)
    module.export_model_for_inferencing(tmp_path / "out.onnx", ["y"])

    mean, variance = 0.1 * X.mean(0), 0.9 + 0.1 * X.var(0, ddof=1)
    np.testing.assert_allclose(state.parameters["variance"].data, variance, rtol=1e-5)
    y = (X - mean) / np.sqrt(variance + 1e-5)
    assert module.eval()(X, X) == pytest.approx(np.mean((y - X) ** 2), rel=1e-4)
    exported = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(exported, full_check=True)
    np.testing.assert_allclose(session(exported)({"x": X})["y"], y, rtol=1e-5)


def test_a_block_may_add_nodes_itself(tmp_path):
    class Bounded(onnxblock.Block):
        def build(self, y):
            self.base.graph.node.append(onnx.helper.make_node("Tanh", [y], ["bounded"]))
            clipped = onnxblock.blocks.Clip(clip_max=0.5)("bounded")
            weights = np.float32([1, 3])
            return onnxblock.loss.BCEWithLogitsLoss(weights, "sum", weights)(clipped)

    _, module, _ = load(tmp_path, linear(), ["w"], Bounded())

    p, t = 1 / (1 + np.exp(-np.minimum(np.tanh(X @ W), 0.5))), np.float32(TARGET > 0)
    expected = -np.sum([1, 3] * ([1, 3] * t * np.log(p) + (1 - t) * np.log(1 - p)))
    assert module(X, t) == pytest.approx(expected, rel=1e-5)


def test_parameters_go_out_and_come_back_as_one_vector(tmp_path):
    state, module, _ = load(tmp_path, mlp.build(), ["fc2.bias"], frozen_params=["fc1.bias"])
    frozen = state.parameters["fc1.bias"].data.copy()

    module.copy_buffer_to_parameters(np.arange(10))

    assert module.get_contiguous_parameters().numpy().tolist() == [*frozen, *range(10)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requires_grad": ["W"]}, "initializer"),
        ({"frozen_params": ["w"]}, "both"),
        ({"loss": "mse"}, "LossType"),
        ({"optimizer": "sgd"}, "OptimType"),
        ({"additional_output_names": ["z"]}, "no tensor"),
        ({"ort_format": True}, "ort_format"),
        ({"custom_op_library": "absent.so"}, "no library"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, options, message):
    options = {"requires_grad": ["w"], "loss": LossType.MSELoss, **options}
    with pytest.raises(OrtgradError, match=message):
        artifacts.generate_artifacts(linear(), artifact_directory=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_training_model_for_the_old_runtime_is_refused(tmp_path):
    convert(linear(), tmp_path, "mse", format="ort-training")
    state = CheckpointState.load_checkpoint(tmp_path / "checkpoint")
    with pytest.raises(OrtgradError, match="Make it again"):
        Module(tmp_path / "training_model.onnx", state)
