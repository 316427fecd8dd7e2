"""What is allocated on the device, and when it is given back."""

import numpy as np
import pytest

import ortgrad
from ortgrad import OrtgradError
from ortgrad.runtime import Buffer, FrozenWeights, Session, release_memory
from tests.cuda.observe import faults, trace
from tests.graphs import normal, parse

pytestmark = pytest.mark.slow

BIG = normal(1000, 1000)
# Frozen weights on both sides of the trained one, so that the backward pass reads one too.
MODEL = parse(
    """g (float[4, 1000] x) => (float[4, 300] y) {
        h = MatMul(x, big)  t = Mul(h, w)  turned = Transpose(out)  y = MatMul(t, turned)
    }""",
    big=BIG,
    w=normal(1000),
    out=normal(300, 1000),
)
FROZEN = [300_000 * 4, BIG.nbytes]
DATA = {"x": normal(6, 1000), "target": np.zeros(6, np.int64)}  # the last batch is padded


def large(sizes):
    return sorted(size for size in sizes if size > 100_000)


@pytest.fixture(autouse=True)
def nothing_cached():
    release_memory()


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_trainers_sessions_share_one_copy_of_the_frozen_weights(cuda_graph):
    with trace() as seen:
        trainer = ortgrad.Trainer(MODEL, train="w", device="cuda", cuda_graph=cuda_graph)
        trainer.fit(DATA)
        trainer.evaluate(DATA)
        trainer.predict(DATA["x"])
    assert large(seen.upload) == FROZEN
    assert bool(seen.replay) == cuda_graph


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision_trains_on_one_copy_of_half_the_size(precision):
    with trace() as seen:
        trainer = ortgrad.Trainer(MODEL, train="w", device="cuda", precision=precision)
        trainer.fit(DATA)
    assert large(seen.upload) == [size // 2 for size in FROZEN]
    with trace() as seen:
        trainer.evaluate(DATA)
        trainer.predict(DATA["x"])
    assert large(seen.upload) == FROZEN


def test_a_functions_passes_share_one_copy():
    inputs = {"x": DATA["x"][:4]}
    with trace() as seen:
        function = ortgrad.Function(MODEL, "x", device="cuda")
        outputs, backward = function.vjp(inputs)
        backward(outputs)
        function(inputs)
    assert large(seen.upload) == FROZEN


def test_quantized_weights_are_shared_too():
    packed = np.zeros((1000, 32, 16), np.uint8)
    text = """g (float[4, 1024] x) => (y) {
        h = com.microsoft.MatMulNBits<K=1024, N=1000, bits=4, block_size=32>(x, packed, scales)
        y = Mul(h, w)
    }"""
    model = parse(text, packed=packed, scales=normal(32_000), w=normal(1000))
    model.opset_import.add(domain="com.microsoft", version=1)
    data = {**DATA, "x": normal(6, 1024)}
    with trace() as seen, ortgrad.Trainer(model, train="w", device="cuda") as trainer:
        trainer.fit(data)
        trainer.evaluate(data)
    assert large(seen.upload) == [32_000 * 4, packed.nbytes]


def test_each_reader_gets_its_own_weight_in_its_own_type(cuda):
    # Identity is a copy, which the stand-ins make. Tan runs on the host.
    text = """g (int64[1] unused) => (a, b, c, d) {
        a = Identity(u)  half = Cast<to=10>(u)  b = Identity(half)
        c = Identity(v)  d = Tan(w)
    }"""
    u, v, w = (normal(70, 70, seed=seed) for seed in range(3))
    model = parse(text, u=u, v=v, w=w)
    session = Session(model, cuda, optimize=False, frozen_weights=FrozenWeights())
    assert list(session.inputs) == ["unused"]
    feeds = {"unused": np.zeros(1, np.int64)}
    on_device = {name: y.numpy() for name, y in session.run_on_device(feeds).items()}
    for results in (session.run(feeds), on_device):
        for name, expected in {"a": u, "b": u.astype(np.float16), "c": v}.items():
            np.testing.assert_array_equal(results[name], expected, strict=True)
        np.testing.assert_allclose(results["d"], np.tan(w), rtol=1e-4)


def test_state_takes_what_it_needs_and_close_gives_everything_back():
    ortgrad.Trainer(MODEL, device="cuda").close()  # whatever the provider keeps for good
    with trace() as made:
        trainer = ortgrad.Trainer(MODEL, device="cuda")
    needed = 4 * sum(FROZEN)  # the weights, their gradients and AdamW's two moments
    assert needed < sum(made.allocate) < 1.1 * needed + (8 << 20)  # and the sessions' first blocks
    with trace() as used:
        trainer.fit(DATA)
        trainer.evaluate(DATA)
        trainer.close()
    assert sum(made.free + used.free) == sum(made.allocate + used.allocate)


def test_close_frees_the_frozen_weights():
    with trace() as seen, ortgrad.Trainer(MODEL, train="w", device="cuda") as trainer:
        trainer.fit(DATA)
    assert sum(seen.free) == sum(seen.allocate) > sum(FROZEN)


def test_a_large_buffer_is_exact_and_is_freed_with_its_last_view(cuda):
    with trace() as seen:
        view = Buffer.empty([300_000_000], np.float32, cuda).view([1])  # no page is touched
    assert (seen.allocate, seen.free) == ([1_200_000_000], [])
    with trace() as seen:
        del view
    assert seen.free == [1_200_000_000]


def test_small_blocks_are_used_again_and_only_so_many_are_kept(cuda):
    with trace() as seen:
        for length in (25_000, 25_001, 25_000):
            Buffer.empty([length], np.float32, cuda)
    assert (len(seen.allocate), seen.free) == (1, [])
    with trace() as seen:
        for megabytes in range(50, 100, 5):
            Buffer.empty([megabytes << 20], np.uint8, cuda)
    assert sum(seen.allocate) - sum(seen.free) <= 256 << 20


def test_zeros_are_zeros_in_a_block_that_was_used(cuda):
    address = Buffer.from_numpy(np.ones(100), cuda).address
    zeros = Buffer.zeros([100], np.float64, cuda)
    assert zeros.address == address
    assert not zeros.numpy().any()


def test_running_out_of_memory_empties_the_cache_and_names_the_remedy(cuda):
    Buffer.empty([1024], np.uint8, cuda)
    with trace() as seen, pytest.raises(OrtgradError, match=r"bytes on cuda:0.*smaller batch"):
        Buffer.empty([1 << 50], np.uint8, cuda)
    faults().value = 0
    assert seen.free == [1024]
    assert Buffer.zeros([2], np.int64, cuda).numpy().tolist() == [0, 0]
