"""Building models with blocks, without `generate_artifacts`."""

import numpy as np
import onnx
import pytest

from ortgrad import OrtgradError
from ortgrad.compat import artifacts, onnxblock
from ortgrad.compat.api import CheckpointState, Module, Optimizer
from ortgrad.compat.onnxblock import blocks
from tests.graphs import normal, parse
from tests.oracle import session

X, TARGET, W, B = normal(5, 3), normal(5, 2), normal(3, 2), normal(2)
ERROR = X @ W + B - TARGET


def affine():
    return parse("m (float[N, 3] x) => (float[N, 2] y) { y = Gemm(x, w, b) }", 14, w=W, b=B)


def made_of(kind, build):
    return type("Made", (kind,), {"build": lambda _, *names: build(*names)})()


def training_block(model, **requires_grad):
    block = made_of(onnxblock.TrainingBlock, onnxblock.loss.MSELoss())
    for name, value in requires_grad.items():
        block.requires_grad(name, value)
    with onnxblock.base(model):
        return block, block("y")


def test_a_forward_block_gives_a_model_of_its_result_and_leaves_the_base():
    model, block = affine(), made_of(onnxblock.ForwardBlock, onnxblock.loss.L1Loss())
    with onnxblock.base(model) as accessor:
        loss = block("y")

    assert model == affine() and accessor.model == block.to_model_proto()
    onnx.checker.check_model(accessor.model, full_check=True)
    found = session(accessor.model)({"x": X, "target": TARGET})
    assert found == {loss: pytest.approx(np.abs(ERROR).mean())}


@pytest.mark.parametrize("reset", [False, True])
def test_the_training_model_runs_in_a_plain_session(reset):
    block, loss = training_block(affine(), w=True, b=False, x=True)
    training, evaluation = block.to_model_proto()
    feed = {"x": X, "target": TARGET, "w": W, "b": B}
    sums = {"x_grad.accumulation.buffer": X, "w_grad.accumulation.buffer": W}
    rest = {**sums, "lazy_reset_grad": np.array([reset])}

    onnx.checker.check_model(training, full_check=True)
    assert [value.name for value in training.graph.input] == [*feed, *rest]
    found = session(training)(feed | rest)

    for name, gradient in {"w": X.T @ ERROR / 5, "x": ERROR @ W.T / 5}.items():
        expected = gradient + (not reset) * feed[name]
        np.testing.assert_allclose(found[f"{name}_grad.accumulation.out"], expected, atol=1e-5)
    assert found[loss] == pytest.approx(np.mean(ERROR**2))
    assert session(evaluation)(feed) == {loss: pytest.approx(np.mean(ERROR**2))}
    assert [[x.name for x in part] for part in block.parameters()] == [["w"], ["b"]]


def module_of(block, folder):
    optimizer = onnxblock.optim.SGD()
    with onnxblock.empty_base() as accessor:
        optimizer(block.parameters())
    for name, model in zip("teo", [*block.to_model_proto(), accessor.model], strict=True):
        onnx.save(model, folder / name)
    onnxblock.save_checkpoint(block.parameters(), folder / "checkpoint")
    module = Module(
        folder / "t", CheckpointState.load_checkpoint(folder / "checkpoint"), folder / "e"
    )
    return module, Optimizer(folder / "o", module)


def test_the_blocks_files_train_and_go_back_into_the_model(tmp_path):
    module, optimizer = module_of(training_block(affine(), w=True, b=False, x=True)[0], tmp_path)
    assert module.input_names() == ["x", "target"] and len(module.output_names()) == 1

    module(X, TARGET)
    module(X, TARGET)
    optimizer.step()
    CheckpointState.save_checkpoint(module.state, tmp_path / "checkpoint")
    onnxblock.load_checkpoint_to_model(tmp_path / "checkpoint", model := affine())

    expected = X @ (W - 2e-3 * X.T @ ERROR / 5) + B
    np.testing.assert_allclose(session(model)({"x": X})["y"], expected, atol=1e-5)
    assert module.eval()(X, TARGET) == pytest.approx(np.mean((expected - TARGET) ** 2), rel=1e-5)


