"""A step is replayed only where that gives what a run would. Otherwise it runs, with a warning."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ortgrad import OrtgradError
from ortgrad.runtime import Buffer, Session
from ortgrad.runtime.binding import RECORDINGS_SURVIVE_OTHER_RUNS
from ortgrad.trainer import program
from tests.cuda.observe import CUDA, faults, trace
from tests.runtime.graphs import parse
from tests.trainer.common import DATA, embedding, fixed_batch, rows, stateful, token_batch, trainer

W = np.ones((4, 4), np.float32)
COUNTING = "i = NonZero(x) n = Size(i) t = Cast<to=1>(n) y = Add(h, t)"
TRIANGLE = "(float[N,4] x, int64 k) => (float[N,4] y) { h = Trilu(x, k) y = MatMul(h, w) }"


def replaying(model=None, *arguments, **options):
    return trainer(model, *arguments, device="cuda", cuda_graph=True, **options)


def after_a_product(nodes, batch="N"):
    text = f"(float[{batch},4] x) => (float[{batch},4] y) {{ h = MatMul(x, w) {nodes} }}"
    return parse(text, w=W)


def batch_of(size=2, **more):
    return {"x": np.ones((size, 4), np.float32), "target": np.ones((size, 4), np.float32), **more}


def ways(made, batches):
    """How each of these steps ran."""
    found = []
    for batch in batches:
        with trace() as seen:
            made.step(batch)
        found.append("record" if seen.capture else "replay" if seen.replay else "run")
    return found


def in_turns(first, second):
    """Older wheels hold one recording."""
    others = ["record", "replay"] if RECORDINGS_SURVIVE_OTHER_RUNS else ["run", "run"]
    return [first, second] * 2, ["record", others[0], "replay", others[1]]


def test_each_shape_is_recorded_once_and_survives_the_others():
    """Concat uploads a table of pointers, and a larger batch needs more ones for Gemm's bias."""
    text = """(float[N,4] x) => (float[N,4] y) {
        h = Gemm(x, w, b) c = Concat<axis=1>(h, x, h) d = Concat<axis=1>(c, x) y = MatMul(d, v) }"""
    made = replaying(parse(text, w=W, b=W[0], v=np.ones((16, 4), np.float32)), "mse")
    batches, expected = in_turns(batch_of(2), batch_of(300))
    for batch, way in zip(batches, expected, strict=True):
        with trace() as seen:
            made.step(batch)
        assert (bool(seen.capture), bool(seen.replay)) == (way == "record", way != "run")
        assert seen.free == []
    assert (seen.download, seen.allocate) == ([16], [])


@pytest.mark.parametrize("batch", ["N", 2])
@pytest.mark.parametrize("loss", ["mse", "l1", "huber", "bce_with_logits", lambda y: y.mean()])
def test_the_weight_of_the_loss_is_made_inside_the_recording(loss, batch):
    """The stand-ins fail a capture that leaves a copy out."""
    made = replaying(after_a_product("y = Identity(h)", batch), loss)
    data = batch_of() if isinstance(loss, str) else {"x": batch_of()["x"]}
    assert ways(made, [data] * 2) == ["record", "replay"]


def test_so_is_a_gradient_that_is_constant():
    text = """(float[2,4] x) => (float[2,4] y) {
        h = MatMul(x, w) t = ReduceSum(b) y = Add(h, t) }"""
    made = replaying(parse(text, w=W, b=W), lambda y: y.mean())
    assert ways(made, [{"x": W[:2]}] * 2) == ["record", "replay"]


def test_a_size_is_found_without_waiting():
    made = replaying(after_a_product("n = Size(h) f = Cast<to=1>(n) y = Div(h, f)"), "mse")
    assert ways(made, [batch_of()] * 2) == ["record", "replay"]


@pytest.mark.parametrize("kernels", ["portable", "native"])
def test_a_remainder_is_found_without_waiting(kernels):
    nodes = "i = Cast<to=7>(x) n = Shape<end=1>(x) r = Mod(i, n) f = Cast<to=1>(r) y = Mul(h, f)"
    made = replaying(after_a_product(nodes), "mse", kernels=kernels)
    assert ways(made, [batch_of()] * 2) == ["record", "replay"]


@pytest.mark.parametrize("on_device", [False, True])
def test_a_recording_serves_only_the_setting_that_the_host_read(on_device, cuda):
    settings = [Buffer.from_numpy(np.array(k), cuda) if on_device else np.array(k) for k in (0, 3)]
    batches, expected = in_turns(*(batch_of(k=k) for k in settings))
    assert ways(replaying(parse(TRIANGLE, w=W), "mse"), batches) == expected


def test_a_binding_records_again_when_such_a_setting_is_overwritten(cuda):
    k, (_, (x, y)) = np.array(0), Buffer.joined([(4, 4), (4, 4)], np.float32, cuda)
    session = Session(parse(TRIANGLE, w=W), cuda, threads=1, cuda_graph=True)
    binding = session.bind({"x": x, "k": k}, {"y": y})
    for k[...], captures in ((0, 1), (0, 0), (3, 1)):
        with trace() as seen:
            binding.run()
        assert len(seen.capture) == captures


