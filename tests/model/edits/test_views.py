"""A decoder's views read the trainer's own weights: with its KV cache, and without adapters."""

from functools import partial
from itertools import pairwise

import numpy as np
import onnx
import pytest

from gradient_builders.core import constant
from ortgrad import LoRA, optim
from ortgrad.model.edits import Edits, load_edited
from tests.evaluation import built, predict
from tests.graphs import normal, parse
from tests.trainer.common import plain_session, trainer

IDS = np.random.default_rng(0).integers(11, size=(2, 5))
KEYS, VALUES = "past_key_0", "past_value_0"
EMPTY = dict.fromkeys([KEYS, VALUES], np.zeros((2, 1, 0, 16), np.float32))

PROJECTED = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
# One head, with a causal mask that starts after the cache.
DECOMPOSED = f"""{PROJECTED}
    heads = Constant<value_ints = [1]>() end = Constant<value_ints = [3]>()
    q4 = Unsqueeze(q, heads) k4 = Unsqueeze(k, heads) v4 = Unsqueeze(v, heads)
    all_k = Concat<axis = 2>({KEYS}, k4) all_v = Concat<axis = 2>({VALUES}, v4)
    turned = Transpose<perm = [0, 1, 3, 2]>(all_k) scores = MatMul(q4, turned) e = Exp(scores)
    sizes = Shape<start = 2, end = 3>({KEYS}) before = Squeeze(sizes)
    seen = Trilu<upper = 0>(e, before) sums = ReduceSum(seen, end) p = Div(seen, sums)
    mixed = MatMul(p, all_v) y = Squeeze(mixed, heads)"""
# As onnxruntime-genai's builder writes it.
FUSED = f"""{PROJECTED}
    a, keys, values = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
        q, k, v, {KEYS}, {VALUES}, last, total)"""
# As Optimum merges a decoder's two files, with each layer in both branches.
BRANCH = f"g () => (float[n,t,16] y, float[n,1,?,16] all_k, float[n,1,?,16] all_v) {{{DECOMPOSED}}}"
MERGED = f"a, keys, values = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(use_cache_branch)"
ATTENTION = {
    "decomposed": (
        f"{DECOMPOSED} a = Identity(y) keys = Identity(all_k) values = Identity(all_v)",
        "",
    ),
    "fused": (FUSED, ", int32[n] last, int32 total"),
    "merged": (MERGED, ", bool[1] use_cache_branch"),
}


def decoder(kind):
    """One layer, whose last matrix is a transposed copy of the embedding."""
    (attention, more), table = ATTENTION[kind], normal(11, 16) / 2
    model = parse(
        f"""m (int64[n,t] input_ids, float[n,1,past,16] {KEYS}, float[n,1,past,16] {VALUES}{more})
            => (float[n,t,11] logits, float[n,1,?,16] keys, float[n,1,?,16] values) {{
            x = Gather(table, input_ids)
            {attention}
            h = Add(x, a)
            logits = MatMul(h, copy)
        }}""",
        table=table,
        copy=table.T,
        **{f"w{name}": normal(16, 16, seed=n + 1) / 8 for n, name in enumerate("qkv")},
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def feed(start, stop):
    lengths = {"last": np.full(2, stop - 1, np.int32), "total": np.array(stop, np.int32)}
    return {"input_ids": IDS[:, start:stop], "use_cache_branch": np.array([start > 0]), **lengths}


def from_file(model):
    session, given = plain_session(model.SerializeToString()), feed(0, 5) | EMPTY
    return session.run(["logits"], {x.name: given[x.name] for x in session.get_inputs()})[0]


def view(made, **options):
    """A function that runs a view on the trainer's buffers."""
    inference = made._inference
    session = inference._backend.session(inference._task.prediction(**options))
    return partial(inference._run, session)


def token_by_token(run):
    """After a prompt of two tokens."""
    cache, logits = EMPTY, []
    for start, stop in pairwise([0, 2, 3, 4, 5]):
        found = run(feed(start, stop) | cache)
        cache = {KEYS: found["keys"], VALUES: found["values"]}
        logits.append(found["logits"])
    return np.concatenate(logits, axis=1)


def train(made):
    inputs = made._inference._task.model.inputs
    batch = {name: x for name, x in feed(0, 5).items() if name in inputs}
    for _ in range(3):
        made.step({**batch, "target": IDS})
    return made.predict(batch)["logits"]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("lora", [LoRA(2), LoRA(2, dropout=0.3, dora=True)], ids=["lora", "dora"])
@pytest.mark.parametrize("kind", ATTENTION)
def test_the_views_of_an_adapted_decoder(kind, lora, tmp_path):
    model = decoder(kind)
    made, original = trainer(model, "causal_lm", optim.Adam(0.05), lora=lora), from_file(model)
    # The sessions come before the training, so they must read the buffers and not a copy.
    cached, base = view(made, cache=True), view(made, adapters=False)
    cached_base = view(made, cache=True, adapters=False)
    whole = train(made)
    made.export(tmp_path / "tuned.onnx")

    assert abs(whole - original).max() > 0.1
    assert_close(whole, from_file(onnx.load(tmp_path / "tuned.onnx")))
    assert_close(token_by_token(cached), whole)
    assert_close(base(feed(0, 5))["logits"], original)
    assert_close(token_by_token(cached_base), original)


@pytest.mark.parametrize("kind", ATTENTION)
def test_the_cache_view_follows_tied_and_assigned_weights(kind):
    made = trainer(decoder(kind), "causal_lm", optim.Adam(0.05), freeze="wv")
    assert set(made.parameters) == {"table", "wq", "wk"}
    made.weights["wv"] = normal(16, 16, seed=9) / 8
    cached = view(made, cache=True)
    whole = train(made)
    assert_close(token_by_token(cached), whole)


def test_the_training_view_drops_out_and_can_skip_its_adapters():
    model = decoder("decomposed")
    edited = load_edited(model, Edits(lora=LoRA(2, dropout=0.5)))
    adapters = {name: edited.graph.tensors[name].shape for name in edited.added.adapters}
    edited.assign_frozen({name: normal(*shape) / 8 for name, shape in adapters.items()})

    def logits(step, **options):
        graph, _ = edited.training(constant(0), constant(step), **options)
        return predict(built(graph, graph.outputs), {"input_ids": IDS})

    assert abs(logits(0) - logits(1)).max() > 0.1
    assert_close(logits(0, adapters=False), from_file(model))
