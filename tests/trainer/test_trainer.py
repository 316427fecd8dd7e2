import copy
import gc
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest

import ortgrad
from gradient_builders.core import targets
from models import mlp
from ortgrad import OrtgradError, optim
from tests.graphs import normal, parse
from tests.trainer.common import (
    DATA,
    assert_same,
    checkpoint_bytes,
    embedding,
    fixed_batch,
    mlp_by_hand,
    plain_session,
    rows,
    stateful,
    stored,
    token_batch,
    trainer,
)

START = stored(mlp.build())


def descended(weights, batch, rate=0.1):
    gradients = mlp_by_hand(weights, batch)[2]
    return {name: weights[name] - rate * gradients[name] for name in weights}


def test_steps_descend_at_any_batch_size(device):
    made, weights = trainer(optimizer=optim.SGD(0.1), device=device, tf32=False), START
    for size in (40, 1, 7, 7):
        batch = rows(DATA, 0, size)
        assert made.step(batch) == pytest.approx(mlp_by_hand(weights, batch)[1], rel=1e-5)
        weights = descended(weights, batch)
    assert_same(made.parameters, weights, 1e-5)
    assert made.steps == 4


def test_chunks_and_threads_change_nothing(monkeypatch):
    def trained(**options):
        made = trainer(optimizer=optim.AdamW(0.01, clip_norm=0.5), kernels="portable", **options)
        for _ in range(3):
            made.step(DATA)
        return made.parameters

    whole = trained()
    monkeypatch.setattr(targets, "CPU", replace(targets.CPU, chunk=37, longest_sum=1000))
    assert_same(trained(threads=2), whole, 1e-6)


@pytest.mark.parametrize(
    ("model", "loss", "optimizer", "batches"),
    [
        (stateful, "cross_entropy", optim.AdamW(0.1, clip_norm=1), [DATA, rows(DATA, 0, 9)]),
        (embedding, "mse", optim.SparseAdam(0.1), [token_batch(0), token_batch(1)]),
    ],
)
def test_two_halves_are_one_step(model, loss, optimizer, batches, tmp_path):
    whole, halved = (trainer(model(), loss, optimizer) for _ in range(2))
    for batch, form in zip(batches, (dict, lambda gradients: gradients.vector), strict=True):
        before = checkpoint_bytes(halved, tmp_path)
        gradients = halved.gradients(batch)
        assert checkpoint_bytes(halved, tmp_path) == before
        assert halved.apply_gradients(form(gradients)) == whole.step(batch)
    assert checkpoint_bytes(halved, tmp_path) == checkpoint_bytes(whole, tmp_path)


def test_parameters_are_copies_that_can_be_assigned():
    made = trainer(optimizer=optim.SGD(1.0))
    before = made.parameters
    made.apply_gradients(np.ones(before.vector.size))
    assert_same(before, START)
    np.testing.assert_allclose(made.parameters.vector, before.vector - 1)
    made.parameters = before.vector
    made.parameters["fc2.bias"] = np.arange(10)
    made.parameters = {"fc1.bias": np.zeros(32)}
    copy.deepcopy(made.parameters)["fc1.bias"] = np.ones(32)
    expected = {**START, "fc2.bias": np.arange(10), "fc1.bias": np.zeros(32)}
    assert_same(made.parameters, expected)
    assert_same(made.gradients(DATA), mlp_by_hand(expected, DATA)[2], 1e-5)
    with pytest.raises(OrtgradError, match=r"has the shape \[10\]"):
        made.parameters = {"fc1.bias": np.ones(32), "fc2.bias": np.ones(3)}
    with pytest.raises(OrtgradError, match=r'no gradient for "fc1\.weight"'):
        made.apply_gradients({"fc2.bias": np.ones(10)})
    assert_same(made.parameters, expected)


def test_updating_the_parameters_writes_them_back():
    made = trainer()
    made.parameters.update({"fc2.bias": np.arange(10)})
    np.testing.assert_array_equal(made.parameters["fc2.bias"], np.arange(10))


