"""Rotary embeddings on CUDA against their spelled-out form: emulated, or with --device."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import DataType, op, targets
from gradient_builders.patterns import rotary as patterns
from models.zoo import ARCHITECTURES
from ortgrad import Trainer
from ortgrad.autodiff.prepare import Scope
from ortgrad.autodiff.reverse import differentiate
from tests.compiler.native import assert_close, floats, loaded, traced
from tests.compiler.test_cuda_kernels import cuda  # noqa: F401 (a fixture)
from tests.compiler.test_cuda_last_layer import compiled_with, rounded

pytestmark = pytest.mark.slow

HEADS, TABLE = ("batch", "length", 3, 16), (1, 1, "length", 16)


def rotary(x, cos, sin, first=(0, 8), second=(8, 16)):
    swapped = op.Concat(-x.slice(x.rank - 1, *second), x.slice(x.rank - 1, *first), axis=-1)
    return x * cos + swapped * sin


def between_transposes(x, cos, sin, **slices):
    return rotary(x.swapaxes(1, 2), cos, sin, **slices).swapaxes(1, 2)


def both_passes(function, wrt, has_kernels):
    def both(*inputs):
        *inputs, dy = inputs
        y, rules = (
            function(*inputs),
            RuleBook(target=replace(targets.CUDA, has_kernels=has_kernels)),
        )
        found = differentiate([y], [dy.assume(y.shape)], [inputs[i] for i in wrt], Scope(rules))
        return [found.forward[y], *found.grads]

    return both


def compared(function, shapes, wrt=(0,), batch=2):
    """The two halves of a table differ, unlike a model's, so that a mix-up of them shows."""
    shapes, sizes = [*shapes, shapes[0]], {"batch": batch, "length": 5}
    arrays = [floats(*(sizes.get(n, n) for n in shape)) for shape in shapes]
    graph, feeds = traced(both_passes(function, wrt, True), *arrays, shapes=shapes)
    plain, _ = traced(both_passes(function, wrt, False), *arrays, shapes=shapes)
    run, nodes = loaded(graph)
    assert_close(run(feeds), loaded(plain, "portable")[0](feeds), 1e-6)
    return nodes


def copies_of_heads(nodes):
    copying = (n for n in nodes if n.op_type in ("Transpose", "Concat", "Split", "Expand"))
    return [node for node in copying if 3 in node.outputs[0].shape[1:]]


@pytest.mark.parametrize("batch", [2, 0])
def test_neither_pass_copies_the_heads(batch):
    assert not copies_of_heads(compared(between_transposes, [HEADS, TABLE, TABLE], batch=batch))


@pytest.mark.parametrize("table", [("batch", "length", 1, 16), (3, 16), (16,)])
def test_tables_of_any_broadcast_get_their_gradients(table):
    compared(rotary, [HEADS, table, table], wrt=(0, 1, 2))


@pytest.mark.parametrize(
    "slices",
    [
        {"first": (8, 16), "second": (0, 8)},
        {"first": (0, 16, 2), "second": (1, 16, 2)},
        {"first": (0, 4), "second": (4, 16)},
    ],
)
def test_other_rearrangements_are_left_alone(slices):
    nodes = compared(lambda *xs: between_transposes(*xs, **slices), [HEADS, TABLE, TABLE])
    assert copies_of_heads(nodes)


def test_half_precision_heads_are_read_in_place():
    def projected(x, w, cos, sin):
        return between_transposes((x @ w).reshape([2, 5, 3, 16]), cos, sin)

    half = DataType.FLOAT16
    arrays = [rounded(floats(*shape), half) for shape in ((2, 5, 8), (8, 48), (5, 16), (5, 16))]
    graph, feeds = traced(projected, *arrays)
    with compiled_with(half=half):
        run, nodes = loaded(graph)
    assert_close(run(feeds), loaded(graph, "portable")[0](feeds), 2**-10)
    wide = (y for node in nodes for y in node.outputs if y.dtype == DataType.FLOAT)
    sizes = [np.prod(y.shape) for y in wide if y.node.op_type != "Reshape"]
    assert sizes.count(2 * 5 * 48) == 1 and 2 * 5 * 24 not in sizes


def test_a_decoder_s_rotation_is_found_and_works_for_each_example(device):
    architecture = ARCHITECTURES["llama"]
    path, inputs = architecture.export("dynamo"), architecture.inputs(2, 5)
    batch, options = {**inputs, "target": inputs["input_ids"]}, {"train": "*layers.0.*"}
    with mock.patch.object(patterns, "_rotate", wraps=patterns._rotate) as rotate:
        native = Trainer(path, "causal_lm", device=device, tf32=False, kernels="native", **options)
        found = native.per_example_gradients(batch)
    assert rotate.called
    portable = Trainer(path, "causal_lm", device="cpu", kernels="portable", **options)
    expected = portable.per_example_gradients(batch)
    assert_close([found[name] for name in expected], expected.values(), 1e-4)
