"""A folder that holds the training and the validation data."""

import numpy as np
import pytest

from ortgrad.data.sources.folders import find_splits, images_and_masks
from tests.trainer.common import DATA, rows, trainer


def touch(folder, files):
    for name in files.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("train.csv val.csv test.csv README.md", ("train.csv", "val.csv")),
        ("x_train.jsonl x_dev.jsonl train/1/a.wav dev/2/b.wav", ("x_train.jsonl", "x_dev.jsonl")),
        ("Train/cat/a.png Valid/cat/b.png .cache/c", ("Train", "Valid")),
        ("train/cat/a.png train/dog/a.png val/cat/b.png train.csv", ("train", "val")),
        ("train/x.npy validation/x.npy", ("train", "validation")),
        ("train/cat/a.png test/cat/a.png", ("train", None)),
        ("train/images/a.png train/masks/a.png val/images/a.png", ("train", "val")),
        ("images/train/a.png images/val/a.png masks/train/a.png", ("images/train", "images/val")),
        ("train/a.png car/a.png", None),
        ("train/a.png test/a.png", None),
        ("cat/a.png cat/b.png dog/a.png train.csv val.csv", None),
        ("train-0.parquet train-1.parquet", None),
    ],
)
def test_splits_are_told_from_classes_and_shards(tmp_path, files, expected):
    touch(tmp_path, files)
    found = find_splits(tmp_path, None, labelled=True)
    assert (found and found[:2]) == (expected and tuple(x and tmp_path / x for x in expected))


def test_the_masks_of_a_split_may_lie_beside_all_images(tmp_path):
    touch(tmp_path, "images/val/a.png annotations/val/a.png")
    assert images_and_masks(tmp_path / "images/val")[1] == tmp_path / "annotations/val"


def test_fit_validates_on_the_split_and_names_what_it_leaves_out(tmp_path, caplog):
    parts = {"train": rows(DATA, 0, 20), "val": rows(DATA, 20, 30), "test": rows(DATA, 30, 40)}
    for name, part in parts.items():
        np.savez(tmp_path / name, **part)
    assert trainer().fit(tmp_path) == trainer().fit(parts["train"], validation=parts["val"])
    assert 'leaving out "test.npz"' in caplog.text
    assert trainer().fit(tmp_path, validation=0.5) == trainer().fit(parts["train"], validation=0.5)
    assert 'leaving out "val.npz" and "test.npz"' in caplog.text
