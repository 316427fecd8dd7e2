"""What crosses between host and device while a trainer runs. Every computed value is zero here."""

import threading

import numpy as np
import onnxruntime as ort
import pytest

from ortgrad import optim
from ortgrad.runtime import Buffer
from tests.cuda.exports import NETWORKS, classified_batch, path_of
from tests.cuda.observe import CUDA, report_bytes, trace
from tests.runtime.graphs import parse
from tests.trainer.common import DATA, rows, stateful, trainer

REPORT = report_bytes("fp32")
BATCH = rows(DATA, 0, 8)
SIZES = [array.nbytes for array in BATCH.values()]
TRACED = ("mlp-torchscript", "bert-torchscript", "bert-dynamo", "full-mlp-large", "full-minilm")


def warm(made, batch=BATCH):
    for _ in range(2):
        made.step(batch)
    return made


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", [name for name in TRACED if name in NETWORKS])
def test_only_the_batch_and_the_loss_cross_and_nothing_is_allocated(name, precision):
    batch = classified_batch(name)
    made = warm(trainer(path_of(name), device="cuda", precision=precision), batch)
    with trace() as seen:
        made.step(batch)
    assert made.steps == 3
    assert seen.upload == [array.nbytes for array in batch.values()]
    assert seen.download == [report_bytes(precision)]
    assert seen.allocate == seen.pin == seen.other_copy == []
    assert seen.launch


def test_dropout_and_a_schedule_add_three_counters():
    optimizer = optim.SGD(0.1, schedule=optim.Schedule("linear", 2, 9))
    made = warm(trainer(stateful(), optimizer=optimizer, device="cuda"))
    with trace() as seen:
        made.step(BATCH)
    assert (seen.upload, seen.download) == ([*SIZES, 8, 8, 8], [REPORT])


@pytest.mark.parametrize("kind", [Buffer, ort.OrtValue])
def test_a_batch_on_the_device_stays_there(kind, cuda):
    batch = {name: Buffer.from_numpy(array, cuda) for name, array in BATCH.items()}
    given = batch if kind is Buffer else {n: ort.OrtValue(x.native) for n, x in batch.items()}
    made = warm(trainer(device="cuda"), given)
    with trace() as seen:
        made.step(given)
    assert (seen.upload, seen.download) == ([], [REPORT])


def test_fit_reads_ahead_and_reads_back_one_report_for_each_step(monkeypatch):
    made, readers = warm(trainer(device="cuda", kernels="native")), set()
    made._state.weight.copy_from(1.0)  # or `fit` would look whether all labels are ignored
    batches = type(made._feeder.open(DATA)).batches

    def watched(*arguments, **options):
        for batch in batches(*arguments, **options):
            readers.add(threading.current_thread())
            yield batch

    monkeypatch.setattr(type(made._feeder.open(DATA)), "batches", watched)
    with trace() as seen:
        made.fit(DATA, batch_size=8)
    assert (seen.upload, seen.download) == (SIZES * 5, [REPORT] * 5)
    assert readers and threading.current_thread() not in readers


def test_providers_choose_the_device_and_keep_their_options():
    providers = [(CUDA, {"cudnn_conv_algo_search": "HEURISTIC"})]
    made = trainer(device="auto", providers=providers, tf32=False)
    options = made._engine._program("gradients").session.native.get_provider_options()[CUDA]
    assert (options["cudnn_conv_algo_search"], options["use_tf32"]) == ("HEURISTIC", "0")


def test_every_weight_and_gradient_is_aligned_and_lies_where_the_update_looks():
    optimizer = optim.AdamW(groups={"*.bias": {"lr": 0.1}})
    made = trainer(optimizer=optimizer, device="cuda")
    gradients, state = made._state.gradients, made._state.buffers
    assert all(buffer.address % 256 == 0 for buffer in (*gradients.values(), *state.values()))
    passes = made._engine._updater()._passes[True]
    swept = [binding._inputs.values() for each in passes for binding in each._bindings]
    for name, gradient in gradients.items():
        places = [
            [view.address - b.address for b in inputs if 0 <= view.address - b.address < b.nbytes]
            for inputs in swept
            for view in (gradient, state[name])
        ]
        of_gradient, of_weight = filter(None, places)
        assert of_gradient == of_weight


def test_a_checkpoint_passes_between_the_cpu_and_the_device(tmp_path):
    here, there = warm(trainer()), trainer(device="cuda", precision="fp16")
    here.save_checkpoint(tmp_path / "state")
    there.load_checkpoint(tmp_path / "state")
    np.testing.assert_array_equal(there.parameters.vector, here.parameters.vector)
    assert there.evaluate(DATA).keys() == {"loss", "accuracy"}


def test_a_model_in_float16_gets_a_loss_scale_on_the_device():
    text = "(float16[N,4] x) => (float16[N,3] y) { y = MatMul(x, w) }"
    model = parse(text, w=np.ones((4, 3), np.float16))
    batch = {"x": np.ones((2, 4), np.float16), "target": np.zeros(2, np.int64)}
    for device, scale in [("cuda", 2**16), ("cpu", 1)]:
        made = trainer(model, device=device)
        assert made.loss_scale == scale
        made.step(batch)
        assert made.steps == 1
