import threading

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import Field, Sampler, find_classes, open_data, prefetch
from tests.data.common import LABEL, X, arrays


def data(rows=10):
    return open_data(arrays(rows), [X, LABEL])


def stream():
    return open_data([batch.arrays for batch in data().batches(Sampler(4))], [X, LABEL])


def rows_of(batches):
    return [(batch.arrays["x"][:, 0] // 2).astype(int).tolist() for batch in batches]


@pytest.mark.parametrize("make", [data, stream])
def test_the_last_batch_is_short(make):
    assert rows_of(make().batches(Sampler(4))) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert [batch.position for batch in make().batches(Sampler(4))] == [4, 8, 10]
    assert make().batch_count(Sampler(4)) == 3


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def order(seed, epoch):
        (batch,) = data(30).batches(Sampler(30, seed=seed, epoch=epoch))
        (rows,) = rows_of([batch])
        assert sorted(rows) == list(range(30))
        assert batch.arrays["target"].tolist() == [row % 3 for row in rows]
        return tuple(rows)

    assert order(1, 2) == order(1, 2)
    assert len({order(seed, epoch) for seed in (-1, 0, 1) for epoch in (0, 1, 2)}) == 9


@pytest.mark.parametrize("make", [data, stream])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_any_number_of_ranks_resumes_the_same_batches(make, ranks):
    whole = list(make().batches(Sampler(4, seed=7, epoch=1)))
    for done, batch in enumerate(whole, start=1):
        shares = [
            list(
                make().batches(
                    Sampler(4, seed=7, epoch=1, start=batch.position, rank=rank, ranks=ranks)
                )
            )
            for rank in range(ranks)
        ]
        for expected, *parts in zip(whole[done:], *shares, strict=True):
            assert [[row for part in rows_of(parts) for row in part]] == rows_of([expected])
            assert [part.rows for part in parts] == [len(part) for part in rows_of(parts)]
            assert 0 <= parts[0].rows - parts[-1].rows <= 1
            assert {part.position for part in parts} == {expected.position}


def test_a_split_parts_the_rows():
    kept, held_out = (rows_of(part.batches(Sampler(99)))[0] for part in data().split(0.3, seed=1))
    assert (len(held_out), sorted(kept + held_out)) == (3, list(range(10)))
    assert rows_of(data().split(0.3, seed=1)[1].batches(Sampler(99))) == [held_out]
    assert [part.rows for part in data().split(0.001)] == [9, 1]
    assert [part.rows for part in data().split(0.999)] == [1, 9]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: data().split(1.0), "between 0 and 1"),
        (lambda: data(1).split(0.5), "two rows"),
        (lambda: stream().split(0.5), "cannot be split"),
        (lambda: list(data().batches(Sampler(0))), "positive"),
        (lambda: open_data(3, [X]), "of type int"),
        (
            lambda: list(open_data([arrays(), {}], [X, LABEL]).batches(Sampler(1))),
            "In batch 1 .* lacks",
        ),
    ],
)
def test_bad_requests_are_refused(action, message):
    with pytest.raises(OrtgradError, match=message):
        action()


def test_a_spent_generator_is_an_error_and_not_an_empty_epoch():
    once = open_data(iter([arrays()]), [X, LABEL])
    assert len(list(once.batches(Sampler(1)))) == 1
    with pytest.raises(OrtgradError, match="only once"):
        list(once.batches(Sampler(1, epoch=1)))


def test_classes_are_found_without_a_model():
    for source in (arrays(), tuple(arrays().values()), [arrays(2), arrays(3)]):
        assert find_classes(source) == ["0", "1", "2"]
    assert find_classes({"x": [1, 2, 3], "label": ["b", "a", "b"]}) == ["a", "b"]