@pytest.mark.parametrize("kernels", ["portable", "native"])
def test_a_step_on_another_thread_runs_once(kernels, caplog):
    """Asked to replay there, the runtime would record, and its three runs would move the state."""
    made = replaying(after_a_product("y = Tanh(h)"), "mse", kernels=kernels)
    seen = [ways(made, [batch_of()] * 2)]
    for _ in range(4):
        with ThreadPoolExecutor(1) as thread:
            seen.append(thread.submit(ways, made, [batch_of()] * 3).result())
    assert seen == [["record", "replay"], *[["run", "record", "replay"]] * 3, ["run"] * 3]
    assert caplog.text.count("another thread") == 1


def test_a_binding_does_not_record_an_output_that_the_host_makes(cuda):
    model = parse("(float[N] x) => (float[N] y, int64[1] n) { y = Neg(x) n = Shape(x) }")
    _, (x, y) = Buffer.joined([(3,), (3,)], np.float32, cuda)
    n = Buffer.zeros([1], np.int64, cuda)
    binding = Session(model, cuda, threads=1, cuda_graph=True).bind({"x": x}, {"y": y, "n": n})
    binding.run()
    assert (n.item(), binding.obstacle) == (3, '"n" is copied between host and device')


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("r = RandomNormalLike(h) y = Add(h, r)", "may differ"),
        (COUNTING, "on the data"),
        ("y = Tan(h)", "run on the host"),
        (
            """t = ReduceSum<keepdims=0>(x) c = Cast<to=9>(t)
            y = If(c) <then_branch = a () => (float[N,4] p) { p = Neg(h) },
                       else_branch = b () => (float[N,4] q) { q = Relu(h) }>""",
            "subgraph of If",
        ),
    ],
    ids=["random", "count", "host", "branch"],
)
def test_what_cannot_be_recorded_runs_and_says_why_once(nodes, cause, caplog):
    assert ways(replaying(after_a_product(nodes), "mse"), [batch_of()] * 2) == ["run", "run"]
    assert caplog.text.count("without a CUDA graph") == caplog.text.count(cause) == 1


def test_after_a_capture_has_failed_the_step_runs(monkeypatch, caplog):
    monkeypatch.setattr(program.traits, "SIZED_BY_DATA", ())  # the stand-ins refuse its download
    made = replaying(after_a_product(COUNTING), "mse")
    assert ways(made, [batch_of()]) == ["record"]
    assert "the capture failed" in caplog.text
    faults().value = 0
    assert ways(made, [batch_of(), batch_of(3)]) == ["run", "run"]
    assert made.steps == 3


def test_a_batch_that_fails_does_not_end_replay(caplog):
    text = "(float[N,M] x) => (float[N,4] y) { y = MatMul(x, w) }"
    made = replaying(parse(text, w=W), "mse")
    assert ways(made, [batch_of()]) == ["record"]
    with pytest.raises(OrtgradError, match="MatMul"):
        made.step(batch_of(x=np.ones((2, 5), np.float32)))
    assert ways(made, [batch_of()]) == ["replay"]
    assert "capture failed" not in caplog.text


def test_a_sparse_update_runs_without_replay(caplog):
    made = replaying(embedding(), "mse", "sparse_adam")
    assert ways(made, [token_batch(0)] * 2) == ["run", "run"]
    assert caplog.text.count("without a CUDA graph") == 1


def test_the_providers_own_switch_records_nothing():
    """It would record every session once, whatever its later inputs."""
    made = trainer(device="cuda", providers=[(CUDA, {"enable_cuda_graph": 1})])
    assert ways(made, [rows(DATA, 0, 8)] * 3) == ["run"] * 3


def test_a_replayed_run_writes_no_state_and_gets_a_new_dropout_counter():
    made = replaying(stateful())
    step, counters = made._engine._program("gradients"), []
    for _ in range(3):
        made.step(rows(DATA, 0, 8))
        ((_, staged),) = step._replayed.values()
        counters.append(staged["step"].item())
    assert counters == [0, 1, 2]
    # So the repeats of a capture cannot advance it.
    for written in step._outputs.values():
        for kept in made._state.buffers.values():
            assert not kept.address <= written.address < kept.address + kept.nbytes


def test_further_shapes_and_padded_batches_run_without_replay(monkeypatch, caplog):
    monkeypatch.setattr(program, "_MOST_CUDA_GRAPHS", 1)
    for model in (None, fixed_batch(8)):
        batches = [rows(DATA, 0, size) for size in (8, 5, 8, 5)]
        assert ways(replaying(model), batches) == ["record", "run", "replay", "run"]
    assert caplog.text.count("without a CUDA graph") == 1
