"""A bad model ends in one message that names the cause."""

import pickle

import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import ortgrad
from models import mlp
from ortgrad import OrtgradError
from ortgrad.graph import limits
from ortgrad.graph.read import read
from tests.graphs import normal, parse

WHOLE = mlp.build().SerializeToString()


def small(body, opset=21, functions=""):
    return parse(f"m (float[2] x) => (float[2] y) {{ {body} }} {functions}", opset, w=normal(2))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (WHOLE[:2000], "cut short"),
        (WHOLE[:2], "holds no graph"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:12ab\n", "git lfs pull"),
        (b"PK\x03\x04\x00\x00archive/data.pkl", "PyTorch"),
        (pickle.dumps({"weight": [1.0]}), "PyTorch"),
        (b"\x14\x00\x00\x00ORTM\x00\x00", r"\.ort format"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"<!DOCTYPE html>", "web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(contents, message, tmp_path):
    if contents is not None:
        (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(OrtgradError, match=rf"model\.onnx.*{message}"):
        ortgrad.gradient_graph(tmp_path / "model.onnx")


def test_a_folder_or_another_object(tmp_path):
    for model, message in [(tmp_path, "is a folder"), ({}, "not a dict")]:
        with pytest.raises(OrtgradError, match=message):
            read(model)


def with_short_weight():
    model = small("y = Mul(x, w)")
    model.graph.initializer[0].raw_data = b"1234"
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (small("a = Add(x, y) y = Mul(a, w)"), "cycle"),
        (small("y = Mul(x, nowhere)"), '"nowhere", which nothing'),
        (small("z = Mul(x, w)"), '"y", which nothing'),
        (small("y = Mul(x, w) y = Neg(x)"), "not valid ONNX"),
        (small("y = Mul(x, w)", 99), "opset 99"),
        (small("y = Mul(x)"), "has 1 inputs"),
        (small("y = Concat(x, w)"), "attribute axis"),
        (with_short_weight(), "does not fit its shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_graph(model, message):
    with pytest.raises(OrtgradError, match=message):
        ortgrad.gradient_graph(model)


def test_names_stay_plain_text(capsys):
    model = small("y = Mul(x, w)")
    model.graph.node[0].input[1] = "\x1b[2Jgone"
    with pytest.raises(OrtgradError) as raised:
        read(model)
    assert "gone" in str(raised.value) and "\x1b" not in str(raised.value) + capsys.readouterr().err


def test_nodes_may_be_out_of_order_and_the_model_is_left_alone():
    given = ir.from_proto(small("y = Neg(a) a = Mul(x, w)"))
    assert [node.op_type for node in read(given).graph] == ["Mul", "Neg"]
    assert [node.op_type for node in given.graph] == ["Neg", "Mul"]


def external(folder, location="weights.bin", stored_at=None):
    model = small("y = Mul(x, w)")
    tensor = model.graph.initializer[0]
    folder.mkdir()
    (stored_at or folder / "weights.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_that_is_missing_or_short(tmp_path):
    path = external(tmp_path / "model")
    with pytest.raises(OrtgradError, match="without its folder"):
        read(path.read_bytes())
    path.with_name("weights.bin").write_bytes(b"1234")
    with pytest.raises(OrtgradError, match="cut short"):
        read(path)
    path.with_name("weights.bin").unlink()
    with pytest.raises(OrtgradError, match="missing"):
        read(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(way, tmp_path):
    outside = tmp_path / "outside.bin"
    location = {"relative": "../outside.bin", "absolute": str(outside), "link": "weights.bin"}[way]
    path = external(tmp_path / "model", location, outside)
    path.with_name("weights.bin").symlink_to(outside)
    with pytest.raises(OrtgradError, match="outside the model's folder"):
        read(path)


def test_external_data_in_a_download_cache(tmp_path):
    blobs, snapshot = external(tmp_path / "blobs").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(blobs / name)
    weight = read(snapshot / "model.onnx").graph.initializers["w"].const_value
    assert isinstance(weight, ir.ExternalTensor) and (weight.numpy() == normal(2)).all()


def function(name, body):
    return f'<domain: "my", opset_import: ["" : 21, "my" : 1]> {name} (a) => (b) {{ {body} }}'


def calls(levels, body):
    chain = [function(f"F{i}", body.replace("G", f"my.F{i + 1}")) for i in range(levels)]
    return small("y = my.F0(x)", functions=" ".join([*chain, function(f"F{levels}", "b = Neg(a)")]))


def nested_ifs(levels):
    node = helper.make_node("Neg", ["x"], ["y0"])
    for i in range(levels):
        branch = helper.make_graph([node], "b", [], [onnx.ValueInfoProto(name=f"y{i}")])
        node = helper.make_node("If", ["x"], [f"y{i + 1}"], then_branch=branch)
    model = small("y = Neg(x)")
    model.graph.node.append(node)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (calls(22, "c = G(a) d = G(c) b = G(d)"), "1,000,000 nodes once its functions"),
        (calls(2000, "b = G(a)"), "over 24 deep"),
        (nested_ifs(25), "over 24 deep"),
        (small("y = my.F(x)", functions=function("F", "b = my.F(a)")), "calls itself"),
        (
            small(
                "s = Constant<value_ints = [100000, 100000, 2]>() "
                "c = ConstantOfShape(s) y = Mul(c, w)"
            ),
            "20,000,000,000 elements",
        ),
    ],
    ids=["expansion", "calls", "subgraphs", "recursion", "constant"],
)
def test_limits(model, message):
    with pytest.raises(OrtgradError, match=message):
        ortgrad.gradient_graph(model)


def test_the_deepest_model_allowed_is_differentiated():
    assert ortgrad.gradient_graph(calls(limits.MAX_DEPTH - 1, "b = G(a)"), wrt="x").grads["x"]


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 2)
    with pytest.raises(OrtgradError, match="over 2 nodes"):
        read(WHOLE)
