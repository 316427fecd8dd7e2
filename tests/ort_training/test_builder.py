"""onnxruntime-training's own differentiation as a second oracle."""

import tomllib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.training.onnxblock._training_graph_utils import build_gradient_graph

import ortgrad
from models.architecture import EXPORTERS
from models.zoo import ARCHITECTURES
from tests.regression.compare import (
    assert_same_gradients,
    plain_session,
    random_seed,
    run_gradient_graph,
)

EXPORTS = [(name, exporter) for name in ARCHITECTURES for exporter in ARCHITECTURES[name].exporters]
NO_RULE = "gradient builder has not been registered"
REFUSED = {
    ("resnet_inference", "dynamo"): NO_RULE,
    **{("unet", exporter): NO_RULE for exporter in EXPORTERS},
    **{("lstm_tagger", exporter): "kForward" for exporter in EXPORTERS},  # it is bidirectional
}
CHANGED = {("resnet_inference", "torchscript")}  # it puts BatchNorm in training mode


def test_this_is_the_oldest_runtime_that_the_project_allows():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"onnxruntime>={onnxruntime.__version__}" in project["dependencies"]


def their_gradient_graph(model, weights):
    """GradientGraphBuilder, prepared as generate_artifacts does it, on sum(seed * logits)."""
    graph = model.graph
    for node in graph.node:
        if node.op_type == "LayerNormalization":  # it needs the outputs that exporters leave out
            node.output.extend(f"{node.output[0]}/{name}" for name in ("mean", "inverse"))
    graph.input.append(onnx.ValueInfoProto(name="seed", type=graph.output[0].type))
    graph.node.append(helper.make_node("Mul", ["logits", "seed"], ["terms"], "terms"))
    graph.node.append(helper.make_node("ReduceSum", ["terms"], ["loss"], "loss", keepdims=0))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, []))
    return build_gradient_graph(model, set(weights), set(), "loss")[0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_gradients_equal_its_builders_wherever_that_works(name, exporter):
    path, inputs = ARCHITECTURES[name].export(exporter), ARCHITECTURES[name].inputs(3, 5)
    model = onnx.load(path)
    for node in model.graph.node:
        del node.metadata_props[:]  # where padding rows are recorded, which its builder ignores
    built = ortgrad.gradient_graph(model, tie=False)  # as it does copies of a tied matrix
    stored = {x.name: x for x in model.graph.initializer}
    weights = {name: onnx.numpy_helper.to_array(stored[name]) for name in built.grads}
    if reason := REFUSED.get((name, exporter)):
        with pytest.raises(Exception, match=reason):
            plain_session(their_gradient_graph(model, weights))
        return
    (logits,) = plain_session(model).run(None, inputs)
    seed = random_seed(logits.shape)

    _, ours = run_gradient_graph(built, plain_session(built.model), inputs, seed)
    loss, *theirs = plain_session(their_gradient_graph(model, weights)).run(
        ["loss", *(f"{name}_grad" for name in weights)], inputs | weights | {"seed": seed}
    )

    is_the_same_model = loss == pytest.approx(np.vdot(logits, seed), rel=1e-3, abs=1e-3)
    assert is_the_same_model == ((name, exporter) not in CHANGED)
    if is_the_same_model:
        assert_same_gradients(ours, dict(zip(weights, theirs, strict=True)))
