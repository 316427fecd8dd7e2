import numpy as np
import onnx
from onnx import numpy_helper


def parse(text, **weights):
    """A model from ONNX's text form, which starts at the graph's inputs."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "my": 1]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


ADD = parse("(float[N] a, float[N] b) => (float[N] y) { [add] y = Add(a, b) }")
NORMALIZED_SUM = parse(
    """(float[2,3,8] x, float[2,3,8] r) => (float[2,3,8] out) {
        sum = Add(x, r) y, mean, inverse = LayerNormalization(sum, scale, bias)
        shifted = Sub(y, mean) out = Mul(shifted, inverse) }""",
    scale=np.ones(8, np.float32),
    bias=np.zeros(8, np.float32),
)
