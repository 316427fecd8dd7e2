"""A decoder that was exported for generation trains with nothing in its cache."""

import numpy as np
import pytest

from ortgrad.model.edits import load_edited
from tests.evaluation import built, predict
from tests.graphs import normal, operators, parse

CACHE = '"past_key_values.0.key"'
JOINED = f"k = Concat<axis = 1>({CACHE}, x) y = MatMul(k, w)"
BRANCHED = f"""y = If<then_branch = a () => (float[n,?,4] p) {{ p = Neg({CACHE}) }},
    else_branch = b () => (float[n,?,4] q) {{ q = MatMul(x, w) }}>(use_cache_branch)"""


@pytest.mark.parametrize(
    ("body", "switch"), [(JOINED, ""), (BRANCHED, ", bool[1] use_cache_branch")]
)
def test_the_cache_is_filled_in_and_the_export_keeps_it(body, switch):
    signature = f"m (float[n,t,4] x, float[n,past,4] {CACHE}{switch}) => (float[n,?,4] y)"
    source, x = parse(f"{signature} {{ {body} }}", w=normal(4, 4)), normal(2, 3, 4)
    edited = load_edited(source)
    model = built(edited.graph, edited.graph.outputs)
    assert list(edited.graph.inputs) == ["x"] and not {"If", "Concat"} & set(operators(model))
    np.testing.assert_allclose(predict(model, {"x": x}), x @ normal(4, 4), rtol=1e-5)
    assert len(edited.exported({}).graph.inputs) == len(source.graph.input)


def test_a_cache_of_fixed_length_stays_an_input():
    text = f"m (float[n,t,4] x, float[n,8,4] {CACHE}) => (float[n,?,4] y) {{ {JOINED} }}"
    assert len(load_edited(parse(text, w=normal(4, 4))).graph.inputs) == 2


@pytest.mark.parametrize("batch", ["n", 2])
def test_a_head_size_that_is_only_named_is_that_of_the_new_keys(batch):
    cache = f"float[{batch},2,past,kv_cache_dim]"
    model = parse(
        f"""m (float[{batch},t,32] x, {cache} {CACHE}, {cache} past_value_0, int32[{batch}] last,
            int32 total) => (float[{batch},t,32] y) {{
            q = MatMul(x, w)
            y, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
                q, x, x, {CACHE}, past_value_0, last, total)
        }}""",
        w=normal(32, 32),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    x = normal(2, 3, 32)
    graph = load_edited(model).graph

    feed = {"x": x, "last": np.int32([2, 2]), "total": np.array(3, np.int32)}
    found = predict(built(graph, graph.outputs), feed)
    assert "GatherElements" not in {node.op_type for node in graph.nodes}  # nothing joins the cache

    q, k = (a.reshape(2, 3, 2, 16) for a in (x.astype(float) @ normal(32, 32), x))
    weights = np.tril(np.exp(np.einsum("nqhd,nkhd->nhqk", q, k) / 4))
    expected = np.einsum("nhqk,nkhd->nqhd", weights / weights.sum(-1, keepdims=True), k)
    np.testing.assert_allclose(found, expected.reshape(x.shape), atol=1e-4)
