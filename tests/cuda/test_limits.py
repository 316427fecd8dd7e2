"""Sizes at which CUDA's kernels give up, and operators that a wheel has no kernel for."""

import numpy as np
import onnxruntime as ort
import pytest

import ortgrad
from ortgrad import OrtgradError
from tests.cuda.exports import NETWORKS, path_of
from tests.cuda.observe import trace
from tests.runtime.graphs import parse
from tests.trainer.common import DATA, rows, trainer

MANY = 65_536
STATISTICS = dict.fromkeys("sbmv", np.ones(2, np.float32))
W = np.ones((3, 2), np.float32)


def pulled_back(model, x):
    outputs, backward = ortgrad.Function(model, device="cuda", threads=1).vjp({"x": x})
    return outputs["y"], backward(outputs)


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("y = Gemm(x, w, b)", (0, 2)),
        ("h = MatMul(x, w) y = Add(h, b)", (0, 2)),
        ("h = Gemm(x, w, b) y = ReduceSum<keepdims=0>(h)", ()),
        ("h = Gemm(x, w, b) a = Constant<value_ints=[0]>() y = ReduceL1<keepdims=0>(h, a)", (2,)),
    ],
)
def test_a_sum_over_an_empty_axis_is_zero(nodes, shape):
    model = parse(f"(float[N,3] x) => (y) {{ {nodes} }}", w=W, b=W[0])
    x = np.ones((0, 3), np.float32)
    if ort.__version__.startswith("1.26"):  # no form of its reductions takes one
        with pytest.raises(OrtgradError, match="dim with value of 0"):
            pulled_back(model, x)
        return
    y, gradients = pulled_back(model, x)
    assert (y.shape, gradients["b"].tolist()) == (shape, [0, 0])


def test_the_form_that_allows_it_does_not_copy_a_gradient():
    made = trainer(device="cuda")
    made.step(rows(DATA, 0, 8))
    with trace() as seen:
        made._engine.compute(rows(DATA, 0, 8))
    assert not {weight.nbytes for weight in made.parameters.values()} & {*seen.copy}


@pytest.mark.parametrize("training", [0, 1])
@pytest.mark.parametrize(("batch", "row"), [("N", [2]), (MANY, [2]), ("N", [2, 3, 1])])
def test_batch_norm_takes_any_number_of_rows(batch, row, training):
    shape, results = ",".join(map(str, [batch, *row])), "y, p, q" if training else "y"
    text = f"""(float[{shape}] x) => (float[{shape}] y) {{
        {results} = BatchNormalization<training_mode={training}>(x, s, b, m, v) }}"""
    x = np.zeros((MANY, *row), np.float32)
    made = trainer(parse(text, **STATISTICS), "mse", device="cuda")
    made.step({"x": x, "target": x})
    assert made.predict({"x": x})["y"].shape == x.shape


@pytest.mark.parametrize("operator", ["ReduceMax", "ReduceMin"])
def test_pooling_by_an_extremum_stays_on_the_device(operator):
    text = f"""(float[N,T,3] x) => (float[N,2] y) {{
        h = MatMul(x, w) a = Constant<value_ints=[1]>() y = {operator}<keepdims=0>(h, a) }}"""
    made = trainer(parse(text, w=W), device="cuda", cuda_graph=True)
    with trace() as seen:
        made.step({"x": np.ones((2, 5, 3), np.float32), "target": np.zeros(2, np.int64)})
    assert seen.replay


def test_a_transformer_has_no_kernel_whose_grid_outgrows_the_limit():
    inputs = NETWORKS["bert-dynamo"][0].inputs(MANY, 2)
    with trainer(path_of("bert-dynamo"), device="cuda") as made:
        made.step({**inputs, "target": np.zeros(MANY, np.int64)})
        assert len(made.predict(inputs)["logits"]) == MANY
