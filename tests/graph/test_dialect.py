"""Every change in ONNX's history of operators has an upgrade, or a reason to need none."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import onnx
import pytest

import ortgrad
from gradient_builders.core import schemas
from gradient_builders.core.registry import registered
from ortgrad.graph import dialect
from tests.gradient_builders.sample import Sample, Stored, floats
from tests.oracle import session

# By the opset in which the schema changed.
NEEDS_NO_UPGRADE = {
    "a new option, whose default is the old meaning": """
        ArgMax-12 ArgMin-12 AveragePool-10 AveragePool-19 Cast-19 CastLike-19 DepthToSpace-11
        DequantizeLinear-13 DequantizeLinear-21 GRU-14 GatherND-12 LSTM-14 LpPool-18 MaxPool-8
        MaxPool-10 Pad-18 QuantizeLinear-13 QuantizeLinear-19 QuantizeLinear-21 RNN-14 Reshape-14
        Resize-18 ScatterElements-16 ScatterND-16 Shape-15 TopK-11""",
    "an input became optional": "Gemm-11 OptionalHasElement-18",
    "every form is read as a stored tensor": "Constant-11 Constant-12",
    "a node that uses the new option or type keeps its opset": """
        Cast-24 CastLike-24 DequantizeLinear-23 QuantizeLinear-23 Range-27""",
    "the runtime has always dropped a window that starts in the padding": """
        AveragePool-22 MaxPool-22""",
    "only the wording changed, or a new type was described": """
        BitShift-28 QuantizeLinear-25""",
}
EXCUSED = {change for changes in NEEDS_NO_UPGRADE.values() for change in changes.split()}


def signature(schema):
    return (
        [formal.option for formal in (*schema.inputs, *schema.outputs)],
        {name: a.default_value for name, a in schema.attributes.items()},
        schema.deprecated,
    )


def changes():
    """Where a signature changed, or after opset 21 even the description."""
    history = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            history[schema.name].append(schema)
    for name, versions in history.items():
        versions.sort(key=lambda schema: schema.since_version)
        if versions[0].since_version > schemas.OPSET:
            continue  # it has a lowering or a definition, or else stays as it is
        for old, new in pairwise(versions):
            version = new.since_version
            reworded = version > schemas.OPSET and old.doc.split() != new.doc.split()
            if version > 7 and (reworded or signature(old) != signature(new)):
                yield name, version


def is_upgraded(name, version):
    outside = version if version > schemas.OPSET else version - 1
    entries = registered(("", name))
    return any(outside in e.opsets and schemas.OPSET not in e.opsets for e in entries)


def test_every_change_is_upgraded_or_excused():
    assert {f"{n}-{v}" for n, v in changes() if not is_upgraded(n, v)} == EXCUSED
    assert onnx.defs.onnx_opset_version() == dialect.NEWEST_OPSET


def test_a_change_that_ortgrad_has_not_seen_is_refused(monkeypatch):
    monkeypatch.setattr(dialect, "NEWEST_OPSET", 21)
    with pytest.raises(ortgrad.OrtgradError, match="changed in opset 22"):
        build(Sample("MaxPool", floats(1, 1, 4), kernel_shape=[2], opset=22))
    assert opset_of(build(Sample("Cos", floats(2), opset=22))) == 21


def build(sample, **options):
    return ortgrad.gradient_graph(sample.model(), wrt="in0", seed_with_ones=True, **options)


def opset_of(built):
    return next(entry.version for entry in built.model.opset_import if not entry.domain)


def test_a_node_that_opset_21_cannot_say_keeps_its_opset():
    source = """<ir_version: 11, opset_import: ["" : 23]> g () => (float[2] y) {
        w = DequantizeLinear<output_dtype = 1>(q, scale) y = Mul(in0, w) }"""
    q, scale = Stored(np.array([2, -4], np.int8)), Stored(np.array(0.5, np.float16))
    built = build(Sample.text("", source, in0=floats(2), q=q, scale=scale))
    assert opset_of(built) == 23
    assert "DequantizeLinear" in {node.op_type for node in built.model.graph.node}


def test_hamming_window_has_other_coefficients_from_opset_29():
    source = """<ir_version: 10, opset_import: ["" : 29]> g () => (float[4] y) {
        w = HammingWindow(size) y = Mul(in0, w) }"""
    built = build(Sample.text("", source, in0=floats(4), size=4))
    gradient = session(built.model)({"in0": floats(4)})["in0_grad"]
    np.testing.assert_allclose(gradient, [0.08, 0.54, 1, 0.54], atol=1e-6)


@pytest.mark.parametrize(("name", "exact"), [("Expm1", np.expm1), ("Log1p", np.log1p)])
def test_small_arguments_keep_their_precision(name, exact):
    x = np.array([1e-20, -1e-9, 3e-5, -0.49, 0.51, -1, 80, np.inf], np.float32)
    y = session(build(Sample(name, x, opset=29)).model)({"in0": x})["out0"]
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(y, exact(x), rtol=1e-6)


def test_a_rule_for_an_old_node_follows_it_to_the_new_one():
    model = Sample("Clip", floats(4), opset=9, min=0.0).model()
    rule = ortgrad.Rule(lambda ctx, dy: 3 * dy, wrt=[0])
    built = ortgrad.gradient_graph(model, wrt="in0", seed_with_ones=True, rules={"Clip": rule})
    assert session(built.model)({"in0": floats(4)})["in0_grad"].tolist() == [3] * 4


def test_an_output_that_the_opset_leaves_undefined_is_refused():
    with pytest.raises(ortgrad.OrtgradError, match="cannot compute every output of Dropout"):
        build(Sample("Dropout", floats(2), opset=9, outputs=2))


def test_an_operator_from_a_later_opset_is_refused():
    with pytest.raises(ortgrad.OrtgradError, match="not an operator of opset 13"):
        build(Sample("Mish", floats(2), opset=13))


PACKED = [np.zeros((2, 1, 8), np.uint8), floats(2)]
SIZES = {"K": 16, "N": 2, "block_size": 16}
HEADS = {"num_heads": 1, "kv_num_heads": 1}
LENGTHS = [floats(1, 2, 16), floats(1, 2, 16), None, None, np.int32([1]), np.array(2, np.int32)]


@pytest.mark.parametrize(
    ("operator", "inputs", "attrs", "named"),
    [
        ("QuickGelu", [], {"novelty": 1}, "novelty=1"),
        ("QuickGelu", [[1]], {}, 'input 1 ("in1")'),
        ("QuickGelu", [None, [1]], {"mode": "a\x1b"}, 'input 2 ("in2"), mode="a\\x1b"'),
        ("MatMulNBits", PACKED, SIZES | {"novelty": 1}, "novelty=1"),
        ("MatMulNBits", PACKED, SIZES | {"weight_prepacked": 2}, "weight_prepacked=2"),
        ("GroupQueryAttention", LENGTHS, HEADS | {"causal": 2}, "causal=2"),
        ("GroupQueryAttention", LENGTHS, HEADS | {"k_quant_type": "ODD"}, 'k_quant_type="ODD"'),
        ("GroupQueryAttention", [*LENGTHS, *[None] * 5, [1]], HEADS, 'input 12, k_scale ("in12")'),
        ("RotaryEmbedding", [[0], floats(2, 8), floats(2, 8)], {"scale": 2.0}, "scale=2.0"),
        ("MultiHeadAttention", [], {"num_heads": 1}, "the packed keys and values"),
    ],
)
def test_an_unknown_option_of_the_runtimes_operators_is_named(operator, inputs, attrs, named):
    sample = Sample(operator, floats(1, 2, 16), *inputs, domain="com.microsoft", **attrs)
    with pytest.raises(ortgrad.OrtgradError, match=rf"No gradient rule for \S+{operator}") as error:
        build(sample)
    assert f"does not know {named} of {operator}." in str(error.value)


def test_a_further_input_that_is_left_out_need_not_be_known():
    build(Sample("QuickGelu", floats(2), None, None, domain="com.microsoft"))
