"""What each of two processes runs, in the folder that test_distributed.py gives them.

Starting them takes seconds, so they go through all scenarios and note how each one ended.
"""

import json
import os
import signal
import time
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from gradient_builders.core import targets
from models import mlp
from ortgrad import OrtgradError, optim
from ortgrad.callbacks import Callback, JsonLog
from ortgrad.runtime import CPU
from ortgrad.trainer import buckets
from ortgrad.trainer.program import Program
from tests.forks import in_a_fork
from tests.trainer.common import (
    assert_same,
    embedding,
    fixed_batch,
    mlp_by_hand,
    rows,
    stateful,
    stored,
    token_batch,
    trainer,
)

RANK = int(os.environ.get("RANK", 0))
DATA = mlp.data(15)  # in batches of 7: shares of 4 and 3, and at the end of 1 and 0
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def together(*arguments, **options):
    return trainer(*arguments, distributed=True, rank_timeout=300, **options)


def fitted_alike(options, data, **fitting):
    """Both ranks end with what one process does."""
    with together(**options) as made, trainer(**options) as alone:
        for ours, theirs in zip(made.fit(data, **fitting), alone.fit(data, **fitting), strict=True):
            assert ours.step == theirs.step
            assert ours.numbers() == pytest.approx(theirs.numbers(), rel=1e-4)
        assert_same(made.parameters, alone.parameters, 1e-5)
        return made.history


def on_both(array):
    import torch

    gathered = [torch.tensor(array), torch.tensor(array)]
    torch.distributed.all_gather(gathered, torch.tensor(array))
    return [x.numpy() for x in gathered]


class OnRankOne(Callback):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_step(self, trainer, report):
        return trainer.rank == 1 and report.step == self._step and self._action()


@scenario
def each_rank_has_the_negatives_of_its_share_of_a_window():
    """The last batch has no pair for rank 1."""
    x, options = mlp.data(26)["x"], {"loss": "multiple_negatives", "metrics": ["ndcg"]}
    pairs, alone = x.reshape(13, 2, -1), trainer(**options)
    for shares in ([0, 1, 4, 5], [2, 3, 6, 7]), ([8, 9, 12], [10, 11]):
        found = [alone.gradients({"x": np.concatenate(pairs[own])}).vector for own in shares]
        mean = np.average(found, 0, [len(own) for own in shares])
        alone.parameters = alone.parameters.vector - 0.01 * mean
    with together(optimizer=optim.SGD(0.01), accumulate=2, **options) as made:
        made.fit({"x": x}, 1, 4, shuffle=False)
        assert_same(made.parameters, alone.parameters, 1e-5)
        assert made.evaluate({"x": x}, 4) == pytest.approx(alone.evaluate({"x": x}, 2), rel=1e-4)
        made.step({"x": x[:4]})
        with pytest.raises(OrtgradError, match="Each rank holds batches"):
            made.save_checkpoint("within a window")


@scenario
def steps_start_from_rank_zeros_weights_and_descend_the_joint_batch():
    made = together(mlp.build(seed=RANK), optimizer=optim.SGD(0.1))
    weights = stored(mlp.build(seed=0))
    for cut in (4, 7, 1):
        _, loss, gradients = mlp_by_hand(weights, rows(DATA, 0, 8))
        own = rows(DATA, cut, 8) if RANK else rows(DATA, 0, cut)
        assert_same(made.gradients(own), gradients, 1e-5)
        assert made.step(own) == pytest.approx(loss, rel=1e-5)
        weights = {name: weights[name] - 0.1 * gradients[name] for name in weights}
    assert_same(made.parameters, weights, 1e-5)
    np.testing.assert_array_equal(*on_both(made.parameters["fc1.weight"]))

    logits, loss, _ = mlp_by_hand(weights, DATA)
    accuracy = np.mean(logits.argmax(1) == DATA["target"])
    assert made.evaluate(DATA, 7) == pytest.approx({"loss": loss, "accuracy": accuracy}, rel=1e-4)
    assert made.evaluate(rows(DATA, 0, 1)).keys() == {"loss", "accuracy"}
    assert_same(made.predict(DATA["x"], 7), {"logits": logits}, 1e-4)


