import sys

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import Field, Sampler, open_data
from tests.data.common import IDS, LABEL, X, arrays, read, write


@pytest.fixture(params=["npz", "npy"])
def save(request, tmp_path):
    def save(values):
        if request.param == "npz":
            np.savez(tmp_path / "data.npz", **values)
            return tmp_path / "data.npz"
        for name, value in values.items():
            np.save(tmp_path / f"{name}.npy", value)
        return tmp_path

    return save


def test_files_are_read_and_converted(save):
    x, y = arrays().values()
    batch, _ = read(save({"x": x.astype(np.float64), "y": y.astype(np.uint8)}), target="y")
    np.testing.assert_array_equal(batch["x"], x, strict=True)
    np.testing.assert_array_equal(batch["target"], y, strict=True)
    assert type(batch["x"]) is np.ndarray


def test_text_labels_become_classes(save):
    batch, found = read(save(arrays(3) | {"target": ["dog", "cat", "dog"]}))
    assert (batch["target"].tolist(), found.classes) == ([1, 0, 1], ("cat", "dog"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"x": arrays()["x"]}, 'lacks "target"'),
        (arrays() | {"id": np.arange(10)}, 'has "id"'),
        (arrays() | {"target": [0, 1]}, "unequal"),
        (arrays() | {"x": np.ones((10, 3))}, "shape"),
        (arrays(3) | {"x": [[0, 0], [0, 0], [0, np.nan]]}, "holds nan in row 2"),
        (arrays(3) | {"x": [[0, 0], [1e300, 0], [0, 0]]}, "row 1 .* not a finite float32"),
        (arrays(3) | {"target": [-100, 0, 7]}, "holds 7 in row 2"),
        (arrays(3) | {"target": [0, -1, 0]}, "holds -1 in row 1"),
        (arrays(0), "empty"),
        (arrays(1) | {"x": np.array([{"a": 1}])}, "pickled"),
    ],
)
def test_bad_files_are_refused_when_opened(save, values, message, monkeypatch):
    monkeypatch.setattr("ortgrad.data.arrays._CHECKED_AT_ONCE", 2)
    with pytest.raises(OrtgradError, match=message):
        open_data(save(values), [X, LABEL])


def test_nan_can_be_allowed(save):
    batch, _ = read(save(arrays(1) | {"x": [[np.nan, 1]]}), allow_nan=True)
    np.testing.assert_array_equal(batch["x"], [[np.nan, 1]])


def test_every_batch_gets_a_value_that_has_no_rows(save):
    data = open_data(save(arrays() | {"t": 0.5}), [X, LABEL, Field("t", np.float32, ())])
    assert [batch.arrays["t"].tolist() for batch in data.batches(Sampler(5))] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.npz", None, "Cannot read"),
        ("data.npz", "", "empty"),
        ("data.npz", b"\x80\x04N.", "not a NumPy file"),
        ("data.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("data.xlsx", "PK", "not a kind of data"),
    ],
)
def test_unreadable_files(tmp_path, name, content, message):
    if content is not None:
        write(tmp_path / name, content)
    with pytest.raises(OrtgradError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.csv", "pyarrow", "tables"), ("a.jsonl", "tokenizers", "text"), ("", "PIL", "images")],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
    write(tmp_path / (name or "a.png"), '{"text": "a", "label": 0}')
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(OrtgradError, match=rf'pip install "ortgrad\[{extra}\]"'):
        read(tmp_path / name, [IDS, LABEL])
