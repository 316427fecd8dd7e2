"""Small configurations of real architectures, through both exporters, against PyTorch."""

import onnx
import pytest

import ortgrad
from models.zoo import ARCHITECTURES
from tests.regression.compare import (
    assert_finds_exactly_the_parameters,
    assert_matches_pytorch,
    plain_session,
)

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
