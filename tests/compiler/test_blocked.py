"""A trainer's own CPU step uses the runtime's NCHWc kernels, and nothing that it writes does."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ortgrad
from ortgrad import sessions
from ortgrad.compiler.forms.nchwc import DOMAIN
from ortgrad.runtime import channel_block
from tests.oracle import assert_close, session

pytestmark = pytest.mark.skipif(not channel_block(), reason="this CPU has no blocked kernels")

NETWORK = """
<ir_version: 10, opset_import: ["" : 21]>
network (float[batch, 3, 42, 42] x) => (float[batch, 16, 11, 11] y) {
    a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, stem, bias)
    b = Tanh(a)
    c = Conv <pads = [1, 1, 1, 1]> (b, dense)
    d = Add(b, c)
    e = Conv <group = 16, strides = [2, 2], pads = [1, 1, 1, 1]> (d, depthwise)
    y = Conv(e, pointwise)
}"""
SHAPES = {
    "stem": (16, 3, 3, 3),
    "bias": (16,),
    "dense": (16, 16, 3, 3),
    "depthwise": (16, 1, 3, 3),
    "pointwise": (16, 16, 1, 1),
}


@pytest.fixture
def model():
    network, rng = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        weight = rng.standard_normal(shape, np.float32) / 4
        network.graph.initializer.append(numpy_helper.from_array(weight, name))
    return network


@pytest.mark.parametrize("options", [{}, {"recompute": "auto"}, {"freeze": ["dense"]}], ids=str)
def test_the_step_is_blocked_and_agrees_with_the_written_graph(model, options, monkeypatch):
    domains, real = set(), sessions.Session

    def recording(step, *args, **kwargs):
        domains.update(node.domain for node in step.graph)
        return real(step, *args, **kwargs)

    monkeypatch.setattr(sessions, "Session", recording)
    rng = np.random.default_rng(1)
    x, target = (rng.standard_normal(s, np.float32) for s in [(3, 3, 42, 42), (3, 16, 11, 11)])
    with ortgrad.Trainer(
        model, "mse", device="cpu", threads=2, kernels="portable", **options
    ) as trainer:
        gradients = trainer.gradients({"x": x, "target": target})
    assert DOMAIN in domains

    built = ortgrad.gradient_graph(model)
    seed = 2 * (session(model)({"x": x})["y"] - target) / target.size
    expected = session(built.model)({"x": x, built.seeds["y"]: seed})
    assert set(gradients) == SHAPES.keys() - options.get("freeze", ())
    for name, gradient in gradients.items():
        assert_close(gradient, expected[built.grads[name]], 1e-5, name)


def test_a_converted_step_has_only_standard_operators(model, tmp_path):
    ortgrad.convert(model, tmp_path, loss="mse")
    assert [opset.domain for opset in onnx.load(tmp_path / "step.onnx").opset_import] == [""]