@pytest.mark.parametrize("trained", [True, False])
def test_the_blocks_training_model_moves_running_statistics(tmp_path, trained):
    ones = np.ones(3, np.float32)
    model = parse(
        """m (float[N, 3] x) => (float[N, 3] y) {
            y, m, v = BatchNormalization<training_mode = 1>(x, scale, bias, mean, variance) }""",
        **dict.fromkeys(["scale", "bias", "mean", "variance"], ones),
    )
    block, _ = training_block(model, scale=trained, mean=False, variance=False)
    module, _ = module_of(block, tmp_path)
    module(X, X)
    np.testing.assert_allclose(module.state.parameters["mean"].data, 0.9 + 0.1 * X.mean(0), 1e-5)


def test_a_model_of_strings_can_be_built_from_nothing(tmp_path):
    def layers(text):
        return blocks.Linear(2, 3, alpha=2)(blocks.Cast(onnx.TensorProto.FLOAT)(text))

    def loss(scores):
        names = blocks.InputLike("names")("label")
        labels = blocks.LabelEncoder(keys_strings=["a", "b", "c"], values_int64s=[2, 1, 0])(names)
        return onnxblock.loss.CrossEntropyLoss()(scores, labels)

    block, strings = made_of(onnxblock.ForwardBlock, layers), onnx.TensorProto.STRING
    with onnxblock.empty_base() as accessor:
        graph = accessor.model.graph
        graph.input.append(onnx.helper.make_tensor_value_info("text", strings, [1, 2]))
        graph.input.append(onnx.helper.make_tensor_value_info("names", strings, [1]))
        block("text")
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    options = {"loss": made_of(onnxblock.Block, loss), "artifact_directory": tmp_path}
    artifacts.generate_artifacts(block.to_model_proto(), list(weights), **options)
    state = CheckpointState.load_checkpoint(tmp_path / "checkpoint")

    label = np.array(["a"])
    Module(tmp_path / "training_model.onnx", state)(np.array([["0.5", "-1"]]), label, label)

    odds = np.exp(2 * np.array([0.5, -1]) @ weights["linear.weight"] + weights["linear.bias"])
    expected = odds / odds.sum() - [0, 0, 1]
    np.testing.assert_allclose(state.parameters["linear.bias"].grad, expected, atol=1e-5)


def test_the_norm_of_several_tensors():
    block = made_of(onnxblock.ForwardBlock, blocks.ReduceAllL2())
    with onnxblock.base(affine()):
        norm = block("w", "b")
    found = session(block.to_model_proto())({"x": X})[norm]
    assert found == pytest.approx(np.linalg.norm([*W.flat, *B]))


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (onnxblock.ForwardBlock, "to_model_proto"),
        (onnxblock.TrainingBlock, "to_model_proto"),
        (onnxblock.TrainingBlock, "parameters"),
        (onnxblock.TrainingBlock, "__call__"),
    ],
)
def test_a_block_needs_a_base_first(kind, method):
    with pytest.raises(OrtgradError, match=r"onnxblock\.base"):
        getattr(made_of(kind, blocks.PassThrough()), method)()


@pytest.mark.parametrize(
    ("weights", "nominal", "message"),
    [
        ({"b": W, "w": 0 * W}, False, "in the checkpoint"),
        ({"v": W}, False, "none"),
        ({"w": W}, True, "nominal"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, weights, nominal, message):
    tensors = [onnx.numpy_helper.from_array(x, name) for name, x in weights.items()]
    onnxblock.save_checkpoint((tensors, []), tmp_path / "checkpoint", nominal)
    with pytest.raises(OrtgradError, match=message):
        onnxblock.load_checkpoint_to_model(tmp_path / "checkpoint", model := affine())
    assert model == affine()
