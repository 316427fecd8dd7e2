"""Writing models: new weights in the user's own graph, and large ones in a second file."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ortgrad
from models import mlp
from ortgrad import OrtgradError
from ortgrad.graph import save as saving
from ortgrad.graph.normalize import load
from ortgrad.graph.read import read
from ortgrad.graph.save import save
from ortgrad.graph.serde import to_proto
from ortgrad.model.export import with_weights
from ortgrad.model.parameters import find_parameters
from tests.graphs import normal, parse
from tests.oracle import session

EVERYWHERE = """<ir_version: 8, opset_import: ["" : 16, "my" : 1, "ai.onnx.ml" : 1],
        producer_name: "someone", metadata_props: ["licence" : "MIT"]>
    m (float[n,2] x, bool which, float[2] listed) => (float[n,1] y) <float[2] listed = {@, 1.5}> {
        top = Constant<value = float[2,2] {0.1, @, -0.3, 0.2}>()
        shift = Constant<value_floats = [@, 0.25]>()
        f = my.Layer(x, top) g = Add(f, shift) h = Mul(g, listed)
        z = If<then_branch = a () => (float[n,2] p) <float[2] inner = {@, -0.4}> {
                p = Mul(h, inner) },
            else_branch = b () => (float[n,2] q) { q = Neg(h) }>(which)
        y = ai.onnx.ml.LinearRegressor<coefficients = [@, 2.5], intercepts = [@]>(z) }
    <domain: "my", opset_import: ["" : 16]> Layer (a, b) => (c) {
        own = Constant<value = float[2] {@, 0.9}>() p = MatMul(a, b) c = Add(p, own) }"""


def test_export_changes_the_weights_wherever_they_are_and_nothing_else():
    before, after = (onnx.parser.parse_model(EVERYWHERE.replace("@", n)) for n in ("0.75", "-3.25"))
    graph = load(before)
    names = find_parameters(graph)
    assert len(names) == 7
    model = to_proto(with_weights(graph, {n: load(after).tensors[n].data.numpy() for n in names}))

    feed = {"x": normal(3, 2), "which": np.array(True)}
    np.testing.assert_array_equal(session(model)(feed)["y"], session(after)(feed)["y"])
    for field in ("ir_version", "opset_import", "metadata_props", "producer_name"):
        assert getattr(model, field) == getattr(before, field)
    assert (model.graph.input, model.graph.output) == (before.graph.input, before.graph.output)
    assert [n.output for n in model.graph.node] == [n.output for n in before.graph.node]
    untouched = to_proto(with_weights(graph, {}))
    np.testing.assert_array_equal(session(untouched)(feed)["y"], session(before)(feed)["y"])


@pytest.mark.parametrize(
    ("name", "message"), [("fc1.bias", "32 elements"), ("fc3.bias", "matches no")]
)
def test_weights_of_another_model_are_refused(name, message):
    with pytest.raises(OrtgradError, match=message):
        with_weights(load(mlp.build()), {name: np.zeros(3)})


@pytest.fixture
def low_threshold(monkeypatch):
    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 2000)


def weights(model):
    return {x.name: numpy_helper.to_array(x).tolist() for x in model.graph.initializer}


def listing(folder):
    return sorted(file.name for file in folder.iterdir())


def test_large_weights_go_beside_the_model_and_old_ones_leave_last(low_threshold, tmp_path):
    path = tmp_path / "m.onnx"
    for seed, data in enumerate(["m.onnx.data", "m.onnx.1.data", "m.onnx.data"]):
        save(read(mlp.build(seed)), path)
        assert listing(tmp_path) == ["m.onnx", data]
        assert weights(onnx.load(path)) == weights(mlp.build(seed))


def test_a_failure_leaves_the_old_model_whole(low_threshold, tmp_path, monkeypatch):
    def full_disk(_model):
        raise OSError(28, "No space left on device")

    save(read(mlp.build(0)), tmp_path / "m.onnx")
    monkeypatch.setattr(saving, "to_proto", full_disk)
    with pytest.raises(OrtgradError, match="No space"):
        save(read(mlp.build(1)), tmp_path / "m.onnx")
    assert listing(tmp_path) == ["m.onnx", "m.onnx.data"]
    assert weights(onnx.load(tmp_path / "m.onnx")) == weights(mlp.build(0))


def test_a_model_may_be_saved_over_the_one_that_it_reads(low_threshold, tmp_path):
    path = tmp_path / "m.onnx"
    save(read(mlp.build()), path)
    model = read(path)
    for _ in range(2):
        save(model, path)
        assert weights(onnx.load(path)) == weights(mlp.build())


def test_a_small_model_with_external_data_becomes_one_file(tmp_path):
    onnx.save(mlp.build(), tmp_path / "in.onnx", save_as_external_data=True, location="in.bin")
    save(read(tmp_path / "in.onnx"), tmp_path / "out" / "m.onnx")
    assert listing(tmp_path / "out") == ["m.onnx"]
    assert weights(onnx.load(tmp_path / "out" / "m.onnx")) == weights(mlp.build())


def test_external_weights_are_never_copied_into_memory(low_threshold, tmp_path):
    w = normal(2048, 2048)
    save(
        read(parse("m (float[n,2048] x) => (float[n,2048] y) { y = MatMul(x, w) }", w=w)),
        tmp_path / "in.onnx",
    )
    ortgrad.gradient_graph(mlp.build())  # so that imports are not counted
    tracemalloc.start()
    ortgrad.gradient_graph(tmp_path / "in.onnx").save(tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.nbytes / 4
    assert (tmp_path / "out.onnx.data").read_bytes() == w.tobytes()


def test_through_a_link_the_data_goes_beside_the_model_itself(low_threshold, tmp_path, caplog):
    (link := tmp_path / "link.onnx").symlink_to("store/m.onnx")
    for seed in range(2):
        save(read(mlp.build(seed)), link)
    assert listing(tmp_path / "store") == ["m.onnx", "m.onnx.1.data"] and link.is_symlink()
    assert weights(onnx.load(tmp_path / "store" / "m.onnx")) == weights(mlp.build(1))
    assert "is a link" in caplog.text
