import contextlib
import json
import signal

import numpy as np
import pytest

from models import mlp
from ortgrad import DivergedError, OrtgradError, optim
from ortgrad.callbacks import Callback, JsonLog, LossCurve, TensorBoard
from tests.graphs import normal, parse
from tests.trainer.common import (
    DATA,
    assert_same,
    checkpoint_bytes,
    fixed_batch,
    mlp_by_hand,
    rows,
    stateful,
    stored,
    trainer,
)

NOISE = {"x": DATA["x"], "target": (DATA["target"] + 1) % 10}  # gets worse as DATA is learnt


class After(Callback):
    def __init__(self, batches, action):
        self.batches, self.action = batches, action

    def on_step(self, trainer, report):
        return report.batches == self.batches and self.action()


def test_it_learns_and_a_seed_repeats_it():
    def run(seed):
        made = trainer(optimizer=optim.AdamW(0.01), random_seed=seed)
        history = made.fit(mlp.data(200), epochs=3, validation=mlp.data(50, seed=1))
        assert [(r.epoch, r.step) for r in history] == [(1, 7), (2, 14), (3, 21)]
        assert history[-1].validation["accuracy"] > 0.95
        return made.parameters.vector.tobytes()

    assert run(0) == run(0) != run(1)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (mlp.build(), DATA),
        (fixed_batch(16), DATA),
        (mlp.build(), [rows(DATA, 0, 9), rows(DATA, 9, 40)]),
    ],
)
def test_uneven_batches_are_weighted_and_a_short_accumulation_is_applied(model, data):
    made = trainer(model, optimizer=optim.SGD(0.1), accumulate=4)
    [report] = made.fit(data, batch_size=16)
    start = stored(model)
    _, loss, gradients = mlp_by_hand(start, DATA)
    assert report.loss == pytest.approx(loss, rel=1e-5)
    assert_same(made.parameters, {n: start[n] - 0.1 * gradients[n] for n in start}, 1e-6)


