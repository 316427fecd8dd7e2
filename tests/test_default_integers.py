"""NumPy 1.x on Windows makes Python's integers 32 bits wide, where ONNX wants 64."""

import sys
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

import ortgrad
from ortgrad import optim
from tests.gradient_builders.samples import all_samples
from tests.oracle import is_float
from tests.trainer.common import (
    DATA,
    assert_same,
    embedding,
    fixed_batch,
    stateful,
    token_batch,
    trainer,
)

pytestmark = pytest.mark.slow

# The functions that choose a type, each with the position of its dtype argument.
CONSTRUCTORS = {"array": 1, "asarray": 1, "ascontiguousarray": 1, "full": 2, "arange": 3}


def is_python_integers(value):
    if isinstance(value, list | tuple | range):
        return all(map(is_python_integers, value))
    return isinstance(value, int) and -(2**31) <= value < 2**31


def narrowing(constructor, position):
    def construct(*args, **kwargs):
        result = constructor(*args, **kwargs)
        package = sys._getframe(1).f_globals["__name__"].partition(".")[0]
        if package not in ("ortgrad", "gradient_builders") or result.dtype != np.int64:
            return result
        dtype = args[position] if len(args) > position else kwargs.get("dtype")
        is_default = dtype is int or (dtype is None and is_python_integers(args[:position]))
        return result.astype(np.int32) if is_default else result

    return construct


@contextmanager
def as_on_windows():
    with pytest.MonkeyPatch.context() as patch:
        for name, position in CONSTRUCTORS.items():
            patch.setattr(np, name, narrowing(getattr(np, name), position))
        yield


def test_the_imitation_narrows_only_default_integers():
    scope = {"__name__": "ortgrad.example", "np": np}
    with as_on_windows():
        arrays = eval("np.array(1), np.arange(2), np.array(1, np.int64), np.array(2**40)", scope)
    assert [array.dtype for array in arrays] == [np.int32, np.int32, np.int64, np.int64]


def test_the_constants_of_every_operators_gradient_keep_their_types():
    def constant_types(sample):
        wrt = [name for name, x in sample.feed().items() if is_float(x)]
        built = ortgrad.gradient_graph(sample.model(dynamic=True), wrt=wrt)
        return Counter(x.dtype for x in built.to_ir().graph.initializers.values())

    samples = {name: sample for name, sample in all_samples().items() if name.endswith("-0")}
    with as_on_windows():
        narrow = {name: constant_types(sample) for name, sample in samples.items()}
    assert narrow == {name: constant_types(sample) for name, sample in samples.items()}


@pytest.mark.parametrize(
    ("model", "options", "data"),
    [
        (stateful, {}, DATA),
        (lambda: fixed_batch(6), {}, DATA),
        (embedding, {"loss": "mse", "optimizer": optim.SGD(0.1)}, token_batch(0)),
    ],
    ids=["dropout", "padded batches", "sparse gradient"],
)
def test_training_gives_the_same_results(model, options, data):
    def results():
        made = trainer(model(), **options)
        made.fit(data, epochs=2)
        return {**made.parameters, **made.evaluate(data), **made.predict(data)}

    with as_on_windows():
        narrow = results()
    assert_same(narrow, results())
