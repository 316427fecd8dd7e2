"""The ways in which a file can hold the same model."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ortgrad
from tests.gradient_builders.sample import floats
from tests.oracle import assert_gradients, session

HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>'
X = floats(2, 3)
W = np.array([[0, 2, 0], [3, 0, 0]], np.float32)


def product():
    return onnx.parser.parse_model(
        f"{HEADER} g (float[2, 3] x) => (float[2, 3] y) {{ y = Mul(x, w) }}"
    )


def assert_is_the_product(model, **options):
    before = model.SerializeToString()
    built = ortgrad.gradient_graph(model, wrt=["x", "w"], seed_with_ones=True, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(built.model, full_check=True)
    assert [x.name for x in built.model.graph.input] == ["x"]
    results = session(built.model)({"x": X})
    np.testing.assert_array_equal(results["x_grad"], W)
    np.testing.assert_array_equal(results["w_grad"], X)


def sparse(indices):
    values = numpy_helper.from_array(np.array([2, 3], np.float32), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), W.shape)


@pytest.mark.parametrize("indices", [[1, 3], [[0, 1], [1, 0]]])
def test_sparse_initializer(indices):
    model = product()
    model.graph.sparse_initializer.append(sparse(indices))
    assert_is_the_product(model)


def test_sparse_constant():
    model = product()
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse([1, 3])))
    assert_is_the_product(model)


def test_initializer_that_is_also_listed_as_an_input():
    model = product()
    model.ir_version, model.opset_import[0].version = 3, 7
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, W.shape))
    assert_is_the_product(model)


def test_missing_shapes():
    model = product()
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    assert_is_the_product(model, input_shapes={"x": ["rows", 3]})
    built = ortgrad.gradient_graph(model, wrt="x", seed_with_ones=True)
    np.testing.assert_array_equal(session(built.model)({"x": X[0]})["x_grad"], W.sum(0))


def test_nested_functions_with_attribute_references_and_overloads():
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[2, 3] x) => (float[2, 3] y) {{
            a = local.Outer<slope = 0.3>(x)
            b = local.Outer(a)
            y = local.Inner:squared(b)
        }}
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        Outer <slope: float = 0.6> (x) => (y) {{
            t = local.Inner<alpha: float = @slope>(x)
            y = Sin(t)
        }}
        <domain: "local", opset_import: ["" : 21]>
        Inner <alpha> (x) => (y) {{
            scale = Constant<value_float: float = @alpha>()
            leaky = LeakyRelu<alpha: float = @alpha>(x)
            y = Mul(leaky, scale)
        }}
        <domain: "local", overload: "squared", opset_import: ["" : 21]>
        Inner (x) => (y) {{ y = Mul(x, x) }}""")

    def forward(feed):
        x = feed["x"]
        for slope in (0.3, 0.6):
            x = np.sin(np.where(x > 0, x, slope * x) * slope)
        return {"y": x * x}

    assert_gradients(model, {"x": X}, forward=forward)


def test_function_in_an_old_opset_with_an_input_left_out():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 11, "local" : 1]>
        g (float[2, 3] x) => (float[2, 3] y) { y = local.F<axis = 0>(x) }
        <domain: "local", opset_import: ["" : 11]>
        F <axis> (x, low) => (y) { t = Clip(x, low) y = Softmax<axis: int = @axis>(t) }""")
    assert_gradients(model, {"x": X})
