"""Every row of the table, against finite differences of its forward model."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import onnx
import pytest

import ortgrad
from gradient_builders.status import Status, statuses
from tests.gradient_builders.samples import all_samples
from tests.oldest import excused_if_the_forward_is_wrong
from tests.oracle import (
    TOLERANCE,
    assert_close,
    assert_gradients,
    is_float,
    random_seeds,
    reference_forward,
    session,
)

SAMPLES = all_samples()
HANDLED = {(e.domain, e.operator) for e in statuses() if e.status is not Status.UNSUPPORTED}


def declare_output_ranks(models, results):
    """A valid model does, and where axes come at run time nothing else can tell them."""
    for output in (output for model in models for output in model.graph.output):
        if isinstance(y := results[output.name], np.ndarray) and not output.HasField("type"):
            kind = onnx.helper.np_dtype_to_tensor_dtype(y.dtype)
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, [None] * y.ndim))


def with_later_rows_slow(names):
    """The quick subset has the first row of each operator."""
    return [pytest.param(n, marks=() if n.endswith("-0") else pytest.mark.slow) for n in names]


@pytest.mark.parametrize("name", with_later_rows_slow(SAMPLES))
def test_sample(name, device):
    sample = SAMPLES[name]
    models = [sample.model(), sample.model(dynamic=True)]
    if (opset := models[0].opset_import[0].version) > onnx.defs.onnx_opset_version():
        pytest.skip(f"onnx {onnx.__version__} does not know opset {opset}")
    forward = reference_forward(models[0]) if sample.reference else session(models[0], False)
    declare_output_ranks(models, forward(sample.feed()))
    excuse = excused_if_the_forward_is_wrong(models[0], sample.feed(), device)
    with nullcontext() if sample.reference else excuse:
        assert_gradients(models, sample.feed(), order=sample.order, forward=forward, device=device)


@cache
def for_each_target(name):
    model = SAMPLES[name].model(dynamic=True)
    wrt = [name for name, x in SAMPLES[name].feed().items() if is_float(x)]
    return [ortgrad.gradient_graph(model, wrt=wrt, target=target) for target in ("cpu", "cuda")]


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_rules_emit_only_operators_that_have_rules(name):
    own = operators(SAMPLES[name].model().graph)
    for built in for_each_target(name):
        assert operators(built.model.graph) - own <= HANDLED


def operators(graph):
    subgraphs = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return {(node.domain, node.op_type) for node in graph.node}.union(*map(operators, subgraphs))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_the_forms_chosen_for_cuda_give_the_same_gradients(name):
    """They are ordinary graphs, so the CPU can run them."""
    sample = SAMPLES[name]
    model, feed = sample.model(), sample.feed()
    cpu, cuda = for_each_target(name)
    if cpu.model != cuda.model:
        forward = reference_forward(model) if sample.reference else session(model)
        seeds = random_seeds(forward(feed), np.random.default_rng(0))
        feed |= {cpu.seeds[name]: seed for name, seed in seeds.items()}
        expected, actual = (session(built.model)(feed) for built in (cpu, cuda))
        for name in cpu.grads.values():
            assert_close(actual[name], expected[name], TOLERANCE[np.float32], name)