@pytest.mark.parametrize(
    ("options", "validated", "epochs"),
    [
        ({"validate_every": 3}, [3, 6, 9, 10], [5, 10]),
        ({"validate_every": 5}, [5, 10], [5, 10]),
        ({"validate_every": 50}, [10], [5, 10]),
        ({"validate_every": 4, "max_steps": 7}, [4, 7], [5]),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_validation_runs_every_so_many_steps_and_at_the_end(options, validated, epochs, accumulate):
    class Seen(Callback, dict):
        def on_validation(self, trainer, report):
            self[report.step] = mlp_by_hand(trainer.parameters, NOISE)[1]

    made, size = trainer(accumulate=accumulate), 8 // accumulate
    history = made.fit(DATA, 2, size, validation=NOISE, callbacks=[seen := Seen()], **options)
    assert [r.step for r in history if r.validation] == list(seen) == validated
    assert {r.step: r.validation["loss"] for r in history if r.validation} == pytest.approx(seen)
    assert [r.step for r in history if r.ends_epoch] == epochs


def test_patience_counts_validations_and_the_best_step_is_kept():
    made, twin = trainer(optimizer=optim.SGD(0.5)), trainer(optimizer=optim.SGD(0.5))
    made.fit(DATA, 3, 4, validation=NOISE, validate_every=2, patience=2, keep_best=True)
    assert (made.best_epoch.step, made.steps) == (2, 6)
    twin.fit(DATA, 3, 4, max_steps=2)
    assert_same(made.parameters, twin.parameters)


@pytest.mark.parametrize("stop", [3, 4, 5])
def test_a_resumed_run_validates_and_logs_as_an_unbroken_one(tmp_path, stop):
    def run(name, *callbacks):
        made, log = trainer(), tmp_path / f"{name}.jsonl"
        options = {"validation": NOISE, "validate_every": 3, "keep_best": True, "resume": True}
        callbacks = [JsonLog(log), *callbacks]
        made.fit(DATA, 2, 8, checkpoint=tmp_path / name, callbacks=callbacks, **options)
        lines = [(x["event"], x["step"]) for x in map(json.loads, log.read_text().splitlines())]
        return made.history, made.parameters.vector.tobytes(), lines

    run("broken", After(stop, lambda: True))
    assert run("broken") == (whole := run("whole"))
    assert ("validation", 3) in whole[2]


def test_fit_gives_a_schedule_its_length():
    class Rates(Callback, list):
        def on_step(self, trainer, report):
            self.append(report.learning_rate)

    made = trainer(optimizer=optim.SGD(0.4, schedule=optim.Schedule("linear", warmup_steps=2)))
    made.fit(DATA, epochs=2, batch_size=16, callbacks=[rates := Rates()])
    assert rates == pytest.approx([0, 0.2, 0.4, 0.3, 0.2, 0.1])


def test_later_calls_go_on_where_earlier_ones_ended():
    whole, parts = trainer(), trainer()
    whole.fit(DATA, epochs=3, batch_size=16)
    parts.fit(DATA, epochs=1, batch_size=16)
    parts.fit(DATA, epochs=2, batch_size=16, max_steps=4)
    assert parts.steps == 4
    parts.fit(DATA, epochs=2, batch_size=16)
    assert_same(parts.parameters, whole.parameters)


def test_early_stopping_keeps_the_best_epoch():
    made = trainer(optimizer=optim.AdamW(0.02))
    history = made.fit(DATA, epochs=20, validation=NOISE, patience=2, keep_best=True)
    losses = [report.validation["loss"] for report in history]
    assert len(history) == made.best_epoch.epoch + 2 < 20
    assert made.evaluate(NOISE)["loss"] == min(losses) < losses[-1]


@pytest.mark.parametrize(
    ("batches", "number", "leaves"),
    [
        (4, signal.SIGINT, KeyboardInterrupt),
        (3, signal.SIGTERM, SystemExit),
        (5, None, MemoryError),
    ],
)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(batches, number, leaves, tmp_path):
    def run(name, seed, *callbacks, **options):
        optimizer = optim.AdamW(0.05, schedule=optim.Schedule("cosine", 1), clip_norm=1)
        made = trainer(stateful(), optimizer=optimizer, accumulate=2, random_seed=seed)
        callbacks = [JsonLog(tmp_path / f"{name}.jsonl"), *callbacks]
        options |= {"checkpoint": tmp_path / name, "checkpoint_every": 2, "keep_best": True}
        made.fit(DATA, 3, 12, validation=0.2, callbacks=callbacks, **options)
        return checkpoint_bytes(made, tmp_path), (tmp_path / f"{name}.jsonl").read_text()

    def leave():
        if number is None:
            raise MemoryError
        signal.raise_signal(number)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    with pytest.raises(leaves):
        run("broken", 7, After(batches, leave))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert run("broken", 0, resume=True) == run("whole", 7)


def test_a_signal_that_also_ends_the_loader_still_saves(tmp_path):
    def batches():
        yield DATA
        raise RuntimeError("a worker has exited")

    made, later = trainer(), trainer()
    interrupt = After(1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(RuntimeError, match="worker"):
        made.fit(batches(), callbacks=[interrupt], checkpoint=tmp_path / "saved")
    later.load_checkpoint(tmp_path / "saved")
    assert later.steps == 1
    assert_same(later.parameters, made.parameters)


def test_a_signal_while_the_callbacks_end_still_saves(tmp_path):
    class Slow(Callback):
        def on_end(self, trainer, report):
            signal.raise_signal(signal.SIGTERM)

    made, later = trainer(), trainer()
    with pytest.raises(SystemExit):
        made.fit(DATA, callbacks=[Slow()], checkpoint=tmp_path / "saved", checkpoint_every=0)
    later.load_checkpoint(tmp_path / "saved")
    assert_same(later.parameters, made.parameters)


def test_a_callback_stops_the_run():
    made = trainer()
    made.fit(DATA, epochs=9, batch_size=8, callbacks=[After(7, lambda: True)])
    assert made.steps == 7


def test_one_bad_batch_is_skipped_and_many_stop_the_run(caplog):
    bad = {**DATA, "x": np.full_like(DATA["x"], 3e38)}
    made = trainer()
    [report] = made.fit([DATA, bad, DATA])
    assert made.steps == 2 and np.isfinite(report.loss) and "Skipped batch 2" in caplog.text
    with pytest.raises(DivergedError, match="the last 10 batches"):
        made.fit([bad] * 50)
    with pytest.raises(DivergedError, match="2 of this epoch's 3"):
        trainer().fit([DATA, bad, bad])


@pytest.mark.slow
def test_logs_and_the_picture(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log, board, picture = (tmp_path / name for name in ("log.jsonl", "board", "loss.png"))
    callbacks = [JsonLog(log, every=2), TensorBoard(board), LossCurve(picture)]
    [report] = trainer().fit(DATA, batch_size=10, validation=NOISE, callbacks=callbacks)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(x["event"], x["step"]) for x in lines] == [("step", 2), ("step", 4), ("epoch", 4)]
    assert lines[-1]["validation_accuracy"] == report.validation["accuracy"]
    assert [e.step for e in EventAccumulator(str(board)).Reload().Tensors("step/loss")] == [
        1,
        2,
        3,
        4,
    ]
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"patience": 2}, "need validation"),
        ({"validation": 0.2, "monitor": "acuracy"}, 'Did you mean "accuracy"'),
        ({"validation": 1.5}, "fraction between 0 and 1"),
        ({"checkpoint": "."}, "Cannot write"),
        ({"checkpoint_every": 5}, "Give checkpoint"),
        ({"resume": True}, "Give checkpoint"),
        ({"callbacks": [print]}, "Callback objects"),
        ({"tokeniser": "x"}, 'Did you mean "tokenizer"'),
    ],
)
def test_bad_options_are_refused_before_a_step(options, message):
    made = trainer()
    with pytest.raises(OrtgradError, match=message):
        made.fit(DATA, **options)
    assert made.steps == 0


