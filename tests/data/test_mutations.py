"""A damaged data file gives an `OrtgradError`, or batches that the model can take."""

import random
from contextlib import suppress

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import BatchChecker, DataOptions, Field, Sampler, open_data
from tests.data.common import IDS, LABEL, X, arrays, save_tokenizer, write

ROUNDS = 150
PIECES = [
    *(bytes([byte]) for byte in b"\0\xff\n\r\t\"',;.-[]{}e9 "),
    *(b"nan", b"null", b"true", b"1e999", b"9" * 30, b"\xef\xbb\xbf", b"\\ud800", b"[]"),
]


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        stop = rng.choices([start, start + 1, start + 8, len(content)], [4, 8, 2, 1])[0]
        choices = [b"", rng.randbytes(1), rng.choice(PIECES), 2 * content[start:stop]]
        content[start:stop] = rng.choice(choices)
    return bytes(content)


def npz(folder):
    np.savez_compressed(path := folder / "data.npz", **arrays(4))
    return path, path, X, {}


def npy(folder):
    for name, array in arrays(4).items():
        np.save(folder / f"{name}.npy", array)
    return folder, folder / "x.npy", X, {}


def csv(folder):
    pytest.importorskip("pyarrow")
    path = write(folder / "data.csv", 'a,b,target\n1.5,2,cat\n3,-4e1,"dog"\n5,6,cat\n')
    return path, path, X, {}


def semicolons(folder):
    pytest.importorskip("pyarrow")
    path = write(folder / "data.csv", "Title\n\na;b;target\n1,5;1.200;0\n;;\n3;4;1\n")
    return path, path, X, {}


def parquet(folder):
    pa, files = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pa.table({"x": [[1.0, 2.0], [3.0, 4.0]], "target": ["cat", "dog"]})
    files.write_table(table, path := folder / "data.parquet", store_schema=False)
    return path, path, X, {}


def json_lines(folder):
    pytest.importorskip("tokenizers")
    path = write(folder / "a.jsonl", '{"text":"very good","label":1}\n{"text":"bad","label":0}\n')
    return path, path, IDS, {"tokenizer": save_tokenizer(folder)}


def image(folder):
    (folder / "cat").mkdir()
    pytest.importorskip("PIL.Image").new("RGB", (5, 4)).save(path := folder / "cat/a.png")
    return folder, path, Field("x", np.float32, ("batch", 3, 2, 2)), {"image_mean": "imagenet"}


@pytest.mark.parametrize("make", [npz, npy, csv, semicolons, parquet, json_lines, image])
def test_mutated_files(tmp_path, make):
    source, file, field, options = make(tmp_path)

    def read_all():
        return list(
            open_data(source, [field, LABEL], DataOptions(**options)).batches(Sampler(2, seed=0))
        )

    assert read_all()
    valid, rng, read = file.read_bytes(), random.Random(0), []
    for _ in range(ROUNDS):
        file.unlink()  # an earlier round may still map it
        write(file, mutated(valid, rng))
        with suppress(OrtgradError):
            read.append(read_all())
    assert 0 < len(read) < ROUNDS
    check = BatchChecker([field, LABEL])
    for batch in (batch for batches in read for batch in batches):
        for name, array in check(batch.arrays).items():
            assert array is batch.arrays[name]
            assert np.isfinite(array).all()
