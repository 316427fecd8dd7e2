"""The benchmark's LoRA row, at a small size."""

import numpy as np
import onnx
import pytest

from scripts.benchmark.engines import ENGINES
from scripts.benchmark.workloads import llama_with_lora

pytestmark = pytest.mark.slow

SMALL = llama_with_lora(
    "A small Llama",
    length=12,
    rank=4,
    vocab_size=53,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)


def test_both_sides_train_the_same_adapters():
    batch, falls = SMALL.batches()[0], {}
    for name in ("portable", "eager"):
        engine = ENGINES[name](SMALL, "cpu")
        engine.prepare()
        engine.start(SMALL.architecture.export())
        first, *later = (engine.step(batch) for _ in range(9))
        falls[name] = first, first - later[-1]
        # The inputs and outputs of q and o, of k and v, and of the three feed-forward layers.
        assert engine.count_weights() == 2 * 4 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 48))
    assert falls["portable"][0] == pytest.approx(falls["eager"][0], rel=1e-5)
    assert falls["portable"][1] == pytest.approx(falls["eager"][1], rel=0.02)


def test_a_skeleton_is_the_export_with_weights_of_zero():
    skeleton, export = map(onnx.load, (SMALL.architecture.skeleton(), SMALL.architecture.export()))
    assert skeleton.graph.node == export.graph.node
    for empty, full in zip(skeleton.graph.initializer, export.graph.initializer, strict=True):
        expected = np.zeros_like(onnx.numpy_helper.to_array(full))
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(empty), expected, strict=True)