@pytest.mark.parametrize("validation", [None, 0.25])
def test_the_rows_of_a_pair_stay_together(validation):
    """Each pair is two equal rows, so any batch of whole pairs has cosines of 1."""
    model = parse(
        "g (float[N, 3] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=np.eye(3, dtype="f")
    )
    data = {"x": normal(20, 3).astype("f").repeat(2, 0), "target": np.ones(40, "f")}
    made = trainer(model, "cosine_similarity", optim.SGD(1e-3))
    for report in made.fit(data, 2, batch_size=5, validation=validation):
        assert report.loss < 1e-10
        assert not validation or report.validation["loss"] < 1e-10
    assert made.steps == 2 * (3 if validation else 4)


@pytest.mark.parametrize("data", [DATA, [rows(DATA, 0, 8)] * 3], ids=["rows", "batches"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_max_steps_alone_trains_that_many_steps(data, accumulate):
    optimizer = optim.SGD(0.1, schedule=optim.Schedule("linear"))
    made, counted = (trainer(optimizer=optimizer, accumulate=accumulate) for _ in range(2))
    made.fit(data, batch_size=16, max_steps=11)
    counted.fit(data, 50, 16, max_steps=11)
    assert made.steps == 11
    assert_same(made.parameters, counted.parameters)


def test_epochs_still_end_a_run_before_max_steps():
    made = trainer()
    made.fit(DATA, 1, 16, max_steps=11)
    assert made.steps == 3


def test_max_steps_that_are_used_up_are_refused():
    made = trainer()
    made.fit(DATA, max_steps=4)
    with pytest.raises(OrtgradError, match="max_steps=8"):
        made.fit(DATA, max_steps=4)


@pytest.mark.parametrize("max_steps", [None, 1])
def test_a_run_in_which_no_label_counts_is_refused(max_steps):
    with pytest.raises(OrtgradError, match="nothing to learn"):
        trainer().fit([DATA | {"target": np.full(40, -100)}] * 2, max_steps=max_steps)


@pytest.mark.parametrize(("bad", "max_steps"), [(3, None), (3, 30), (2, None)])
def test_a_run_that_loses_over_a_twentieth_of_its_batches_fails(bad, max_steps):
    sound = rows(DATA, 0, 4)
    huge = sound | {"x": sound["x"] * 1e30}
    batches = [huge, sound] * bad + [sound] * (40 - 2 * bad)
    fails = pytest.raises(DivergedError, match=f"{bad} of this epoch's")
    with fails if bad > 2 else contextlib.nullcontext():
        trainer().fit(batches, max_steps=max_steps)
