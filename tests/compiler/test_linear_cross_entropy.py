"""The last linear layer with its loss, against the two apart."""

import numpy as np
import pytest

import ortgrad
from gradient_builders.core import constant, op
from gradient_builders.core.schemas import MICROSOFT
from ortgrad import OrtgradError
from ortgrad.losses import CrossEntropy
from tests.compiler.native import (
    RNG,
    assert_equals_portable,
    assert_gradients_equal_portable,
    floats,
    functions_run,
    loaded,
    traced,
    watching,
    with_gradients,
)
from tests.graphs import parse
from tests.oracle import ON_OLDEST_RUNTIME

CLASSES, SIZE = 1777, 37
KERNELS = {"linear_cross_entropy"}
LAYERS = {
    "bias first": lambda x, w, b: b + x @ w,
    "tied": lambda x, w, b: x @ op.Transpose(w.T * 1.5),
    "gemm": lambda x, w, b: op.Gemm(op.Flatten(x, axis=-1), w.T, b, transB=1).reshape(
        [*x.sizes[:2], CLASSES]
    ),
}


def loss_of(layer, **options):
    return lambda x, w, b, labels: CrossEntropy(axis=-1, **options)(layer(x, w, b), labels)


def operands(length, ignored=0.3):
    labels = np.where(
        RNG.random((3, length)) < ignored, -100, RNG.integers(CLASSES, size=(3, length))
    )
    return [floats(3, length, SIZE), floats(SIZE, CLASSES), floats(CLASSES), labels, floats()]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("length", [2, 333])
def test_each_form_is_recognised(name, length):
    wrt = [0, 1] if name == "tied" else [0, 1, 2]
    assert_gradients_equal_portable(loss_of(LAYERS[name]), operands(length), wrt, KERNELS)


SCALED = {
    "scaled": lambda z: 0.3 * z / 0.7,
    "capped": lambda z: op.Tanh(z / 8) * 8,
    "capped, and so cold that exponentials underflow": lambda z: op.Tanh(z / 8) * 8 / 0.125,
}


@pytest.mark.parametrize("name", SCALED)
def test_scaled_and_capped_logits(name):
    loss = loss_of(lambda x, w, b: SCALED[name](x @ w + b))
    assert_gradients_equal_portable(loss, operands(30), range(3), KERNELS)


@pytest.mark.parametrize("wrt", [[0], [1], [2]])
def test_only_the_wanted_gradients_are_computed(wrt):
    loss = loss_of(LAYERS["bias first"], weight=RNG.random(CLASSES))
    assert_gradients_equal_portable(loss, operands(50, 0), wrt, KERNELS)


@pytest.mark.parametrize("length", [0, 4])
def test_without_a_label_all_is_zero(length):
    arrays = operands(length, ignored=1)
    shapes = [(3, "n", SIZE), (SIZE, CLASSES), (CLASSES,), (3, "n"), ()]
    graph, feeds = traced(
        with_gradients(loss_of(LAYERS["bias first"]), range(3)), *arrays, shapes=shapes
    )
    for found, like in zip(loaded(graph)[0](feeds), [arrays[-1], *arrays[:3]], strict=True):
        np.testing.assert_array_equal(found, np.zeros_like(like), strict=True)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite(odd):
    """Classes with -infinity are ruled out, and do no harm."""
    arrays = operands(5, 0)
    arrays[2][:400], arrays[3] = odd, np.maximum(arrays[3], 400)
    assert_gradients_equal_portable(loss_of(LAYERS["bias first"]), arrays, range(3), KERNELS)


def adapted(layer):
    def loss(x, down, up, labels):
        return CrossEntropy(axis=-1)(layer(x) + (x @ down * 0.5) @ up, labels)

    return loss


def adapter_operands(length, ignored=0.3):
    x, _, _, labels, dy = operands(length, ignored)
    return [x, floats(SIZE, 5), floats(5, CLASSES) / 4, labels, dy]


@pytest.mark.parametrize("wrt", [[0, 1, 2], [2]])
@pytest.mark.parametrize("name", LAYERS)
def test_an_adapter_is_a_second_term(name, wrt):
    w, b = constant(floats(SIZE, CLASSES)), constant(floats(CLASSES))
    loss = adapted(lambda x: LAYERS[name](x, w, b))
    assert_gradients_equal_portable(loss, adapter_operands(333), wrt, KERNELS)


