"""What the graph and the loss tell the readers of data."""

import numpy as np
import onnx
import onnx.parser
import pytest

import ortgrad
from ortgrad import OrtgradError
from tests.data.common import save_tokenizer


def model(source, **weights):
    parsed = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {source}')
    for name, array in weights.items():
        tensor = onnx.numpy_helper.from_array(np.asarray(array), name.replace("__", "."))
        parsed.graph.initializer.append(tensor)
    for node in parsed.graph.node:
        node.input[:] = [name.replace("__", ".") for name in node.input]
    return parsed


def trainer(*arguments, **options):
    return ortgrad.Trainer(*arguments, kernels="portable", **options)


def recurrent(rows):
    """Its output is 0 where a row has its own state."""
    source = f"""(float[{rows},1] x, float[2,{rows},1] state) => (float[{rows},1] y) {{
        s = Gather(state, zero)  d = Sub(x, s)  y = MatMul(d, w) }}"""
    return trainer(model(source, w=np.ones((1, 1), "f"), zero=0), "mse", ortgrad.optim.SGD(0))


ROWS = np.arange(8, dtype="f")[:, None]
STATEFUL = {"x": ROWS, "state": np.stack([ROWS, ROWS]), "target": 0 * ROWS}


def test_a_state_stays_with_its_rows():
    examples = [{"x": x, "state": np.stack([x, x]), "target": 0 * x} for x in ROWS]
    for data in STATEFUL, examples:
        assert recurrent("batch").fit(data, batch_size=3, validation=0.25)[-1].loss == 0


def test_a_predicted_state_is_joined_along_its_rows():
    source = """(float[b,1] x, float[2,b,1] state) => (float[b,1] y, float[2,b,1] next) {
        y = MatMul(x, w)  next = Add(state, y) }"""
    stateful = trainer(model(source, w=np.ones((1, 1), "f")), "mse", output="y")
    np.testing.assert_array_equal(stateful.predict(STATEFUL, 3)["next"], 2 * STATEFUL["state"])


def test_a_state_with_unnamed_axes_is_refused():
    with pytest.raises(OrtgradError, match="input_shapes"):
        recurrent("?").fit(STATEFUL, batch_size=8)


def classifier(**options):
    source = "(float[b,2] x) => (float[b,2] logits) { logits = MatMul(x, w) }"
    return trainer(model(source, w=np.eye(2, dtype="f")), **options)


NAMED = {"x": np.eye(2, dtype="f"), "target": np.array(["yes", "no"])}


def test_the_order_of_classes_is_not_guessed_for_evaluating():
    with pytest.raises(OrtgradError, match="classes"):
        classifier().evaluate(NAMED)
    assert classifier().evaluate(NAMED, classes=["yes", "no"])["accuracy"] == 1
    classifier(head=ortgrad.Head(2)).evaluate(NAMED)
    (trained := classifier()).fit(NAMED)
    assert trained.classes == ["no", "yes"] and trained.evaluate(NAMED)["accuracy"] == 0


def test_an_ignored_option_is_an_error():
    with pytest.raises(OrtgradError, match="max_length"):
        classifier().fit(NAMED, max_length=8)


def test_a_table_of_positions_is_a_limit(tmp_path):
    source = """(int64[b,t] input_ids) => (float[b,t,8] logits) {
        sizes = Shape(input_ids)  length = Gather(sizes, one)  places = Range(zero, length, one)
        p = Gather(wpe__weight, places)  e = Gather(wte, input_ids)  logits = Add(e, p) }"""
    weights = {"wpe__weight": np.ones((6, 8), "f"), "wte": np.eye(8, dtype="f")}
    language_model = trainer(model(source, zero=0, one=1, **weights), "causal_lm")
    with pytest.raises(OrtgradError, match=r"item 2 .* max_length=6"):
        language_model.fit(["good", "bad " * 5], tokenizer=save_tokenizer(tmp_path))


def test_padding_that_nothing_marks_is_refused(tmp_path):
    source = "(int64[b,t] input_ids) => (float[b,t,8] logits) { logits = Gather(w, input_ids) }"
    student, teacher = (model(source, w=k * np.eye(8, dtype="f")) for k in (1, 2))
    distiller, texts = trainer(student, "kl_div", teacher=teacher, train="w"), ["good", "bad film"]
    with pytest.raises(OrtgradError, match="padding"):
        distiller.evaluate(texts, tokenizer=save_tokenizer(tmp_path))
    p, q = (np.exp(k * np.eye(8)[0]) / (np.exp(k) + 7) for k in (2, 1))
    found = distiller.evaluate(texts, 1, tokenizer=save_tokenizer(tmp_path))["loss"]
    assert found == pytest.approx((p * np.log(p / q)).sum(), rel=1e-5)
