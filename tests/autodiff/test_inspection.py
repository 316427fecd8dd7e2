import onnx

import ortgrad
from tests.released import runs


def test_it_tells_parameters_from_statistics():
    found = ortgrad.inspect(runs.model())
    assert {"mean", "variance"} <= set(found.constants)
    assert set(found.parameters) == set(runs.SHAPES) - {"mean", "variance"}
    assert (found.parameters["w1"].elements, found.parameters["w1"].bytes) == (12, 48)
    assert found.blocked is None and not found.unreached


def test_a_rule_unblocks_a_gradient():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21, "my" : 1]>
    g (float[2] x) => (float[2] y) { y = my.Warp(x) }""")
    assert [n["operator"] for n in ortgrad.inspect(model).missing_rules] == ["my::Warp"]
    assert ortgrad.inspect(model, rules={"my::Warp": lambda ctx, dy: dy}).blocked is None
