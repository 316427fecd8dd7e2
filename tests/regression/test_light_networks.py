"""The opset 9 networks that ship with ONNX, against finite differences along their gradients."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ortgrad
from tests.oracle import session

pytestmark = pytest.mark.slow

FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
STEP = 0.2  # long enough to rise above rounding, so it crosses some kinks


def with_random_weights(model, rng):
    """The files fill each weight with one number, which leaves every class the same score."""
    graph = model.graph
    shapes = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    factors = {n.input[i] for n in graph.node if n.op_type == "BatchNormalization" for i in (1, 4)}
    factors |= {n.input[1] for n in graph.node if n.op_type == "Mul"}
    factors |= {n.input[0] for n in graph.node if n.output[0] in factors}
    pool = rng.standard_normal(100_003, np.float32)
    for node in [n for n in graph.node if n.op_type == "ConstantOfShape"]:
        shape, name = shapes[node.input[0]], node.output[0]
        weight = np.resize(pool, shape)
        if len(shape) > 1:
            weight *= shape[1:].prod() ** -0.5
        else:
            weight = np.exp(weight / 10) if name in factors else weight / 100
        graph.initializer.append(numpy_helper.from_array(weight, name))
        graph.node.remove(node)
    model.ir_version = 4  # where an initializer need not be an input
    return model


def image_of(model):
    stored = {x.name for x in model.graph.initializer}
    return next(x for x in model.graph.input if x.name not in stored)


@pytest.mark.parametrize(
    "name", ["densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "squeezenet"]
)
def test_input_gradient(name):
    rng = np.random.default_rng(0)
    model = with_random_weights(onnx.load(FOLDER / f"light_{name}.onnx"), rng)
    if (last := model.graph.node[-1]).op_type == "Softmax":  # which these weights saturate
        last.op_type = "Identity"
        del last.attribute[:]
    image = image_of(model)
    x = rng.standard_normal([d.dim_value for d in image.type.tensor_type.shape.dim], np.float32)
    forward = session(model, optimize=False)
    ((output, y),) = forward({image.name: x}).items()
    seed = rng.standard_normal(y.shape, np.float32)
    built = ortgrad.gradient_graph(model, wrt=image.name)
    results = session(built.model, optimize=False)({image.name: x, built.seeds[output]: seed})
    np.testing.assert_allclose(results[output], y, rtol=1e-3, atol=1e-5)
    gradient = results[built.grads[image.name]].astype(float)
    slope = np.linalg.norm(gradient)
    step = (STEP * gradient / slope).astype(np.float32)
    ahead, behind = (forward({image.name: x + d})[output].astype(float) for d in (step, -step))
    assert np.vdot(seed, ahead - behind) / (2 * STEP) == pytest.approx(slope, rel=0.03)


@pytest.mark.parametrize("name", ["bvlc_alexnet", "vgg19", "zfnet512"])
def test_those_too_large_to_run_here_give_a_valid_graph(name):
    model = onnx.load(FOLDER / f"light_{name}.onnx")
    built = ortgrad.gradient_graph(model, wrt=image_of(model).name)
    onnx.checker.check_model(built.model, full_check=True)
    assert built.model.graph.output[-1].type == image_of(model).type
