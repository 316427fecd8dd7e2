"""GroupQueryAttention's windowed cache and head norms, against the runtime's own kernel."""

import numpy as np
import pytest

import ortgrad
from ortgrad.graph.normalize import load
from tests.evaluation import built
from tests.graphs import normal, operators, parse
from tests.oracle import ON_OLDEST_RUNTIME, session

pytestmark = pytest.mark.skipif(ON_OLDEST_RUNTIME, reason="It lacks these options.")

WINDOW = 3
ATTENTION = "com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1"


def model(text, **weights):
    result = parse(text, **weights)
    result.opset_import.add(domain="com.microsoft", version=1)
    return result


def decoder(windowed):
    cache = "float[n,1,c,8]"
    return model(
        f"""m (float[n,t,32] x, {cache} keys, {cache} values, int32[n] last, int32 total)
            => (float[n,t,16] y, float[n,1,?,8] k, float[n,1,?,8] v) {{
            y, k, v = {ATTENTION}, local_window_size = {WINDOW}, sliding_window_cache = {windowed}>(
                x, "", "", keys, values, last, total)
        }}"""
    )


def lowered(source):
    graph = load(source)
    result = built(graph, graph.outputs)
    assert "GroupQueryAttention" not in operators(result)
    return result


def decoded(source, capacity, prompts, steps):
    """The outputs of each step, for right-padded prompts of these lengths."""
    run, lengths = session(source, False), np.int32(prompts)
    k = v = np.zeros((len(prompts), 1, capacity, 8), np.float32)
    x = normal(len(prompts), max(prompts) + sum(steps), 32)
    for number, part in enumerate(np.split(x, np.cumsum([max(prompts), *steps[:-1]]), 1)):
        lengths = lengths + part.shape[1] * bool(number)
        sizes = {"last": lengths - 1, "total": np.array(lengths.max())}
        y, k, v = run({"x": part, "keys": k, "values": v, **sizes}).values()
        yield y[:, : min(prompts)] if not number else y, k, lengths


@pytest.mark.parametrize("capacity", [0, 3, 5, 20])
@pytest.mark.parametrize(("prompts", "steps"), [([7, 2], [1] * 6), ([2], [1, 4, 1, 2])])
def test_a_windowed_cache_gives_the_results_of_a_whole_one(capacity, prompts, steps):
    ours = decoded(lowered(decoder(1)), capacity, prompts, steps)
    theirs = decoded(decoder(0), 0, prompts, steps)
    for (y, cache, lengths), (expected, whole, _) in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(y, expected, atol=1e-5)
        for row, length in enumerate(lengths):  # the layout that the operator's description gives
            room = max(capacity, WINDOW)
            at_once = room - WINDOW + 1
            evicted = at_once * int(np.ceil(max(length - room, 0) / at_once))
            kept = whole[row, :, evicted:length]
            np.testing.assert_array_equal(cache[row, :, : length - evicted], kept)


def test_head_norms_equal_norms_before_the_node():
    weights = {"q_weight": 1 + normal(8), "k_weight": 2 - normal(8)}
    start = "m (float[1,4,16] q, float[1,4,8] k, int32[1] last, int32 total) => (float[1,4,16] y)"
    fused = f"""y, present_k, present_v = {ATTENTION}, qk_norm_epsilon = 0.5, k_norm_epsilon = 0.1>(
        q, k, k, "", "", last, total, "", "", "", "", "", "", "", q_weight, k_weight)"""
    apart = f"""heads = Constant<value_ints = [1, 8, 8]>()
        flat = Constant<value_ints = [1, 4, 16]>()
        split = Reshape(q, heads)
        normalized = SimplifiedLayerNormalization<epsilon = 0.5>(split, q_weight)
        queries = Reshape(normalized, flat)
        keys = SimplifiedLayerNormalization<epsilon = 0.1>(k, k_weight)
        y, present_k, present_v = {ATTENTION}>(queries, keys, k, "", "", last, total)"""
    fused, apart = (model(f"{start} {{ {body} }}", **weights) for body in (fused, apart))
    feed = {"q": normal(1, 4, 16), "k": normal(1, 4, 8), "last": np.int32([3])}
    feed["total"] = np.array(4, np.int32)
    expected = session(apart, False)(feed)["y"]
    np.testing.assert_allclose(session(lowered(fused), False)(feed)["y"], expected, atol=1e-5)
    assert ortgrad.check_gradients(fused, inputs=feed, wrt=["q", "k", *weights])
