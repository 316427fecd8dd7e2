import json

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import Session
from tests.runtime.graphs import ADD, NORMALIZED_SUM, parse

ONE = np.ones(1, np.float32)


def executed(model, inputs, **options):
    """The names of the nodes that ran, in order."""
    session = Session(model, threads=1, profile=True, **options)
    session.run(inputs)
    names = [event["name"] for event in json.loads(session.end_profiling().trace)]
    return [name.removesuffix("_kernel_time") for name in names if name.endswith("_kernel_time")]


def test_file_order_is_followed_only_when_asked():
    model = parse("""(float[1] x) => (float[1] c, float[1] d) {
        [a] a = Exp(x) [b] b = Neg(x) [c] c = Abs(a) [d] d = Tanh(b) }""")
    assert executed(model, {"x": ONE}, file_order=True) == list("abcd")
    assert executed(model, {"x": ONE}) != list("abcd")


def test_recomputation_survives_when_its_optimizer_is_disabled():
    model = parse("(float[1] x) => (float[1] y) { [a] a = Exp(x) [b] b = Exp(x) y = Sub(a, b) }")
    disabled = ["ConstantFolding", "CommonSubexpressionElimination"]
    assert len(executed(model, {"x": ONE})) == 2
    assert len(executed(model, {"x": ONE}, disabled_optimizers=disabled)) == 3
    assert len(executed(model, {"x": ONE}, optimize=False)) == 3


def test_dropout_with_an_unused_mask_still_drops(place):
    model = parse("""(float[N] x) => (float[N] y) <float p = {0.5}, bool on = {1}> {
        d = Dropout<seed=1>(x, p, on) y = Neg(d) }""")
    y = Session(model, place, threads=1).run({"x": np.ones(100, np.float32)})["y"]
    assert set(y) == {0, -2}


def test_no_fusion_loses_the_statistics_of_layer_normalization(place):
    x, r = np.random.default_rng(0).standard_normal((2, 2, 3, 8), np.float32)
    mean, deviation = (x + r).mean(-1, keepdims=True), (x + r).std(-1, keepdims=True)
    out = Session(NORMALIZED_SUM, place, threads=1).run({"x": x, "r": r})["out"]
    np.testing.assert_allclose(out, ((x + r - mean) / deviation - mean) / deviation, atol=1e-3)


def test_the_threads_of_an_idle_session_do_not_spin():
    options = Session(ADD, threads=1).native.get_session_options()
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


def test_a_profile_sums_by_operator_and_node(tmp_path):
    session = Session(ADD, threads=1, profile=True)
    for _ in range(3):
        session.run({"a": ONE, "b": ONE})
    profile = session.end_profiling(skip=1)
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())
    seconds = sum([e["dur"] for e in events if e["name"] == "add_kernel_time"][1:]) / 1e6
    assert profile.runs == 2
    assert profile.by_operator == pytest.approx({"Add": seconds})
    assert profile.by_node == pytest.approx({"add": seconds})
    with pytest.raises(OrtgradError, match="profile=True"):
        session.end_profiling()


def test_strings_sequences_and_foreign_byte_order_pass_through_run():
    model = parse("""(string[1] s, seq(float[1]) q, float[1] x) => (string[1] t, seq(float[1]) r) {
        t = Identity(s) r = SequenceInsert(q, x) }""")
    inputs = {"s": np.array(["hi"]), "q": [ONE], "x": np.array([2], ">f4")}
    results = Session(model, threads=1).run(inputs)
    assert results["t"].tolist() == ["hi"]
    assert [part.item() for part in results["r"]] == [1, 2]


@pytest.mark.parametrize("method", ["run", "run_on_device"])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": ONE}, 'needs a value for "b"'),
        ({"a": ONE, "b": ONE, "c": ONE}, 'no input "c", only "a" and "b"'),
        ({"a": ONE, "b": np.ones(1)}, '"b" must be float32, not float64'),
        ({"a": ONE, "b": ONE[None]}, "Invalid rank for input: b"),
        ({"a": ONE.repeat(2), "b": ONE.repeat(3)}, "Add node. Name:'add'.*2 by 3"),
    ],
)
def test_a_failed_run_is_explained_once(method, inputs, message, capfd):
    with pytest.raises(OrtgradError, match=message) as caught:
        getattr(Session(ADD, threads=1), method)(inputs)
    assert "onnxruntime::" not in str(caught.value) and ".h:" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (parse("(float x) => (float y) { y = my.Warp(x) }"), {}, "Warp.*custom_ops"),
        (parse("(bfloat16 x) => (bfloat16 y) { y = Erf(x) }"), {}, "Erf.*no kernel"),
        (ADD, {"custom_ops": ["missing.so"]}, 'operator library "missing.so"'),
        (ADD, {"cuda_graph": True}, "needs a CUDA device"),
        (ADD, {"threads": 0}, "at least 1"),
    ],
)
def test_a_failed_load_is_explained_once(model, options, message, capfd):
    with pytest.raises(OrtgradError, match=message):
        Session(model, **{"threads": 1, **options})
    assert capfd.readouterr() == ("", "")
