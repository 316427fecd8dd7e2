"""A `fit` that hears of each step only after starting the next ends as one that waits, to the bit.

It runs on the CPU, where values are real. tests/cuda/test_overlap.py checks the order on a GPU.
"""

import signal
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import pytest

from models import mlp
from ortgrad import OrtgradError, optim
from ortgrad.callbacks import Callback, JsonLog
from ortgrad.trainer import uploads
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.callback import may_lag
from ortgrad.trainer.engine import Engine
from tests.trainer.common import checkpoint_bytes, fixed_batch, rows, stateful, trainer

pytestmark = pytest.mark.slow

DATA = mlp.data(4 * 45)
OPTIMIZER = optim.AdamW(0.01, schedule=optim.Schedule("cosine", 2, 90), clip_norm=1.0)


class InOrder:
    """A stream whose work is done at once."""

    def __init__(self, *_):
        self.synchronize = lambda: None
        self.copy = lambda target, source: target.copy_from(source)
        self.clear = lambda target: target.clear()
        self.download = lambda source: source.numpy().copy


@contextmanager
def queueing():
    """Yields a mock that sees each queued step."""
    with (
        mock.patch.object(Backend, "new_stream", InOrder),
        mock.patch.object(uploads, "Stream", InOrder),
        mock.patch.object(Engine, "queue", autospec=True, side_effect=Engine.queue) as queue,
    ):
        yield queue


class Reports(Callback):
    def __init__(self):
        self.seen = []

    @may_lag
    def on_step(self, trainer, report):
        self.seen.append(repr(report))


def spoilt(*batches, value=3e38):
    x = DATA["x"].copy()
    for batch in batches:
        x[4 * batch : 4 * batch + 4] = value
    return {**DATA, "x": x}


def ending(folder, data, model, options, **fitting):
    """All that a user could see of a run."""
    folder.mkdir()
    made = trainer(model, optimizer=OPTIMIZER, kernels="native", **options)
    reports, saved, error = Reports(), [], None
    made.save_checkpoint = lambda _: saved.append(checkpoint_bytes_of(made, folder))
    try:
        made.fit(data, **{"batch_size": 4, "shuffle": False, **fitting}, callbacks=[reports])
    except OrtgradError as raised:
        error = str(raised)
    return error, reports.seen, repr(made.history), saved, checkpoint_bytes_of(made, folder)


def checkpoint_bytes_of(made, folder):
    with mock.patch.object(made, "save_checkpoint", type(made).save_checkpoint.__get__(made)):
        return checkpoint_bytes(made, folder)


def alike(folder, data, model=None, options=None, **fitting):
    """Returns the error that both ended with."""
    arguments = data, model or stateful(), options or {}
    expected = ending(folder / "waiting", *arguments, **fitting)
    with queueing() as queue:
        assert ending(folder / "queued", *arguments, **fitting) == expected
    assert any(call.kwargs["follows"] for call in queue.call_args_list)
    return expected[0]


@pytest.mark.parametrize(
    ("skipped", "options"),
    [((0, 44), {}), ((7, 8), {"accumulate": 3, "ema": 0.9}), ((20, 21), {"precision": "fp16"})],
)
def test_skipped_steps_validations_and_checkpoints(skipped, options, tmp_path):
    fitting = {"validation": rows(DATA, 0, 8), "validate_every": 7, "max_steps": 53, "epochs": 2}
    fitting |= {"checkpoint": tmp_path / "unused", "checkpoint_every": 3}
    assert alike(tmp_path, spoilt(*skipped), None, options, **fitting) is None


def test_divergence_is_found_at_the_same_batch(tmp_path):
    assert "diverged at step 3" in alike(tmp_path, spoilt(*range(3, 13)))


def test_the_batch_after_one_with_nan_is_not_learned_from_though_its_source_was_refilled(tmp_path):
    class Refilling:
        def __iter__(self):
            data, batch = spoilt(3, value=np.nan), {n: x[:4].copy() for n, x in DATA.items()}
            for start in range(0, 40, 4):
                for name, array in batch.items():
                    array[...] = data[name][start : start + 4]
                yield batch

    assert "NaN or infinity" in alike(tmp_path, Refilling(), allow_nan=True)


def test_a_bad_batch_leaves_the_steps_before_it_counted(tmp_path):
    batches = [rows(DATA, 0, 4)] * 3 + [{**rows(DATA, 0, 4), "x": DATA["x"][:4, :5]}]
    assert "shape" in alike(tmp_path, batches)


def test_a_padded_batch_waits_for_the_steps_before_it(tmp_path):
    assert alike(tmp_path, rows(spoilt(9), 0, 42), fixed_batch(4), epochs=2) is None


def test_a_run_that_a_signal_stops_resumes_to_the_same_end(tmp_path):
    class Interrupt(Callback):
        @may_lag
        def on_step(self, trainer, report):
            if report.batches == 7:
                signal.raise_signal(signal.SIGTERM)

    def run(*callbacks, **fitting):
        made = trainer(stateful(), optimizer=OPTIMIZER, kernels="native")
        with suppress(SystemExit):
            made.fit(spoilt(7), 2, 4, shuffle=False, callbacks=callbacks, **fitting)
        return made

    unbroken = run(JsonLog(tmp_path / "unbroken"))
    with queueing():
        saving = {"checkpoint": tmp_path / "saved", "resume": True}
        assert run(JsonLog(tmp_path / "resumed"), Interrupt(), **saving).steps == 7
        resumed = run(JsonLog(tmp_path / "resumed"), **saving)
    assert checkpoint_bytes(resumed, tmp_path) == checkpoint_bytes(unbroken, tmp_path)
    assert (tmp_path / "resumed").read_text() == (tmp_path / "unbroken").read_text()


def test_a_callback_that_may_read_the_trainer_gets_each_step_finished(tmp_path):
    class Watching(JsonLog):
        def on_step(self, trainer, report):
            return report.step == 2

    with queueing() as queue:
        made = trainer(kernels="native")
        made.fit(DATA, callbacks=[Watching(tmp_path / "log")])
    assert (made.steps, queue.call_count) == (2, 0)
