import onnx
from onnx import numpy_helper


def parse(text, **weights):
    """A model from ONNX's text form, which starts at the graph's inputs."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "my": 1]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


ADD = parse("(float[N] a, float[N] b) => (float[N] y) { [add] y = Add(a, b) }")
