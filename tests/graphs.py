"""Small models in ONNX's text syntax, and a plain way to run them."""

import numpy as np
import onnx

from tests.oracle import session


def parse(source, opset=21, **weights):
    """A model whose initializers are `weights`. It may use the domain `my`."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]>'
    model = onnx.parser.parse_model(f"{header} {source}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return model


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def gradients(built, feed, **seeds):
    """What a `GradientGraph` gives for each name in `grads`, in a plain session."""
    results = session(built.model)(feed | {built.seeds[name]: g for name, g in seeds.items()})
    return {name: output and results[output] for name, output in built.grads.items()}


def operators(model):
    return [node.op_type for node in model.graph.node]