def test_groups_keep_their_proportions_when_the_rate_is_assigned():
    made = trainer(optimizer=optim.SGD(0.5, groups={"*.bias": {"lr": 1.0}}))
    made.learning_rate = 0.1
    made.step(DATA)
    slow, fast = descended(START, DATA), descended(START, DATA, 0.2)
    assert_same(made.parameters, {n: (fast if "bias" in n else slow)[n] for n in START}, 1e-6)
    assert made.learning_rate == 0.1


def test_frozen_weights_stay_and_the_export_is_the_users_model(tmp_path):
    model = mlp.build()
    with trainer(model, optimizer=optim.SGD(0.1), train="fc2.*", freeze="*.bias") as made:
        made.step(DATA)
        made.export(tmp_path / "out.onnx")
        predicted = made.predict({"x": DATA["x"]})
    expected = {**START, "fc2.weight": descended(START, DATA)["fc2.weight"]}
    assert_same(stored(tmp_path / "out.onnx"), expected, 1e-6)
    assert onnx.load(tmp_path / "out.onnx").graph.node == model.graph.node
    assert model == mlp.build()
    [logits] = plain_session(tmp_path / "out.onnx").run(None, {"x": DATA["x"]})
    assert_same(predicted, {"logits": logits}, 1e-5)
    with pytest.raises(OrtgradError, match="closed"):
        made.step(DATA)


def test_an_unreached_parameter_gets_no_gradient_state_or_decay(caplog, tmp_path):
    made = trainer(stop="hidden")
    assert made.unreached == ["fc1.weight", "fc1.bias"]
    assert '"fc1.weight" and "fc1.bias"' in caplog.text
    assert made.gradients(DATA)["fc1.bias"] is None
    made.apply_gradients(made.gradients(DATA))
    np.testing.assert_array_equal(made.parameters["fc1.weight"], START["fc1.weight"])
    assert not [name for name in checkpoint_bytes(made, tmp_path)[1] if "fc1.bias." in name]

    made = trainer(
        optimizer=optim.AdamW(0.5, weight_decay=1), stop="hidden", materialize_grads=True
    )
    made.step(DATA)
    np.testing.assert_array_equal(made.parameters["fc1.weight"], START["fc1.weight"] / 2)


@pytest.mark.parametrize("given", [{"rules": "Relu"}, {"node_rules": "relu"}])
def test_a_users_rule_is_used(given):
    [(option, key)] = given.items()
    made = trainer(**{option: {key: lambda ctx, dy: dy * 3 * ortgrad.op.Sign(ctx.outputs[0])}})
    expected = mlp_by_hand(START, DATA)[2]["fc1.bias"] * 3
    np.testing.assert_allclose(made.gradients(DATA)["fc1.bias"], expected, atol=1e-6)


def test_plain_sgd_takes_an_embeddings_rows_with_the_same_result():
    sparse = trainer(embedding(), "mse", optim.SGD(0.01))
    dense = trainer(embedding(), "mse", optim.SGD(0.01, momentum=1e-30))
    assert list(sparse._state.step.sparse) == ["table"] and not dense._state.step.sparse
    for seed in range(4):
        assert sparse.step(token_batch(seed)) == dense.step(token_batch(seed))
    assert_same(sparse.parameters, dense.parameters)
    assert_same(sparse.gradients(token_batch(9)), dense.gradients(token_batch(9)))


def test_a_large_embedding_gets_a_whole_gradient_afresh_in_each_step():
    optimizer = optim.SGD(0.01, 0.9)
    small, large = (trainer(embedding(n), "mse", optimizer, accumulate=2) for n in (12, 2**18))
    start = large.parameters["table"]
    small.parameters["table"] = start[:12]
    for seed in range(6):
        assert large.step(token_batch(seed)) == small.step(token_batch(seed))
    np.testing.assert_array_equal(large.parameters["table"][8:], start[8:])


@pytest.mark.parametrize(("width", "transposes"), [(16, 0), (256, 1)])
def test_a_wide_weight_gradient_transposes_its_factor_once(width, transposes):
    text = f"g (float[N, {width}] x) => (y) {{y = MatMul(x, w)}}"
    x, w = normal(5, width), normal(width, width)
    made = trainer(parse(text, w=w), "mse", profile=True, kernels="portable")
    for _ in range(2):
        gradient = made.gradients({"x": x, "target": np.zeros_like(x)})["w"]
    np.testing.assert_allclose(gradient, x.T @ x @ w * 2 / x.size, atol=1e-5)
    assert sum(name == "Transpose" for name in made.end_profiling().by_operator) == transposes


