import onnx
import pytest

from examples import digits
from tests.compiler.native import functions_run, watching


@pytest.mark.slow
def test_the_demo_reaches_97_percent_on_held_out_digits(tmp_path):
    with watching() as nodes:
        assert digits.main(tmp_path) >= 0.97
    assert {"loops", "convolution", "weight_gradient"} <= functions_run(nodes, but=())
    written = [onnx.load(path) for path in tmp_path.glob("*.onnx")]
    assert len(written) == 3
    assert {node.domain for model in written for node in model.graph.node} == {""}
