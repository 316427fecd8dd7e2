"""An option does what it says, or the run says that it does not."""

import inspect

import numpy as np
import pytest

import ortgrad
from ortgrad import Head, LoRA, OrtgradError, callbacks, losses, optim
from ortgrad.losses.attach import BY_NAME
from ortgrad.step.options import TaskOptions
from ortgrad.step.task import Task
from tests.graphs import normal, parse
from tests.trainer.common import DATA, assert_same, stateful, trainer

ADAPTERS = [f"fc{i}.lora_{side}" for i in (1, 2) for side in "AB"]


def linear():
    return parse("g (float[N, 3] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=normal(3, 3))


@pytest.mark.parametrize(
    ("loss", "monitor", "best"),
    [("mse", "mae", min), ("huber", "mae", min), ("cross_entropy", "accuracy", max)],
)
def test_the_best_epoch_follows_the_metrics_direction(loss, monitor, best):
    x = normal(64, 3)
    data = {"x": x, "target": x.argmax(1) if monitor == "accuracy" else x}
    made = trainer(linear(), loss, optim.SGD(0.3))
    history = made.fit(data, 6, validation=data, monitor=monitor, keep_best=True, patience=3)
    values = [report.validation[monitor] for report in history]
    assert best(values) != values[0] and len(values) == 6
    assert made.evaluate(data)[monitor] == made.best_epoch.validation[monitor] == best(values)


@pytest.mark.slow
def test_every_metric_has_a_direction():
    text = "g (int64[N, T] input_ids) => (float[N, T, 4] y) { y = Gather(w, input_ids) }"
    models = dict.fromkeys(["causal_lm", "ctc", "dpo"], parse(text, w=normal(4, 4)))
    text = "g (int64[N] input_ids) => (float[N] y) { y = Gather(w, input_ids) }"
    models["bradley_terry"] = parse(text, w=normal(4))
    options = TaskOptions()
    losses = BY_NAME.keys() - {"grpo"}  # which needs a reward function
    tasks = [Task(options.load(models.get(loss, linear())), loss, options) for loss in losses]
    found = {name for task in tasks for name in task.metrics}
    errors = {name for task in tasks for name in task.objective.errors}
    assert errors == {"mae", "reward_rejected", "logp_rejected"}
    of_pairs = {"margin", "reward_accuracy", "reward_margin", "reward_chosen"}
    of_pairs |= {"logp_accuracy", "logp_chosen"}
    assert found - errors == {"loss", "accuracy", "agreement", *of_pairs}


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"train": "fc1.bias"}, ["fc1.bias", *ADAPTERS]),
        ({"train": "fc1.bias", "freeze": "fc2.lora_*"}, ["fc1.bias", *ADAPTERS[:2]]),
        ({"train": ["fc1.bias", "*.lora_B"]}, ["fc1.bias", *ADAPTERS[1::2]]),
        ({"train": "fc1.bias", "freeze": "*.lora_*"}, ["fc1.bias"]),
    ],
)
def test_train_adds_to_new_adapters_unless_it_names_some(options, trained, caplog):
    assert sorted(trainer(lora=LoRA(2), **options).parameters) == trained
    assert not caplog.text


def test_train_adds_to_a_new_head_and_not_to_saved_adapters(tmp_path):
    both = trainer(lora=LoRA(2), head=Head(3), train="fc1.bias")
    assert {"head.weight", "head.bias", "fc1.lora_B"} < both.parameters.keys()
    both.export_adapter(tmp_path / "adapter")
    assert [*trainer(lora=tmp_path / "adapter", train="head.bias").parameters] == ["head.bias"]


def test_an_adapter_holds_both_copies_of_a_tied_matrix(tmp_path, caplog):
    text = """g (int64[N] ids) => (float[N, 40] y) {
        e = Gather(table, ids) h = MatMul(e, w) y = MatMul(h, out) }"""
    model = parse(text, table=normal(40, 32), w=normal(32, 32), out=normal(40, 32).T.copy())
    made = trainer(
        model, optimizer=optim.SGD(0.1), tie=True, lora=LoRA(2, targets="w"), train="table"
    )
    made.step(batch := {"ids": np.arange(4), "target": np.arange(4)})
    made.export_adapter(tmp_path / "adapter")
    for tie in (True, False):
        again = trainer(model, lora=tmp_path / "adapter", tie=tie)
        assert_same(again.predict(batch), made.predict(batch), 1e-4)
    assert not caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dropout": True}, "no Dropout node"), ({"batch_norm": "update"}, "no BatchNormalization")],
)
def test_a_mode_for_nodes_that_the_model_lacks_is_refused(options, message):
    trainer(stateful(), **options)
    with pytest.raises(OrtgradError, match=message):
        trainer(**options)


def test_a_misspelt_keyword_is_blamed_on_the_public_callable(tmp_path):
    made = trainer()
    owners = [ortgrad, callbacks, losses, optim]
    calls = [getattr(owner, name) for owner in owners for name in owner.__all__]
    calls += [getattr(made, name) for name in vars(ortgrad.Trainer) if not name.startswith("_")]
    for call in filter(callable, calls):
        try:
            parameters = inspect.signature(call).parameters.values()
        except ValueError:  # an exception
            continue
        if call is optim.by_name:  # whose keywords are those of the optimizer that it names
            with pytest.raises(OrtgradError, match=r'"trget" .* SGD'):
                call("sgd", trget=1)
        elif call is losses.by_name:
            with pytest.raises(OrtgradError, match=r'"trget" .* huber'):
                call("huber", trget=1)
        elif any(p.kind == p.VAR_KEYWORD for p in parameters):  # Python sees to the others
            required = [tmp_path for p in parameters if p.default is p.empty][1:]
            with pytest.raises(OrtgradError, match=rf'"trget" .* {call.__name__}\(\)'):
                call(*required, trget=1)
    with pytest.raises(OrtgradError, match='Did you mean "epochs"'):
        made.fit(DATA, epoch=2)