def test_negative_and_positive_indices_of_one_row_are_added():
    text = """g (int64[N] ids) => (float[N, 1] y) {
        one = Constant<value_int=1>() earlier = Sub(ids, one) y = Gather(table, earlier)}"""
    made = trainer(parse(text, table=np.zeros((3, 1), "f")), "y", optim.SGD(4.0))
    made.step({"ids": np.array([0, 3, 1, 0])})
    assert made.parameters["table"].ravel().tolist() == [-1, 0, -3]


def test_accumulated_batches_are_one_large_batch():
    made = trainer(optimizer=optim.SGD(0.1), accumulate=3)
    ignored = {"x": DATA["x"][:4], "target": np.full(4, -100)}
    weights = START
    for _ in range(2):
        for batch in (rows(DATA, 0, 3), ignored, rows(DATA, 3, 40)):
            assert_same(made.parameters, weights, 1e-6)
            made.step(batch)
        weights = descended(weights, DATA)
    assert_same(made.parameters, weights, 1e-6)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_that_is_not_finite_changes_nothing(accumulate, tmp_path):
    made = trainer(stateful(), accumulate=accumulate)
    made.step(DATA)
    before = checkpoint_bytes(made, tmp_path)
    with pytest.warns(RuntimeWarning, match="not finite"):
        assert np.isnan(made.step({**DATA, "x": np.full_like(DATA["x"], np.nan)}))
    gradients = made.gradients(DATA)
    gradients["bias"][1] = np.inf
    with pytest.warns(RuntimeWarning, match="not finite"):
        made.apply_gradients(gradients)
    assert checkpoint_bytes(made, tmp_path) == before


def test_a_short_batch_of_a_fixed_size_model_counts_only_its_rows():
    made, short = trainer(fixed_batch(16), optimizer=optim.SGD(0.1)), rows(DATA, 0, 5)
    logits, loss, _ = mlp_by_hand(START, DATA)
    accuracy = np.mean(logits.argmax(1) == DATA["target"])
    assert made.evaluate(DATA) == pytest.approx({"loss": loss, "accuracy": accuracy}, rel=1e-5)
    assert_same(made.predict(DATA["x"]), {"logits": logits}, 1e-5)
    made.step(short)
    made.step(rows(DATA, 0, 16))
    assert_same(made.parameters, descended(descended(START, short), rows(DATA, 0, 16)), 1e-6)


def test_dropout_differs_between_steps_and_seeds_and_is_off_in_evaluation():
    def losses(seed):
        made = trainer(stateful(), optimizer=optim.SGD(0.0), random_seed=seed, batch_norm="frozen")
        return made.step(DATA), made.step(DATA), made.evaluate(DATA)["loss"]

    first, again, other = losses(0), losses(0), losses(1)
    assert first == again
    assert len({*first, *other}) == 5 and first[2] == other[2]


def test_half_precision_weights_keep_small_updates(tmp_path):
    model = parse("g (float16[N, 1] x) => (float16[N, 1] y) {y = Mul(x, w)}", w=np.ones(1, "f2"))
    made = trainer(model, "y", optim.SGD(1e-4))
    for _ in range(100):
        made.step({"x": np.ones((1, 1))})
    made.export(tmp_path / "out.onnx")
    assert stored(tmp_path / "out.onnx")["w"].tolist() == [np.float16(0.99)]


def test_a_layer_is_recomputed_only_when_the_backward_pass_has_come_near():
    layer = "t{0} = Transpose<perm=[0, 2, 1]>(h{0}) s{0} = MatMul(h{0}, t{0}) h{1} = Tanh(s{0})"
    layers = " ".join(layer.format(i, i + 1) for i in range(16))
    model = parse(f"g (float[N, 8, 8] x) => (h16) {{h0 = Mul(x, w) {layers}}}", w=normal(8, 8))
    made = trainer(model, "mse", recompute="auto", profile=True, kernels="portable")
    made.step({"x": normal(2, 8, 8), "target": normal(2, 8, 8)})
    events = json.loads(made.end_profiling().trace)
    kernels = [e["args"]["op_name"] for e in events if e["name"].endswith("_kernel_time")]
    repeats = [i for i, name in enumerate(kernels) if name == "Tanh"][16:]
    assert len(repeats) >= 8
    assert sum("MatMul" in name for name in kernels[repeats[-1] :]) <= 2 * 8  # half the layers'


