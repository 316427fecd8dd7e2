"""The order of nodes and recomputation, judged by counting the tensors that are alive."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from gradient_builders.core import DataType, Spec, nested, ones_like, op, placeholder
from ortgrad.autodiff.reverse import differentiate
from ortgrad.compiler.checkpointing import recomputing
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.schedule import schedule
from ortgrad.compiler.simplify import simplifier
from ortgrad.graph.graph import Graph
from ortgrad.graph.write import to_ir
from tests.oracle import assert_close, finite_differences, session

ROWS, WIDTH = 256, 4


def step(layers, between=lambda h: h):
    """The loss and the gradients of an MLP whose activations are much larger than its weights."""
    inputs = {"x": placeholder(Spec(DataType.FLOAT, (ROWS, WIDTH)))}
    weights = {f"w{i}": placeholder(Spec(DataType.FLOAT, (WIDTH, WIDTH))) for i in range(layers)}
    h = inputs["x"]
    for w in weights.values():
        h = between(op.Tanh(op.Gemm(h, w)))
    loss = h.mean()
    derivative = differentiate([loss], [ones_like(loss)], list(weights.values()))
    outputs = {"loss": derivative.forward[loss]}
    outputs |= {f"{name}_grad": g for name, g in zip(weights, derivative.grads, strict=True)}
    return Graph(inputs | weights, outputs).rewritten(simplifier(CompileOptions()))


def recomputed(graph, only=None):
    loss, *gradients = graph.outputs.values()
    outputs = [loss, *recomputing([loss], gradients, only)]
    return replace(graph, outputs=dict(zip(graph.outputs, outputs, strict=True)))


def peak_activations(graph):
    order = schedule(graph.outputs.values())
    unread = Counter(x for node in order for x in node.operands)
    alive, peak = set(), 0
    for node in order:
        assert all(x is None or x.node is None or x in alive for x in node.operands)
        alive.update(node.outputs)
        peak = max(peak, sum(y.spec.shape == (ROWS, WIDTH) for y in alive))
        unread.subtract(node.operands)
        alive = {y for y in alive if unread[y]}
    return peak


def count(graph, op_type):
    return sum(node.op_type == op_type for node in nested(graph.nodes))


def test_one_activation_per_layer_is_alive_and_a_few_more():
    assert peak_activations(step(16)) <= 16 + 3


def test_recomputation_keeps_about_the_square_root_and_runs_forward_once_more():
    graph = recomputed(step(36))
    assert peak_activations(graph) <= 2 * 6 + 3
    assert count(graph, "Tanh") < 2 * 36


def test_only_the_named_nodes_run_again():
    graph = step(9)
    cheap = recomputed(graph, {node for node in graph.nodes if node.op_type == "Tanh"})
    assert count(cheap, "Gemm") == count(graph, "Gemm")
    assert count(cheap, "Tanh") > count(graph, "Tanh")


def test_random_numbers_are_not_drawn_again():
    graph = step(9, lambda h: h * op.RandomUniform(shape=[ROWS, WIDTH]) * op.Dropout(h, 0.5, True))
    for random in ("RandomUniform", "Dropout"):
        assert count(recomputed(graph), random) == 9


@pytest.mark.parametrize("layers", [1, 2, 9])
def test_recomputed_gradients_are_right(layers):
    graph = recomputed(step(layers))
    rng = np.random.default_rng(0)
    feed = {n: rng.normal(0, 0.5, x.shape).astype(np.float32) for n, x in graph.inputs.items()}
    run = session(ir.to_proto(to_ir(graph, schedule(graph.outputs.values()))), optimize=False)
    for name in ("w0", f"w{layers - 1}"):
        expected = finite_differences(run, feed, {"loss": np.array(1000.0)}, name)
        assert_close(1000 * run(feed)[f"{name}_grad"], expected, 5e-4)