def test_the_deepest_sum_has_enough_scratch():
    def layer(x, w, b):
        parts = [x @ (w * (i / 28)) for i in range(8)]
        while len(parts) > 1:
            parts = [a + b for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    assert_gradients_equal_portable(loss_of(layer), operands(9), [0, 1], KERNELS)


def test_a_term_that_is_broadcast_is_left_alone():
    loss = loss_of(lambda x, w, b: x @ w + x.mean(1, keepdims=True) @ w)
    assert_gradients_equal_portable(loss, operands(4), [0, 1], ())


def packed(bits, zeros):
    """A quantized layer whose last block is not full."""
    blocks = -(-SIZE // 16)
    levels = RNG.integers(256, size=(CLASSES, blocks, 2 * bits), dtype=np.uint8)
    points = {
        "none": [],
        "floats": [floats(CLASSES, blocks) + 2 ** (bits - 1)],
        "packed": [RNG.integers(256, size=(CLASSES, -(-blocks * bits // 8)), dtype=np.uint8)],
    }[zeros]
    attrs = {"K": SIZE, "N": CLASSES, "bits": bits, "block_size": 16, "domain": MICROSOFT}
    scales = floats(CLASSES, blocks) / 2**bits
    return scales, lambda x, s: op.MatMulNBits(
        x, constant(levels), s, *map(constant, points), **attrs
    )


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, "none"), (4, "floats"), (4, "packed"), (8, "packed")]
)
def test_a_quantized_layer_is_never_unpacked_whole(bits, zeros):
    if ON_OLDEST_RUNTIME and bits != 4:
        pytest.skip("this runtime's MatMulNBits, which is the oracle, has only 4 bits")
    scales, layer = packed(bits, zeros)
    loss = adapted(lambda x: layer(x, constant(scales)))
    assert_gradients_equal_portable(loss, adapter_operands(120), range(3), KERNELS)


def test_nor_is_it_without_a_gradient():
    scales, layer = packed(4, "none")
    x, _, _, labels, _ = operands(20)
    graph, feeds = traced(
        lambda x, y: CrossEntropy(axis=-1)(layer(x, constant(scales)), y), x, labels
    )
    assert functions_run(assert_equals_portable(graph, feeds)) == {"linear_cross_entropy"}


def test_scales_that_train_get_their_gradient():
    scales, layer = packed(4, "none")
    x, _, _, labels, dy = operands(20)
    loss = lambda x, s, labels: CrossEntropy(axis=-1)(layer(x, s), labels)  # noqa: E731
    assert_gradients_equal_portable(loss, [x, scales, labels, dy], [0, 1], KERNELS)


def test_logits_that_are_read_again_are_left_alone():
    loss = loss_of(LAYERS["bias first"], label_smoothing=0.1)
    assert_gradients_equal_portable(loss, operands(4), range(3), ())


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_outside_the_classes_is_refused(label):
    graph, feeds = traced(with_gradients(loss_of(LAYERS["bias first"]), [0]), *operands(4))
    feeds["x3"][1, 1] = label
    with pytest.raises(OrtgradError, match="not one of the classes"):
        loaded(graph)[0](feeds)


def holds_logits(nodes):
    """Whether a node computes a tensor with a number for each row and class."""
    shapes = (y.spec.shape or () for node in nodes for y in node.outputs)
    return any(len(s) > 1 and s[-1] == CLASSES and not isinstance(s[-2], int) for s in shapes)


def picked(logits, labels):
    return op.GatherElements(op.LogSoftmax(logits, axis=-1), labels.unsqueeze(-1), axis=-1)


PER_TOKEN = {
    "plain": picked,
    "shifted by a slice": lambda logits, labels: picked(logits[:, :-1], labels[:, 1:]),
    "fewer labels than rows": lambda logits, labels: picked(logits, labels[:, 1:]),
    "negative labels": lambda logits, labels: picked(logits, (labels - CLASSES).astype("int32")),
    "sizes are read": lambda logits, labels: (
        picked(logits, labels.reshape(logits.sizes[:-1])) * (op.Size(logits) > 0).astype("float32")
    ),
}


@pytest.mark.parametrize("spelling", PER_TOKEN)
@pytest.mark.parametrize("name", ["bias first", "gemm"])
def test_a_preference_loss_in_plain_operators(name, spelling):
    def loss(x, w, b, labels, mask):
        log_p = PER_TOKEN[spelling](LAYERS[name](x, w, b), labels).squeeze(-1)
        scores = (log_p * mask.slice(1, 0, log_p.size(1))).sum(1) / 1000
        return op.Softplus(scores[1:] - scores[:1]).sum()

    *arrays, dy = operands(200, ignored=0)
    mask = (RNG.random((3, 200)) < 0.7).astype(np.float32)
    shapes = [(3, "n", SIZE), (SIZE, CLASSES), (CLASSES,), (3, "n"), (3, "n"), ()]
    nodes = assert_gradients_equal_portable(loss, [*arrays, mask, dy], range(3), KERNELS, shapes)
    assert not holds_logits(nodes)


def test_a_slice_of_the_classes_is_left_alone():
    def loss(x, w, b, labels):
        return picked((x @ w)[..., ::-1], labels).sum()

    assert_gradients_equal_portable(loss, operands(4, ignored=0), [0, 1], ())


@pytest.mark.parametrize("wrt", [[], [0]], ids=["evaluating", "training"])
def test_the_accuracy_takes_the_first_of_equal_logits(wrt):
    def hits(x, w, labels):
        objective = CrossEntropy(axis=-1).objective(x @ w, labels)
        return objective.metrics["accuracy"][0] + 0 * objective.loss

    # Small integers, so that the logits are exact, and tie within blocks of classes and across.
    x, w = (RNG.integers(-1, 2, shape).astype(np.float32) for shape in [(600, 4), (4, CLASSES)])
    labels = np.where(RNG.random(600) < 0.3, -100, (x @ w).argmax(1))
    shapes = [("n", 4), w.shape, ("n",), ()]
    graph, feeds = traced(with_gradients(hits, wrt), x, w, labels, floats(), shapes=shapes)
    run, nodes = loaded(graph)
    assert run(feeds)[0] == (labels >= 0).sum()
    assert functions_run(nodes) == KERNELS and not holds_logits(nodes)


def test_a_language_models_step_computes_no_logits():
    """The loss reads their shape, which no other node has measured."""
    model = parse(
        f"""g (int64[N, T] input_ids) => (float[N, T, {CLASSES}] logits) {{
            embedded = Gather(table, input_ids)  hidden = Tanh(embedded)
            logits = MatMul(hidden, head) }}""",
        table=floats(CLASSES, SIZE),
        head=floats(SIZE, CLASSES),
    )
    ids = RNG.integers(CLASSES, size=(2, 8))
    options = {"lora": ortgrad.LoRA(4, targets="head"), "kernels": "native", "device": "cpu"}
    with watching() as nodes, ortgrad.Trainer(model, "causal_lm", **options) as trainer:
        trainer.step({"input_ids": ids, "target": ids})
    assert functions_run(nodes) == KERNELS and not holds_logits(nodes)
