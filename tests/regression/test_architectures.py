"""Small configurations of real architectures, through both exporters, against PyTorch."""

import numpy as np
import onnx
import pytest

import ortgrad
from models.zoo import ARCHITECTURES
from tests.gradient_builders.test_transformed_samples import (
    assert_dot_products_agree,
    assert_vmap_matches_loop,
)
from tests.oracle import random_seeds
from tests.regression.compare import (
    assert_finds_exactly_the_parameters,
    assert_matches_pytorch,
    plain_session,
    random_seed,
)
from tests.trainer.common import stored

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "exporter"),
    [(name, exporter) for name, entry in ARCHITECTURES.items() for exporter in entry.exporters],
)
def test_one_gradient_graph_matches_pytorch_at_every_size(name, exporter):
    from models.twin import Twin

    architecture = ARCHITECTURES[name]
    path = architecture.export(exporter)
    twin = Twin(architecture.module(), onnx.load(path))

    padding_idx = None if exporter == "dynamo" else twin.padding_idx
    built = ortgrad.gradient_graph(path, padding_idx=padding_idx)

    assert_finds_exactly_the_parameters(built, twin)
    onnx.checker.check_model(built.model, full_check=True)
    session = plain_session(built.model)
    for batch, length in [(4, 9), (1, 6), (2, 1)]:
        assert_matches_pytorch(built, session, twin, architecture.inputs(batch, length))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_vmap_matches_a_loop_and_forward_mode_matches_reverse_mode(name):
    architecture, random = ARCHITECTURES[name], np.random.default_rng(0)
    model, feed = onnx.load(architecture.export()), architecture.inputs(2, 5)
    built = ortgrad.gradient_graph(model)
    ((output, seed),) = built.seeds.items()
    weights = {n: w for n, w in stored(model).items() if n in built.grads}
    assert_dot_products_agree(model, feed, [output], list(weights), random_seeds(weights, random))

    batches = [architecture.inputs(2, 5, seed) for seed in range(3)]
    examples = {name: np.stack([batch[name] for batch in batches]) for name in feed}
    (y,) = plain_session(model).run([output], feed)
    assert_vmap_matches_loop(built.model, {seed: random_seed(y.shape)}, examples)


@pytest.mark.parametrize(
    ("name", "modes"),
    [("resnet_training", {1}), ("resnet_inference", {0}), ("resnet_folded", set())],
)
def test_each_resnet_is_in_the_form_that_its_name_says(name, modes):
    architecture = ARCHITECTURES[name]
    for exporter in architecture.exporters:
        nodes = onnx.load(architecture.export(exporter)).graph.node
        norms = [node for node in nodes if node.op_type == "BatchNormalization"]
        assert {onnx.helper.get_node_attr_value(node, "training_mode") for node in norms} == modes


def test_the_training_resnet_starts_from_the_modules_statistics():
    architecture = ARCHITECTURES["resnet_training"]
    stored = {tensor.name: tensor for tensor in onnx.load(architecture.export()).graph.initializer}
    for name, value in architecture.module().state_dict().items():
        if not name.endswith("num_batches_tracked"):
            assert (onnx.numpy_helper.to_array(stored[name]) == value.numpy()).all()