@scenario
def accumulation_clipping_and_ignored_targets():
    data = {**DATA, "target": np.where(np.arange(15) // 4 == 1, -100, DATA["target"])}
    options = {"optimizer": optim.SGD(0.1, momentum=0.9, clip_norm=0.5), "accumulate": 2}
    fitted_alike(options, data, epochs=2, batch_size=7, shuffle=False, validation=DATA)
    fitted_alike(options, [rows(data, 0, 5), rows(data, 4, 8), rows(data, 8, 9)], epochs=2)


@scenario
def metrics_are_those_of_all_rows():
    from scipy.special import softmax
    from sklearn.metrics import f1_score, jaccard_score, roc_auc_score

    def median_margin(scores, target):
        return np.median(scores[np.arange(len(target)), target] - scores.mean(1))

    data = {"x": mlp.data(43)["x"], "target": np.arange(43) % 10}  # one rank's last share is empty
    logits, loss, _ = mlp_by_hand(stored(mlp.build()), data)
    true, found = data["target"], logits.argmax(1)
    expected = {
        "loss": loss,
        "accuracy": np.mean(found == true),
        "f1": f1_score(true, found, average="macro"),
        "iou": jaccard_score(true, found, average="macro"),
        "top3": (logits.argsort(1)[:, -3:] == true[:, None]).any(1).mean(),
        "auroc": roc_auc_score(true, softmax(logits, 1), multi_class="ovr"),
        "perplexity": np.exp(loss),
        "median_margin": median_margin(logits, true),
    }
    options = {"metrics": ["f1", "iou", "top3", "auroc", "perplexity", median_margin]}
    assert together(**options).evaluate(data, 7) == pytest.approx(expected, rel=1e-4)
    watching = {"validate_every": 2, "monitor": "auroc", "patience": 2, "keep_best": True}
    fitted_alike(options, DATA, epochs=3, batch_size=7, validation=data, **watching)


@scenario
def clipping_keeps_ranks_equal_though_they_sum_in_different_orders():
    with mock.patch.object(targets, "CPU", replace(targets.CPU, longest_sum=(1 << 18, 50)[RANK])):
        made = together(optimizer=optim.SGD(1.0, clip_norm=0.01), accumulate=2)
    made.fit(DATA, epochs=12, batch_size=5)
    np.testing.assert_array_equal(*on_both(made.parameters.vector))


@scenario
def a_forked_child_is_refused_and_disturbs_nobody():
    with small_buckets():
        made = together(kernels="native")
    made.step(DATA)

    def step():
        with pytest.raises(OrtgradError, match="forked"):
            made.step(DATA)
        made.close()

    in_a_fork(step)
    assert np.isfinite(made.step(DATA))


@scenario
def a_fixed_batch_size_is_each_ranks():
    made, alone = together(fixed_batch(6), optimizer="sgd"), trainer(optimizer="sgd")
    made.fit(DATA), alone.fit(DATA, batch_size=12)
    assert_same(made.parameters, alone.parameters, 1e-6)


@scenario
def embedding_rows():
    batches = [token_batch(0), rows(token_batch(1), 0, 1), token_batch(2)]
    options = {"model": embedding(), "loss": "mse", "optimizer": optim.SGD(0.1, clip_norm=1.0)}
    fitted_alike(options, batches, epochs=2)
    fitted_alike(options | {"optimizer": optim.SparseAdam(0.1), "train": "table"}, batches)


@scenario
def running_statistics_are_averaged_by_rows():
    made, start = together(stateful(), optimizer=optim.SGD(0.0)), stored(stateful())
    made.fit([rows(DATA, 0, 7), rows(DATA, 7, 10), rows(DATA, 10, 11)])
    h, mean = DATA["x"] @ start["w1"], start["mean"]
    # A share of one row leaves them alone: the second rank's in one batch, and all of the last.
    for batch, share in ((h[:7], 1), (h[7:9], 2 / 3)):
        mean = mean + 0.1 * share * (batch.mean(0) - mean)
    first, second = on_both(made.predict(DATA["x"])["logits"])
    assert np.isfinite(first).all() and np.array_equal(first, second)
    made.export("stateful.onnx")
    if RANK == 0:
        np.testing.assert_allclose(stored("stateful.onnx")["mean"], mean, atol=1e-6)


@scenario
def each_rank_drops_other_elements():
    options = {"model": stateful(), "batch_norm": "frozen"}
    joint = together(**options, random_seed=5 + RANK).step(DATA)
    assert joint != pytest.approx(trainer(**options, random_seed=5).step(DATA), rel=1e-3)
    assert together(**options, random_seed=5).step(DATA) == joint


@scenario
def all_skip_a_step_that_is_not_finite_on_one():
    made = together()
    with pytest.warns(RuntimeWarning, match="not finite"):
        made.step({**DATA, "x": np.full_like(DATA["x"], 3e38 * RANK)})
    assert made.steps == 0
    assert_same(made.parameters, stored(mlp.build()))
    assert np.isfinite(made.step(DATA)) and made.steps == 1


@scenario
def an_overflow_on_one_rank_lowers_the_loss_scale_on_both():
    made = together(precision="fp16")
    before = made.loss_scale
    made.fit([{**rows(DATA, 0, 8), "x": DATA["x"][:8] * np.repeat([1, 1000], 4)[:, None]}])
    assert (made.steps, made.loss_scale) == (0, before / 2)


@scenario
def all_stop_early_together():
    wrong = {**DATA, "target": (DATA["target"] + 1) % 10}
    fitting = {"epochs": 9, "batch_size": 7, "validation": wrong, "patience": 2, "keep_best": True}
    assert len(fitted_alike({"optimizer": optim.SGD(0.1)}, DATA, **fitting)) < 9
    made = together()
    made.fit(DATA, 9, 7, callbacks=[OnRankOne(2, lambda: True)])
    assert made.steps == 2


@scenario
def a_signal_to_one_rank_saves_and_ends_both():
    made = together()
    for step, number, ending in [(2, signal.SIGINT, KeyboardInterrupt), (4, 15, SystemExit)]:
        send = OnRankOne(step, lambda number=number: signal.raise_signal(number))
        with pytest.raises(ending):
            made.fit(DATA, 9, 7, callbacks=[send], checkpoint="signalled", checkpoint_every=0)
        alone = trainer()
        alone.load_checkpoint("signalled")
        assert made.steps == alone.steps == step


@scenario
def only_rank_zero_writes():
    made, folder = together(), Path(f"written{RANK}")
    made.fit(DATA, checkpoint=folder / "a", callbacks=[JsonLog(folder / "b")])
    made.export(folder / "c")
    assert sorted(path.name for path in folder.glob("*")) == ([] if RANK else ["a", "b", "c"])
    with pytest.raises(OrtgradError, match=r"ranks disagree.*resuming"):
        made.fit(DATA, checkpoint=folder / "a", resume=True)


@scenario
def ranks_that_disagree_are_told():
    with pytest.raises(OrtgradError, match=r"ranks disagree.*new trainer"):
        together(mlp.build(seed=RANK), freeze="fc1.*")
    made = together()
    with pytest.raises(OrtgradError, match=f"ranks disagree.*batch_size {4 + RANK}"):
        made.fit(DATA, batch_size=4 + RANK)
    with pytest.raises(OrtgradError, match="ranks disagree"):
        made.fit([DATA] * (1 + RANK))
    with pytest.raises(OrtgradError, match="ranks disagree"):
        made.evaluate(DATA) if RANK else made.step(DATA)
    made.learning_rate = 0.1 + RANK
    with pytest.raises(OrtgradError, match=r"ranks disagree.*learning rate"):
        made.step(DATA)


def small_buckets(elements=1):
    return mock.patch.object(buckets, "BUCKET_ELEMENTS", elements)


@scenario
def buckets_give_one_processs_weights():
    with small_buckets():
        grouped = optim.SGD(0.1, momentum=0.9, clip_norm=0.5, groups={"*.bias": {"lr": 0.3}})
        for options in [
            {"optimizer": grouped, "accumulate": 2},
            {"optimizer": grouped, "recompute": "auto", "shard": True},
        ]:
            fitted_alike(options | {"kernels": "native"}, DATA, epochs=2, batch_size=7)
        made = together(fixed_batch(6), optimizer="sgd", kernels=("native", "portable")[RANK])
        alone = trainer(optimizer="sgd")
        made.fit(DATA), alone.fit(DATA, batch_size=12)
        assert made._engine.distribution.buckets.signals == (RANK == 0)
        assert_same(made.parameters, alone.parameters, 1e-6)


@scenario
def buckets_give_the_same_bits_whoever_is_late():
    def gradients(late):
        group, average = made._engine.group, made._engine.group.average

        def slowly(*arguments):
            time.sleep(0.05 * (late == RANK))
            average(*arguments)

        with mock.patch.object(group, "average", slowly):
            return made.gradients(rows(DATA, 3, 8) if RANK else rows(DATA, 0, 3))

    with small_buckets():
        made = together(kernels="native")
    assert_same(
        first := gradients(None), mlp_by_hand(stored(mlp.build()), rows(DATA, 0, 8))[2], 1e-5
    )
    for late in (0, 1):
        assert_same(gradients(late), first)


@scenario
def a_pass_that_fails_after_its_first_bucket_changes_no_rank():
    def run_and_fail(*arguments, run=Program.run):
        results = run(*arguments)
        if RANK:
            raise OrtgradError("out of memory")
        return results

    with small_buckets():
        made = together(kernels="native")
    expected = "out of memory" if RANK else "backward pass of rank 1 failed"
    with (
        mock.patch.object(Program, "run", run_and_fail),
        pytest.raises(OrtgradError, match=expected),
    ):
        made.step(DATA)
    assert_same(made.parameters, stored(mlp.build()))
    assert np.isfinite(made.step(DATA)) and made.steps == 1


@scenario
def a_ranks_own_error_is_no_lost_contact():
    import torch

    group = together()._engine.group
    for error, expected in [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "smaller batch"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "GPU faulted"),
        (RuntimeError("CUDA error: the launch timed out and was terminated"), "GPU faulted"),
        (torch.distributed.DistBackendError("NCCL error: Duplicate GPU detected"), "Duplicate GPU"),
    ]:
        failing = mock.patch.object(torch.distributed, "all_reduce", side_effect=error)
        with failing, pytest.raises(OrtgradError, match=f"failed in an exchange.*{expected}"):
            group.barrier("here")


def divided_bytes(made):
    state = made._state
    buffers = {e.buffer for e in state.layout.saved.values() if e.shape and e.role != "parameter"}
    return sum(state.flat[name].nbytes for name in buffers)


@scenario
def sharded_ranks_give_one_processs_weights_with_half_the_state_each():
    groups = {"*.bias": optim.Adagrad(0.1, initial_accumulator_value=0.5)}
    mixed = optim.AdamW(0.01, eps=1e-3, groups=groups, clip_norm=0.5)
    for options in [
        {"optimizer": optim.AdamW(0.01, eps=1e-3)},
        {"optimizer": mixed, "accumulate": 2},
    ]:
        with small_buckets(500):
            fitted_alike(options | {"shard": True}, DATA, epochs=3, batch_size=7, validation=DATA)
        made, alone = together(**options, shard=True), trainer(**options)
        sizes = on_both(divided_bytes(made))
        assert sum(sizes) == divided_bytes(alone) and max(sizes) < 0.51 * sum(sizes)


@scenario
def every_sharded_rank_has_the_whole_moving_average():
    options = {"optimizer": optim.SGD(0.1, groups={"*.bias": {"lr": 0.3}}), "ema": 0.6}
    with together(**options, shard=True) as made, trainer(**options) as alone:
        for each in (made, alone):
            each.fit(DATA, epochs=2, batch_size=7)
        assert_same(made.averaged_weights, alone.averaged_weights, 1e-5)


@scenario
def sharded_gradients_are_whole_when_read_and_are_checked_together():
    made, weights = (
        together(optimizer=optim.SGD(0.1, momentum=0.9), shard=True),
        stored(mlp.build()),
    )
    _, _, expected = mlp_by_hand(weights, rows(DATA, 0, 8))
    gradients = made.gradients(rows(DATA, 3, 8) if RANK else rows(DATA, 0, 3))
    assert_same(gradients, expected, 1e-5)
    for spoilt in (0, -1):  # in one shard, and then in the other
        vector = gradients.vector.copy()
        vector[spoilt] = np.inf
        with pytest.warns(RuntimeWarning, match="not finite"):
            made.apply_gradients(vector)
    made.apply_gradients(gradients)
    assert_same(made.parameters, {n: weights[n] - 0.1 * expected[n] for n in weights}, 1e-5)
    np.testing.assert_array_equal(*on_both(made.parameters.vector))


@scenario
def sparse_gradients_count_once_in_the_norm_of_shards():
    batches = [token_batch(0), rows(token_batch(1), 0, 1), token_batch(2)]
    options = {"model": embedding(), "loss": "mse", "shard": True}
    fitted_alike(options | {"optimizer": optim.SGD(0.1, clip_norm=0.01)}, batches)
    fitted_alike(options | {"optimizer": optim.SparseAdam(0.1), "train": "table"}, batches)


@scenario
def sharded_checkpoints_go_to_one_process_and_back_between_updates():
    options = {"optimizer": optim.AdamW(0.01, eps=1e-3), "accumulate": 2}
    made, alone, unbroken = together(**options, shard=True), trainer(**options), trainer(**options)
    for _ in range(9):
        unbroken.step(DATA)
    for turn, (ours, following) in enumerate([(made, alone), (alone, made), (made, None)]):
        for _ in range(3):
            ours.step(DATA)
        ours.save_checkpoint(f"turn{turn}-{RANK}")
        on_both(0)
        if following:
            following.load_checkpoint(f"turn{turn}-0")
    assert made.steps == 4
    assert_same(made.parameters, unbroken.parameters, 1e-5)
    with pytest.raises(OrtgradError, match="ranks disagree"):
        made.step(DATA) if RANK else made.save_checkpoint("by one rank")


@scenario
def a_silent_rank_is_given_up():
    import torch

    from ortgrad.trainer.distributed import TorchGroup

    torch.distributed.barrier()
    group = TorchGroup(CPU, timeout=8)
    if RANK == 0:
        with pytest.raises(OrtgradError, match="silent for 8 s"):
            group.barrier("nobody")
    torch.distributed.barrier()


def killed_in_the_second_epoch():
    kill = OnRankOne(5, lambda: os.kill(os.getpid(), signal.SIGKILL))
    made = together(optimizer=optim.SGD(0.1, momentum=0.9), shard=True)
    made.fit(DATA, 3, 7, callbacks=[kill], checkpoint="killed", checkpoint_every=2)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    endings = {}
    for run in SCENARIOS:
        try:
            run()
            endings[run.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            endings[run.__name__] = traceback.format_exc()
            break  # the ranks may be out of step from here on
    Path(f"endings{RANK}.json").write_text(json.dumps(endings))
    if set(endings.values()) == {"passed"}:
        killed_in_the_second_epoch()
