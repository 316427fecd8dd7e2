"""Which constants are parameters. tests/regression checks whole architectures against PyTorch."""

import io
import warnings

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad.graph.normalize import load
from ortgrad.model.parameters import decide, find_parameters
from tests.graphs import normal, parse

ANGLES = np.arange(12)[:, None] / 100 ** (np.arange(4) / 4)


def case(body, c, name="c"):
    """`h` is [n, 8, 8] and comes from a layer; `c` is the constant in question."""
    body = body.replace("@", f'"{name}"')
    text = f"m (float[n,8,8] x, int64[n] ids) => (float[] y) {{ {body} }}"
    if " h" in body or "(h" in body:
        text = text.replace("{ ", "{ g = MatMul(x, layer) h = Tanh(g) ", 1)
    return parse(text, layer=normal(8, 8), zero=np.int8(0), **{name: np.asarray(c, np.float32)})


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (case("y = BatchNormalization(h, layer, layer, @, @)", normal(8)), "running statistic"),
        (case("y = BatchNormalization(h, @, layer, layer, @)", np.ones(8)), "stored together"),
        (case("y = Add(h, @)", [1e-5]), "epsilon"),
        (case("y = Mul(h, @)", 0.125), "scalar constant"),
        (case("y = Mul(h, @)", [8**-0.5]), "scalar constant"),
        (case("y = Add(h, @)", np.triu(np.full((8, 8), -np.inf), 1)), "mask"),
        (case("y = Mul(h, @)", np.tril(np.ones((8, 8))), "attn.bias"), "mask"),
        (case("y = Gather(@, ids)", np.hstack([np.sin(ANGLES), np.cos(ANGLES)])), "sinusoidal"),
        (case("a = Mul(h, @) y = Cos(a)", 1e4 ** -(np.arange(8) / 8)), "frequencies"),
        (case("y = QuantizeLinear(h, @, zero)", 0.0213), "quantization scale"),
        (case("y = Resize(h, , @)", [1, 1, 2]), "resize"),
        (case("y = Clip(h, @)", 0.3141), "bound"),
        (case("y = RNN<hidden_size = 8>(h, layer, layer, , , @)", np.zeros((1, 8, 8))), "state"),
        (case("d = Sub(x, @) y = MatMul(d, layer)", normal(8)), "normalises"),
        (case("d = Sub(x, layer) e = Div(d, @) y = MatMul(e, layer)", normal(8)), "normalises"),
        (case("y = Sub(h, @)", normal(8), "bn.running_mean"), "named like a statistic"),
        (case("y = LayerNormalization(h, @)", np.ones(8), "val_3"), "filler"),
        (case("y = Add(h, @)", np.arange(8), "onnx::Add_7"), "whole numbers"),
        (case("y = Neg(h)", normal(8)), "nothing reads it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_constant_is_not_a_parameter(model, reason):
    decision = decide(load(model))[model.graph.initializer[-1].name]
    assert not decision.is_parameter and reason in decision.reason


@pytest.mark.parametrize(
    "model",
    [
        case("y = Add(h, @)", np.zeros(8), "fc.bias"),
        case("y = Add(h, @)", np.zeros((1, 8, 8)), "position_embeddings"),
        case("y = Mul(h, @)", 1.0, "gate.weight"),
        case("y = Mul(h, @)", 2.6592, "logit_scale"),
        case("p = MatMul(h, layer) y = Add(p, @)", [0], "val_9"),
        case("y = Gather(@, ids)", normal(12, 8), "val_3"),
        case("a = MatMul(h, @) y = Sin(a)", normal(8, 8)),
        case("y = RNN<hidden_size = 8>(h, layer, layer, , , @)", normal(1, 8, 8)),
        case("y = Sub(x, @)", normal(8)),
    ],
    ids="fresh_bias fresh_positions scalar logit_scale one_bias table siren state centre".split(),
)
def test_a_weight_is_a_parameter(model):
    assert model.graph.initializer[-1].name in find_parameters(load(model))


def test_weights_are_found_in_constant_nodes_subgraphs_and_functions():
    model = parse("""m (float[n,2] x, bool which) => (float[n,2] y) {
            top = Constant<value = float[2,2] {0.1, 0.7, -0.3, 0.2}>()
            h = my.Layer(x, top)
            y = If<then_branch = a () => (float[n,2] p) <float[2] inner = {0.3, -0.4}> {
                    p = Mul(h, inner) },
                else_branch = b () => (float[n,2] q) { q = Neg(h) }>(which) }
        <domain: "my", opset_import: ["" : 21]> Layer (a, b) => (c) {
            own = Constant<value = float[2] {0.6, 0.9}>() p = MatMul(a, b) c = Add(p, own) }""")
    assert set(find_parameters(load(model))) == {"top", "inner", "Layer/own"}


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_scalar_parameters_are_told_from_constants_in_an_export(dynamo):
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.tensor([0.4, 0.5, 0.6]))
            self.layer, self.gain = torch.nn.Linear(3, 3), torch.nn.Parameter(torch.tensor(0.5))

        def forward(self, x):
            h = self.layer(x - self.centre) * self.gain
            return h.tanh() * torch.tensor([0.3, 0.7, 1.1]) / 1.7 + 1e-6

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        target = None if dynamo else file
        program = torch.onnx.export(Network().eval(), (torch.ones(2, 3),), target, dynamo=dynamo)
    model = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
    assert set(find_parameters(load(model))) == {"gain", "layer.weight", "layer.bias"}


