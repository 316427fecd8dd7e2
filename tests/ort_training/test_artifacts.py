"""The real on-device API, on the files that `convert` writes for it."""

import numpy as np
import onnx
import pytest
from onnxruntime.training import api, artifacts

import ortgrad
from models import mlp
from models.zoo import ARCHITECTURES
from ortgrad.cli import main
from ortgrad.optim import SGD, Adam, AdamW
from tests.graphs import normal, parse
from tests.oracle import session

pytestmark = pytest.mark.slow


class App:
    def __init__(self, folder, rate):
        self.state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
        self.module = api.Module(
            folder / "training_model.onnx", self.state, folder / "eval_model.onnx"
        )
        self.optimizer = api.Optimizer(folder / "optimizer_model.onnx", self.module)
        self.optimizer.set_learning_rate(rate)

    def step(self, *batches):
        losses = [self.module.train()(*batch.values()).item() for batch in batches]
        self.optimizer.step()
        self.module.lazy_reset_grad()
        return losses


def labelled(name, count):
    return [
        {**ARCHITECTURES[name].inputs(3 + i % 2, seed=i), "target": np.arange(3 + i % 2) + i % 5}
        for i in range(count)
    ]


def assert_trains_as_the_trainer(folder, model, batches, loss, optimizer, **options):
    app = App(folder, optimizer.lr)
    trainer = ortgrad.Trainer(model, loss, optimizer, threads=1, **options)
    losses = [app.step(batch)[0] for batch in batches]
    np.testing.assert_allclose(losses, [trainer.step(batch) for batch in batches], rtol=1e-4)
    held_out = app.module.eval()(*batches[0].values())
    np.testing.assert_allclose(held_out, trainer.evaluate(batches[0])["loss"], rtol=1e-4)
    return app, trainer


def test_it_trains_a_vit_at_opset_17(tmp_path):
    path = ARCHITECTURES["vit"].export(opset=17)
    assert main(["convert", str(path), "--format", "ort-training", "-o", str(tmp_path)]) == 0

    batches = labelled("vit", 8)
    app, trainer = assert_trains_as_the_trainer(tmp_path, path, batches, "cross_entropy", AdamW())

    assert app.module.train().input_names() == ["pixel_values", "target"]
    assert app.module.output_names() == ["loss"]
    inputs = {"pixel_values": batches[0]["pixel_values"]}
    app.module.export_model_for_inferencing(tmp_path / "theirs.onnx", ["logits"])
    api.CheckpointState.save_checkpoint(app.state, tmp_path / "trained", True)
    ortgrad.export_state(path, tmp_path / "trained", tmp_path / "ours.onnx")
    for file in ("theirs.onnx", "ours.onnx"):
        logits = session(onnx.load(tmp_path / file))(inputs)["logits"]
        np.testing.assert_allclose(logits, trainer.predict(inputs)["logits"], atol=1e-4)


def test_its_own_builder_fails_on_that_vit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"loss": artifacts.LossType.CrossEntropyLoss, "artifact_directory": tmp_path}

    def generate(name):
        model = onnx.load(ARCHITECTURES[name].export(opset=17))
        weights = [tensor.name for tensor in model.graph.initializer]
        artifacts.generate_artifacts(model, weights, **options)

    generate("mlp")
    # Its rule for LayerNormalization reads outputs that the exporter leaves out.
    with pytest.raises(RuntimeError, match=r"GradientBuilderBase::O\(.*OutputDefs"):
        generate("vit")


@pytest.mark.parametrize(
    "optimizer",
    [SGD(0.1), SGD(0.5, clip_norm=0.1), Adam(0.01, (0.8, 0.9), 1e-3), AdamW(0.01, weight_decay=3)],
    ids=["sgd", "clipped", "adam", "adamw"],
)
def test_each_optimizer(tmp_path, optimizer):
    batches = [mlp.data(8, seed) for seed in range(5)]
    options = {"freeze": "fc1.bias"}
    ortgrad.convert(mlp.build(), tmp_path, optimizer=optimizer, format="ort-training", **options)
    assert_trains_as_the_trainer(
        tmp_path, mlp.build(), batches, "cross_entropy", optimizer, **options
    )


def test_running_statistics_move(tmp_path):
    path = ARCHITECTURES["resnet_training"].export()
    ortgrad.convert(path, tmp_path, optimizer=SGD(0.01), format="ort-training")
    batches = labelled("resnet_training", 4)
    assert_trains_as_the_trainer(tmp_path, path, batches, "cross_entropy", SGD(0.01))


@pytest.mark.parametrize("materialize_grads", [False, True])
def test_dropout_and_a_parameter_that_the_loss_does_not_reach(tmp_path, materialize_grads):
    model = parse(
        """m (float[N, 6] x) => (float[N, 6] logits, float[N, 6] other) {
            h = MatMul(x, w)  logits = Dropout(h)  other = MatMul(x, v)
        }""",
        w=normal(6, 6),
        v=normal(6, 6, seed=1),
    )
    options = {"dropout": True, "random_seed": 5, "materialize_grads": materialize_grads}
    optimizer = AdamW(0.01, weight_decay=1)
    ortgrad.convert(model, tmp_path, "mse", optimizer, format="ort-training", **options)
    batches = [{"x": normal(4, 6), "target": normal(4, 6, seed=2)}] * 4

    app, trainer = assert_trains_as_the_trainer(
        tmp_path, model, batches, "mse", optimizer, **options
    )

    np.testing.assert_allclose(app.state.parameters["v"].data, trainer.parameters["v"], rtol=1e-5)


def test_gradients_add_up_until_they_are_reset(tmp_path):
    ortgrad.convert(mlp.build(), tmp_path, format="ort-training")
    app, trainer = App(tmp_path, 0), ortgrad.Trainer(mlp.build(), threads=1)
    batches = [mlp.data(8, seed) for seed in range(3)]

    app.step(batches[0])
    app.step(*batches[1:])

    expected = sum(trainer.gradients(batch)["fc1.weight"] for batch in batches[1:])
    np.testing.assert_allclose(app.state.parameters["fc1.weight"].grad, expected, atol=1e-6)
