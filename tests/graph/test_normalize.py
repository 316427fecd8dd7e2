"""The ways in which a file can hold the same model."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ortgrad
from tests.gradient_builders.sample import floats
from tests.graphs import parse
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


def test_a_declared_scalar_gives_the_seed_its_shape():
    model = onnx.parser.parse_model(
        f"{HEADER} g (float[2, 3] x, int64[n] axes) => (float y)"
        "{ y = ReduceSumSquare<keepdims = 0>(x, axes) }"
    )
    built = ortgrad.gradient_graph(model, wrt="x")
    onnx.checker.check_model(built.model, full_check=True)
    feed = {"x": X, "axes": np.array([0, 1]), "y_grad": np.array(3, np.float32)}
    np.testing.assert_allclose(session(built.model)(feed)["x_grad"], 6 * X, rtol=1e-6)


def test_an_output_that_is_wrongly_called_a_scalar_gives_no_wrong_gradient():
    model = parse("g (float x, float[] a) => (float y) { y = Add(x, a) }")
    run = session(ortgrad.gradient_graph(model, wrt="x", seed_with_ones=True).model)
    feed = {"x": np.array(1, np.float32)}
    assert run(feed | {"a": floats(1)})["x_grad"] == 1
    with pytest.raises(Exception, match="Reshape"):  # it would be 3
        run(feed | {"a": floats(3)})


def test_a_batch_that_was_squeezed_away_in_tracing_is_no_scalar():
    model = onnx.parser.parse_model(
        f"{HEADER} g (float[n, 1] x, float b) => (float y) {{ s = Squeeze(x) y = Add(s, b) }}"
    )
    feed = {"x": floats(3, 1), "b": np.array(1, np.float32), "y_grad": np.float32([1, 2, 4])}
    assert session(ortgrad.gradient_graph(model, wrt="b").model)(feed)["b_grad"].tolist() == 7


@pytest.mark.parametrize(
    "reader",
    [
        "u = Unsqueeze(h, one) c = Conv(u, kernel) y = Flatten(c)",
        "t = Transpose<perm = [1, 0]>(h) y = MatMul(h, t)",
        "y = BatchNormalization(h, scale, scale, scale, scale)",
        'y = Einsum<equation = "bi,ci->bc">(h, h)',
    ],
)
def test_an_operator_tells_the_rank_after_a_guarded_squeeze(reader):
    """PyTorch's older exporter writes `x[:, -1:].squeeze(1)` like this."""
    model = parse(
        f"""g (float[n, length, 3] x) => (float[?, ?] y) {{
            last = Slice(x, minus_one, end, one)
            size = Shape<start = 1, end = 2>(last)
            is_one = Equal(size, one)
            h = If(is_one)<
                then_branch = a () => (float[?, ?] less) {{ less = Squeeze(last, one) }},
                else_branch = b () => (float[?, ?, ?] same) {{ same = Identity(last) }}>
            {reader}
        }}""",
        one=np.array([1]),
        minus_one=np.array([-1]),
        end=np.array([2**63 - 1]),
        kernel=floats(2, 1, 2),
        scale=np.float32([1, 2, 3]),
    )
    assert_gradients(model, {"x": floats(2, 4, 3)})


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(("sizes", "declared"), [("n, 3", "[3]"), ("n", "")])
@pytest.mark.parametrize("reader", ["Identity(h)", "Add(h, b)"])
def test_an_output_may_have_the_rank_of_either_branch(rows, sizes, declared, reader):
    """`x.squeeze(0)`, for which the exporter declares the rank of the branch that squeezes."""
    model = parse(
        f"""g (float[{sizes}] x, float b) => (float{declared} y) {{
            size = Shape<end = 1>(x)
            is_one = Equal(size, one)
            h = If(is_one)<
                then_branch = a () => (float[] less) {{ less = Squeeze(x, zero) }},
                else_branch = b () => (float[] same) {{ same = Identity(x) }}>
            y = {reader}
        }}""",
        one=np.array([1]),
        zero=np.array([0]),
    )
    x = floats(rows, 3) if declared else floats(rows)
    dy = np.asarray(x[0] if rows == 1 else x)
    _, backward = ortgrad.Function(model, ["x", "b"]).vjp({"x": x, "b": 1})
    found = backward({"y": dy})
    np.testing.assert_array_equal(found["x"], x, strict=True)
    assert found["b"] == pytest.approx(dy.sum() * ("b" in reader))


@pytest.mark.parametrize(
    ("declared", "reader", "expected"),
    [("", "Gemm", lambda x, dy: x.T @ dy), ("<float[n, 3] s>", "Mul", lambda x, dy: x * dy)],
)
def test_a_squeeze_of_all_axes_meets_a_batch_of_one(declared, reader, expected):
    """As in `linear(pool(x).squeeze())`. Only PyTorch's newer exporter declares the rank."""
    x, dy = floats(1, 3), np.float32([[1, 2, 4]])
    model = parse(
        f"g (float[n, 3, 1] x) => (float[n, 3] y) {declared}"
        f"{{ s = Squeeze(x) y = {reader}(s, w) }}",
        w=floats(3, 3) if reader == "Gemm" else floats(3),
    )
    built = ortgrad.gradient_graph(model, wrt="w")
    found = session(built.model)({"x": x[..., None], "y_grad": dy})["w_grad"]
    np.testing.assert_allclose(found, expected(x, dy).squeeze(), rtol=1e-6, strict=True)


def test_a_map_input_is_still_one_in_the_gradient_graph():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 1]>
        g (map(string, float) features) => (float[1, 1] y) {
            x = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(features)
            [fit] y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0]>(x)
        }""")
    built = ortgrad.gradient_graph(model, seed_with_ones=True)
    results = session(built.model)({"features": {"a": 3.0}})
    assert results[built.grads["fit.coefficients"]].tolist() == [[3, 0]]


def test_a_packed_table_may_be_read_at_indices_of_unknown_rank():
    source = """g (int64[] i, float[2, 16] x) => (float[] y) {
        rows = com.microsoft.GatherBlockQuantized<bits = 8, block_size = 16>(table, i, scales)
        y = Mul(x, rows)
    }"""
    model = parse(source, table=np.full((4, 16), 130, np.uint8), scales=np.ones((4, 1), np.float32))
    model.opset_import.add(domain="com.microsoft", version=1)
    assert ortgrad.gradient_graph(model, wrt="x").grads == {"x": "x_grad"}