@pytest.mark.parametrize("recompute", ["auto", "relu"])
def test_recomputing_gives_the_same_gradients(recompute):
    assert_same(trainer(recompute=recompute).gradients(DATA), mlp_by_hand(START, DATA)[2], 1e-6)


def test_names_that_the_model_uses_are_left_to_it():
    text = """g (float[N, 1] step) => (float[N, 1] y) {
        h = Mul(step, learning_rate) y = Add(h, loss)}"""
    model = parse(text, learning_rate=np.ones(1, "f"), loss=np.zeros(1, "f"))
    made = trainer(model, "mse", optim.SGD(0.25), target="label", train="l*")
    assert made.step({"step": [[2.0]], "label": [[1.0]]}) == 1
    assert_same(made.parameters, {"learning_rate": [0], "loss": [-0.5]})


def test_weights_gradients_and_moments_are_each_held_once(tmp_path):
    weight = np.ones((1000, 1000), "f")
    text = "g (float[N, 1000] x) => (float[N, 1000] y) {y = MatMul(x, w)}"
    onnx.save(parse(text, w=weight), tmp_path / "model.onnx")
    trainer()  # whatever is imported or cached on first use
    tracemalloc.start()
    made = trainer(tmp_path / "model.onnx", "mse")
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 4 < held / weight.nbytes < 4.5
    assert made.steps == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "fc1.wieght"}, 'Did you mean "fc1.weight"'),
        ({"freeze": "fc3.*"}, "matches no float weight"),
        ({"freeze": "*"}, "nothing to train"),
        ({"train": "fc1.*", "stop": "hidden"}, "depends on none of the parameters"),
        ({"recompute": "conv*"}, "matches no node"),
        ({"accumulate": 0}, "accumulate is 0"),
        ({"threads": 1.5}, "threads is 1.5"),
        ({"random_seed": -1}, "random_seed is -1"),
        ({"optimizer": optim.AdamW}, "of type"),
        ({"target": "fc1.bias"}, "has a weight"),
        ({"custom_ops": "missing.so"}, "operator library"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(OrtgradError, match=message):
        trainer(**options)


def test_ids_and_labels_out_of_range_are_refused():
    with pytest.raises(OrtgradError, match=r"row 1.*0 to 11"):
        trainer(embedding(), "mse").step(
            {"ids": [[0, 1, 2], [3, -1, 5]], "target": np.ones((2, 2))}
        )
    with pytest.raises(OrtgradError, match="0 to 9"):
        trainer().step({**DATA, "target": DATA["target"] + 5})


def test_a_loss_can_hold_a_gradient_and_need_no_target():
    def slope_of_three(y, x):
        return (ortgrad.grad(y, x) - 3) ** 2

    model = parse("g (float[N, 1] x) => (float[N, 1] y) {y = MatMul(x, w)}", w=np.ones((1, 1), "f"))
    made, batch = trainer(model, slope_of_three, optim.SGD(0.25)), {"x": np.ones((2, 1))}
    assert made.step(batch) == 4
    assert made.evaluate(batch) == {"loss": 1}


def test_gradients_that_are_one_input_in_other_shapes():
    text = """g (float[6] x) => (float y) {
        flat = Constant<value_ints = [6]>()  p = Reshape(a, flat)  q = Reshape(b, flat)
        s = Add(p, q)  m = Mul(s, x)  y = ReduceSum<keepdims = 0>(m) }"""
    x, made = normal(6), trainer(parse(text, a=normal(2, 3), b=normal(3, 2)), "y", train="?")
    for _ in range(2):
        x = x + 1
        assert_same(made.gradients({"x": x}), {"a": x.reshape(2, 3), "b": x.reshape(3, 2)})
