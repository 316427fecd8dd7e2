"""Rules on empty tensors, on inputs of unknown rank, and under broadcasts that come at run time."""

import numpy as np
import onnx
import pytest

import ortgrad
from tests.gradient_builders.sample import Fixed, Sample, floats, positive
from tests.oldest import needs_empty_kernels
from tests.oracle import assert_gradients, finite_differences, is_float, random_seeds, session

X = floats(2, 3, 2)


def rows(x):
    """Operators that need to know neither the rank of their first input nor its first size."""
    w, index = Fixed(floats(2)), np.zeros(x.shape, np.int64)
    return [
        *(Sample(name, x) for name in "Relu Gelu Softmax LogSoftmax Transpose Trilu".split()),
        *(Sample(name, x, Fixed(floats(3, 1) / 2)) for name in "Add Mul Div Max PRelu".split()),
        *(
            Sample(f"Reduce{name}", x, [axis], keepdims=0)
            for name in "Sum Mean Max Prod L2 LogSumExp".split()
            for axis in (0, 2)
        ),
        Sample("MatMul", x, Fixed(floats(2, 4))),
        Sample("LayerNormalization", x, w, w),
        Sample("LpNormalization", x),
        Sample("Reshape", x, [-1, 2]),
        Sample("Expand", x, [2, 1, 1, 1]),
        Sample("Concat", x, x, axis=1),
        Sample("Split", x, [1, 2], axis=1, outputs=2),
        Sample("Tile", x, [1, 2, 1]),
        Sample("Slice", x, [1], [3], [1]),
        Sample("Slice", x, [-1], [-9], [1], [-2]),
        Sample("Gather", x, [2, 0, 2], axis=1),
        Sample("GatherElements", x, index, axis=1),
        Sample("ScatterElements", x, index, x, axis=1, reduction="add"),
        Sample("Pad", x, [1, 2], None, [1]),
        Sample("Pad", x, [1, 2], None, [1], mode="edge"),
        Sample("CumSum", x, 1),
        Sample("TopK", x, [2], axis=1, outputs=2),
    ]


def rows_with_rank(x):
    channel = Fixed(positive(3))
    return [
        Sample("BatchNormalization", x, *[channel] * 4),
        Sample("Einsum", x, Fixed(floats(2, 2)), equation="bij,jk->bik"),
        Sample("MatMul", Fixed(floats(2, 3)), x),
        Sample("Gemm", x[:, 0], Fixed(floats(2, 3)), channel),
        Sample("Gather", Fixed(floats(4, 2)), np.zeros(x.shape[:2], np.int64)),
        Sample("GatherND", Fixed(floats(4, 2)), np.zeros((len(x), 1), np.int64)),
        Sample("ScatterND", Fixed(floats(4, 2)), np.zeros((len(x), 1), np.int64), x[:, 0]),
        Sample(
            "NegativeLogLikelihoodLoss", x[..., 0], np.zeros(len(x), np.int64), reduction="none"
        ),
    ]


def check(model, feed):
    """As `assert_gradients`, for models whose missing ranks ONNX's checker would refuse."""
    forward = session(model)
    seeds = random_seeds(forward(feed), np.random.default_rng(0))
    wrt = [name for name, x in feed.items() if is_float(x)]
    built = ortgrad.gradient_graph(model, list(seeds), wrt)
    results = session(built.model)(feed | {built.seeds[name]: seeds[name] for name in seeds})
    for name in wrt:
        expected = finite_differences(forward, feed, seeds, name).astype(np.float32)
        np.testing.assert_allclose(results[built.grads[name]], expected, 1e-3, 1e-3, strict=True)


@pytest.mark.parametrize("sample", rows(X), ids=lambda sample: sample.name)
def test_unknown_rank(sample):
    model = sample.model()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    check(model, sample.feed())


@pytest.mark.parametrize("sample", rows(X[:0]) + rows_with_rank(X[:0]), ids=lambda s: s.name)
def test_empty_batch(sample):
    if sample.name in ("Einsum", "Gemm", "MatMul", "TopK"):
        needs_empty_kernels()
    check(sample.model(dynamic=True), sample.feed())


def test_a_rule_that_needs_the_rank_says_how_to_give_it():
    model = Sample("Einsum", X, equation="...i->i").model()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(ortgrad.OrtgradError, match="input_shapes"):
        ortgrad.gradient_graph(model, wrt="in0")


@pytest.mark.parametrize("sizes", [(1, 3), (3, 1), (3, 3), (1, 1)])
@pytest.mark.parametrize(
    "node", ["Mul (a, b)", "MatMul (a, b)", 'Einsum <equation = "nij,njk->nik"> (a, b)']
)
def test_sizes_with_different_names_may_broadcast(node, sizes):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        g (float[N, 2, 2] a, float[K, 2, 2] b) => (float[?, 2, 2] y) {{ y = {node} }}""")
    assert_gradients(model, {"a": floats(sizes[0], 2, 2), "b": floats(sizes[1], 2, 2, salt=1)})


@pytest.mark.parametrize(("a", "b"), [((0, 2, 3), (0, 3, 2)), ((2, 3), (0, 3, 2)), ((0, 3), (3,))])
def test_empty_products_in_float64(a, b):
    sample = Sample("MatMul", floats(*a), floats(*b))
    assert_gradients(sample.model(True, np.float64), sample.feed(np.float64))