def test_prefetching_runs_ahead_hands_errors_on_and_leaves_no_thread():
    second_is_ready = threading.Event()

    def batches():
        yield 1
        second_is_ready.set()
        yield 2
        raise OrtgradError("broken")

    before = threading.active_count()
    ahead = prefetch(batches(), threading.Lock())
    assert next(ahead) == 1
    assert second_is_ready.wait(60)
    assert next(ahead) == 2
    with pytest.raises(OrtgradError, match="broken"):
        next(ahead)
    left_early = prefetch(data().batches(Sampler(1)), threading.Lock())
    next(left_early)
    left_early.close()
    assert threading.active_count() == before
    assert rows_of(prefetch(data().batches(Sampler(4)), threading.Lock())) == rows_of(
        data().batches(Sampler(4))
    )


@pytest.mark.slow
def test_a_shuffling_pytorch_loader_resumes():
    torch = pytest.importorskip("torch")
    x, y = map(torch.from_numpy, arrays().values())
    tensors = torch.utils.data.TensorDataset(x.bfloat16().requires_grad_(), y)
    loader = torch.utils.data.DataLoader(tensors, batch_size=4, shuffle=True)
    opened = open_data(loader, [X, LABEL])
    whole = rows_of(opened.batches(Sampler(1, seed=0)))
    assert sorted(np.concatenate(whole)) == list(range(10))
    assert rows_of(opened.batches(Sampler(1, seed=0, start=4))) == whole[1:]
    assert rows_of(opened.batches(Sampler(1, seed=0, epoch=1))) != whole
    assert loader.sampler.generator is None

    sampler = torch.utils.data.DistributedSampler(tensors, num_replicas=2, rank=0)
    sharded = open_data(torch.utils.data.DataLoader(tensors, sampler=sampler), [X, LABEL])
    with pytest.raises(OrtgradError, match="DistributedSampler"):
        next(sharded.batches(Sampler(1, ranks=2)))


def test_a_batch_that_is_not_rows_is_not_divided_among_ranks():
    edges = Field("edges", np.dtype("int64"), (2, None), per_row=False)
    graphs = open_data([{**arrays(4), "edges": np.zeros((2, 5), np.int64)}], [X, LABEL, edges])
    assert next(graphs.batches(Sampler(1))).rows == 4
    with pytest.raises(OrtgradError, match=r"cannot be divided.*edges"):
        next(graphs.batches(Sampler(1, ranks=2)))


@pytest.mark.slow
@pytest.mark.parametrize("argument", ["batch_sampler", "sampler"])
def test_a_batch_sampler_gives_every_row_once(argument, caplog):
    torch = pytest.importorskip("torch")
    tools = torch.utils.data
    tensors = tools.TensorDataset(*map(torch.from_numpy, arrays(20).values()))

    def rows(sampler=None, **place):
        batched = tools.BatchSampler(sampler or tools.RandomSampler(tensors), 4, drop_last=False)
        size = 1 if argument == "batch_sampler" else None
        loader = tools.DataLoader(tensors, size, **{argument: batched})
        return np.concatenate(
            rows_of(open_data(loader, [X, LABEL]).batches(Sampler(1, **place)))
        ).tolist()

    assert rows(seed=0, start=8) == rows(seed=0)[8:]
    for seed in (0, None):
        shares = [rows(seed=seed, rank=rank, ranks=2) for rank in (0, 1)]
        assert sorted(shares[0] + shares[1]) == list(range(20))
    assert not caplog.text
    rows(tools.RandomSampler(tensors, generator=torch.Generator()), seed=0, start=8)
    assert "as before the run stopped" in caplog.text
    with pytest.raises(OrtgradError, match="DistributedSampler"):
        rows(tools.DistributedSampler(tensors, num_replicas=2, rank=0), ranks=2)


def test_an_order_that_cannot_be_fixed_is_reported_where_it_matters(caplog):
    list(stream().batches(Sampler(1, ranks=2)))
    list(open_data(iter([arrays()]), [X, LABEL]).batches(Sampler(1)))
    assert not caplog.text
    list(open_data(iter([arrays()]), [X, LABEL]).batches(Sampler(1, ranks=2)))
    assert "on every rank" in caplog.text
