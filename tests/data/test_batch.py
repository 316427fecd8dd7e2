from collections import UserDict
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import BatchChecker, Field, fixed_batch_size, pad_batch
from tests.data.common import LABEL, X, arrays


class DeviceTensor:
    def __init__(self, *shape):
        self.shape = shape

    def __dlpack_device__(self):
        return (2, 0)


def test_a_right_batch_is_not_copied():
    check, batch = BatchChecker([X, LABEL]), arrays()
    for _ in range(2):
        assert all(value is batch[name] for name, value in check(batch).items())


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: {"x": x.astype(np.float64), "target": y.astype(np.int32)},
        lambda x, y: {"x": x.astype(">f4"), "target": y.astype(np.float32)},
        lambda x, y: {"x": x.astype(ml_dtypes.bfloat16), "target": y.astype(np.uint64)},
        lambda x, y: {"x": np.asfortranarray(x), "target": y[:, None]},
        lambda x, y: {"x": x.tolist(), "target": y.tolist()},
        lambda x, y: UserDict(x=x, labels=y),
        lambda x, y: (x, y),
    ],
)
def test_harmless_differences_are_converted(change):
    check, batch = BatchChecker([LABEL, X]), arrays()
    check(batch)
    for name, value in check(change(*batch.values())).items():
        np.testing.assert_array_equal(value, batch[name].astype(value.dtype), strict=True)
        assert value.dtype == {"x": np.float32, "target": np.int64}[name]
        assert value.flags.c_contiguous


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": None}, 'lacks "target"'),
        ({"id": [1, 2, 3]}, 'has "id", which the model does not take'),
        ({"target": [0]}, '"x" has 3, "target" has 1'),
        ({"x": np.ones((3, 5))}, r"shape \[3, 5\], but the model needs \[any, 2\]"),
        ({"x": [[1, 2], [3], [4, 5]]}, "cannot be made an array"),
        ({"x": np.full((3, 2), "a")}, "values of type"),
        ({"x": np.ones((3, 2), complex)}, "values of type"),
        ({"x": np.ones((0, 2)), "target": []}, "empty"),
        ({"target": np.array([0, 3, 1])}, "holds 3 in row 1 .* 0 to 2"),
        ({"target": np.array([-100, 0, -1])}, "holds -1 in row 2"),
        ({"target": [0, 0.5, 1]}, "holds 0.5 in row 1"),
        ({"target": [0, 1, np.nan]}, "holds nan in row 2"),
    ],
)
def test_bad_batches_are_refused_after_a_good_one(change, message):
    check = BatchChecker([X, LABEL])
    check(arrays(3))
    with pytest.raises(OrtgradError, match=message):
        check({name: value for name, value in (arrays(3) | change).items() if value is not None})


def test_an_integer_that_would_wrap_is_refused():
    with pytest.raises(OrtgradError, match="holds 4294967297 in row 0"):
        BatchChecker([Field("ids", np.int32, valid=range(5))])({"ids": np.array([2**32 + 1])})


def test_a_target_is_reshaped_and_never_left_to_broadcast():
    check = BatchChecker([Field("target", np.float32, ("batch", 1), target=True)])
    for _ in range(2):
        assert check({"target": np.ones(4, np.float32)})["target"].shape == (4, 1)


def test_keys_without_a_batch_axis_and_optional_ones():
    edges = Field("edges", np.int64, (2, None), per_row=False)
    check = BatchChecker([X, edges, Field("t", np.float32, ()), replace(LABEL, optional=True)])
    batch = check({"x": np.ones((5, 2)), "edges": np.ones((2, 7), int), "t": 0.5})
    assert {name: a.shape for name, a in batch.items()} == {"x": (5, 2), "edges": (2, 7), "t": ()}


def test_device_tensors_pass_through():
    check, tensor = BatchChecker([X, LABEL]), DeviceTensor(3, 2)
    assert check({"x": tensor, "target": [0, 1, 2]})["x"] is tensor
    with pytest.raises(OrtgradError, match="shape"):
        check({"x": DeviceTensor(3, 4), "target": [0, 1, 2]})


def test_padding_to_a_fixed_batch_size():
    fields = [replace(X, shape=(4, 2)), LABEL]
    assert (fixed_batch_size(fields), fixed_batch_size([X, LABEL])) == (4, None)
    padded = pad_batch(arrays(3), fields, 4)
    assert padded["x"][:, 0].tolist() == [0, 2, 4, 0]
    assert padded["target"].tolist() == [0, 1, 2, -100]
    padded = pad_batch(arrays(0), fields, 4)
    assert (padded["x"].shape, padded["target"].tolist()) == ((4, 2), [-100] * 4)
    with pytest.raises(OrtgradError, match="exported for 4"):
        pad_batch(arrays(5), fields, 4)
