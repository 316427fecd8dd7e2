import pytest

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


def test_a_glob_of_nodes_picks_what_they_read(model, caplog):
    assert {*trainer(model, train="/body/*").parameters} == {"onnx::MatMul_1", "body.fc.bias"}
    assert {*trainer(model, freeze=["body.*", "*/fc/*"]).parameters} == {"onnx::MatMul_2"}
    assert "renamed" not in caplog.text


def test_a_glob_that_misses_a_renamed_weight_says_so(model, caplog):
    assert len(trainer(model, freeze="body.*").parameters) == 2
    assert 'renamed "onnx::MatMul_1", which' in caplog.text and '"/body/fc/*"' in caplog.text
