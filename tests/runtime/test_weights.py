import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import Session, weights
from tests.runtime.graphs import parse


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def with_weights(text, **arrays):
    """Unlike a ModelProto, this holds the arrays themselves."""
    model = ir.from_proto(parse(text, **dict.fromkeys(arrays, np.zeros(1, np.float32))))
    for name, array in arrays.items():
        value = model.graph.initializers[name]
        value.const_value, value.shape = ir.tensor(array, name=name), ir.Shape(array.shape)
    return model


LINEAR = "(float[N,96] x) => (float[N,64] y) { t = Transpose(w) p = MatMul(x, t) y = Add(p, b) }"


@pytest.mark.parametrize("optimize", [True, False])
def test_large_weights_stay_out_of_the_protobuf_and_can_be_folded(optimize, place):
    w, b, x = normal(64, 96), normal(64), normal(2, 96)
    model = with_weights(LINEAR, w=w, b=b, unused=normal(100, 100))
    before = ir.to_proto(model)
    assert len(weights.serialize(model.clone(), ort.SessionOptions())[0]) < 1000
    y = Session(model, place, threads=1, optimize=optimize).run({"x": x})["y"]
    assert_allclose(y, x @ w.T + b, atol=1e-4)
    assert ir.to_proto(model) == before


def test_a_fusion_is_seen_by_the_session_and_not_by_the_model(place):
    text = "(float[1,96,1,1] x) => (float[1,64,1,1] y) { c = Conv(x, w) y = Mul(c, s) }"
    w, s, x = normal(64, 96, 1, 1), normal(64, 1, 1), normal(1, 96, 1, 1)
    y = Session(with_weights(text, w=w, s=s), place, threads=1).run({"x": x})["y"]
    assert_array_equal(w, normal(64, 96, 1, 1))
    assert_allclose(y.ravel(), w.squeeze() @ x.ravel() * s.ravel(), atol=1e-4)


def test_batch_normalization_does_not_write_into_the_model():
    text = """(float[2,4096] x) => (float[2,4096] y) {
        y, m2, v2 = BatchNormalization<training_mode=1>(x, s, b, m, v) }"""
    arrays = {name: np.ones(4096, np.float32) for name in "sbmv"}
    Session(with_weights(text, **arrays), threads=1).run({"x": normal(2, 4096)})
    assert all((array == 1).all() for array in arrays.values())


def test_external_data_of_every_size_is_found(tmp_path):
    w, b, x = normal(64, 96), normal(64), normal(2, 96)
    path = tmp_path / "model.onnx"
    model = parse(LINEAR, w=w, b=b)
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, location="data")
    assert_allclose(Session(ir.load(path), threads=1).run({"x": x})["y"], x @ w.T + b, atol=1e-4)
    model = ir.load(path)
    (tmp_path / "data").unlink()
    with pytest.raises(OrtgradError, match="Cannot read the model"):
        Session(model)


@pytest.mark.skipif(ort.__version__.startswith("1.19"), reason="would copy the 3 GB while loading")
def test_a_model_over_two_gigabytes_runs():
    table = np.zeros((3 << 18, 1024), np.float32)  # pages that nothing touches take no memory
    table[-1] = 7
    model = with_weights("(int64 i) => (float[1024] y) { y = Gather(table, i) }", table=table)
    session = Session(model, threads=1)
    assert (session.run({"i": np.array(-1)})["y"] == 7).all()
    table[-1] = 8  # only a session that made no copy sees this
    assert (session.run({"i": np.array(-1)})["y"] == 8).all()