@pytest.mark.parametrize(
    ("body", "weights", "note"),
    [
        ("h = Gather(a, i) y = MatMul(h, b)", {"a": normal(5, 3), "b": normal(5, 3).T}, "--no-tie"),
        ("h = Gather(a, i) y = MatMul(h, b)", {"a": normal(5, 3), "b": normal(3, 5)}, None),
        ("h = Add(x, bias) y = Add(h, bias)", {"bias": np.zeros(3, np.float32)}, None),
        (
            '["a/Add"] h = Add(x, bias) ["b/Add"] y = Add(h, bias)',
            {"bias": np.zeros(3, np.float32)},
            "--no-untie",
        ),
        ("h = Add(x, bias) y = Add(h, bias)", {"bias": normal(3)}, None),
        (
            'y = Conv(x, w, "onnx::Conv_5")',
            {"w": normal(2, 2, 1), "onnx::Conv_5": normal(2)},
            "folded",
        ),
    ],
)
def test_what_the_exporter_did_is_noted(body, weights, note):
    model = parse(f"m (float[n,2,3] x, int64[n] i) => (float[] y) {{ {body} }}", **weights)
    assert [note in text for text in ortgrad.inspect(model).notes] == [True] * bool(note)


@pytest.mark.parametrize(
    "cosines",
    [
        "cos = Identity(table)",
        "cos = Cos(table)",
        "twice = Add(table, table) cos = Gather(twice, rows)",
        """cos = If(long) <then_branch = a () => (float[4,2] c) { c = Identity(table) },
            else_branch = b () => (float[4,2] d) { d = Identity(other) }>""",
    ],
)
def test_whatever_only_feeds_an_operators_cosines_is_no_parameter(cosines):
    text = f"""m (float[1,4,4] x, int64[1] start, int64[4] rows, bool long) => (float[] y) {{
        {cosines} h = MatMul(x, w) y = com.microsoft.RotaryEmbedding(h, start, cos, sin) }}"""
    tables = {name: normal(4, 2, seed=i) for i, name in enumerate(["table", "other", "sin"])}
    assert find_parameters(load(parse(text, w=normal(4, 4), **tables))) == ["w"]


@pytest.mark.parametrize(("positions", "scale"), [(64, 1.19), (2**17 + 1, 1.0)])
def test_a_scaled_or_a_long_rotary_table_is_no_parameter(positions, scale):
    frequencies = 1e4 ** -np.linspace(0, 1, 64, dtype=np.float32)
    table = scale * np.cos(np.arange(positions, dtype=np.float32)[:, None] * frequencies)
    text = """m (float[n,64] x, int64[n] at) => (float[] y) {
        h = MatMul(x, w) cos = Gather(table, at) y = Mul(h, cos) }"""
    assert find_parameters(load(parse(text, w=normal(64, 64), table=table))) == ["w"]
