import numpy as np
import pytest

from ortgrad import Head, LoRA, OrtgradError, convert
from tests.graphs import normal, parse
from tests.trainer.common import trainer


@pytest.fixture
def model():
    """As PyTorch's older exporter writes two linear layers."""
    made = parse(
        """g (float[N, 2] x) => (float[N, 2] y) {
            a = MatMul(x, "onnx::MatMul_1")
            b = Add(a, "body.fc.bias")
            c = Mul(b, "/body/Constant_output_0")
            y = MatMul(c, "onnx::MatMul_2")
        }""",
        **{f"onnx::MatMul_{n}": normal(2, 2, seed=n) for n in (1, 2)},
        **{"body.fc.bias": normal(2), "/body/Constant_output_0": normal()},
    )
    names = "/body/fc/MatMul", "/body/fc/Add", "/body/Mul", "/out/MatMul"
    for node, name in zip(made.graph.node, names, strict=True):
        node.name = name
    return made


def test_a_glob_of_nodes_picks_what_they_read(model):
    assert {*trainer(model, train="/body/*").parameters} == {"onnx::MatMul_1", "body.fc.bias"}
    assert {*trainer(model, freeze=["body.*", "*/fc/*"]).parameters} == {"onnx::MatMul_2"}


def test_a_glob_picks_a_weight_by_the_name_that_the_exporter_replaced(model):
    assert [*trainer(model, freeze="body.*").parameters] == ["onnx::MatMul_2"]
    assert [*trainer(model, train="out.weight").parameters] == ["onnx::MatMul_2"]
    assert [*trainer(model, train="*.bias").parameters] == ["body.fc.bias"]


def test_a_new_head_trains_whatever_train_names_unless_it_is_frozen():
    options = {"head": Head(3), "train": "fc1.bias"}
    assert {*trainer(**options).parameters} == {"fc1.bias", "head.weight", "head.bias"}
    assert {*trainer(**options, freeze="head.*").parameters} == {"fc1.bias"}


def four_bits():
    text = """g (float[N, 32] x) => (float[N, 4] y) { n = LayerNormalization(x, "norm.weight")
        y = com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=32>(n, packed, scales) }"""
    packed = np.arange(64, dtype=np.uint8).reshape(4, 1, 16)
    model = parse(text, **{"norm.weight": 1 + normal(32)}, packed=packed, scales=normal(4) / 20)
    if all(opset.domain != "com.microsoft" for opset in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
    return model


def test_a_quantized_model_is_evaluated_but_trains_only_what_is_asked_for(tmp_path):
    made, batch = trainer(four_bits()), {"x": normal(6, 32), "target": np.arange(6) % 4}
    loss = made.evaluate(batch)["loss"]
    for train in (made.step, made.fit, lambda _: convert(four_bits(), tmp_path)):
        with pytest.raises(OrtgradError, match=r"quantized.*--lora"):
            train(batch)
    for options in ({"train": "*"}, {"lora": LoRA(1)}):
        assert trainer(four_bits(), **options).step(batch) == pytest.approx(loss, rel=1e-3)
