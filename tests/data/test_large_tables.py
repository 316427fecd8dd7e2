"""Tables that are read a piece at a time give what they hold, wherever they are cut."""

import csv
import errno
import io
import random
import tempfile
import tracemalloc

import numpy as np
import pytest

from ortgrad import OrtgradError
from ortgrad.data import DataOptions, Field, Sampler, dataset, open_data
from ortgrad.data.sources import records
from tests.data.common import LABEL, X, read, write
from tests.data.text.common import save_lines

pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
delimited = pytest.importorskip("ortgrad.data.sources.delimited")

ROWS = "1,2,0\n" * 40


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(dataset, "WINDOW_BYTES", 64)
    monkeypatch.setattr(records, "BLOCK_BYTES", 32)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 32)


def everything(source, fields=(X, LABEL), **options):
    data = open_data(source, fields, DataOptions(**options))
    (batch,) = data.batches(Sampler(data.rows))
    return {name: array.tolist() for name, array in batch.arrays.items()}, data.options


@pytest.mark.parametrize("seed", range(40))
def test_no_cell_is_cut(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", draw.randrange(12, 40))
    mark, end = draw.choice(",;\t|"), draw.choice(["\n", "\r\n", "\r"])
    pieces = ["a", "é", '"', '""', "\n", mark, f'{mark}"', '"\n', " "]
    rows = [
        [f"<{''.join(draw.choices(pieces, k=draw.randrange(6)))}>" for _ in "ab"] for _ in range(30)
    ]
    text = io.StringIO()
    for row in [["text", "label"], *rows]:
        csv.writer(text, delimiter=mark, lineterminator="\r\n").writerow(row)
    rows.insert(0, ['5" wide', "<>"])  # a mark inside a bare cell opens nothing
    content = text.getvalue().replace("\r\n", f'\r\n5" wide{mark}<>\r\n', 1).replace("\r\n", end)
    encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    path = write(tmp_path / "a.csv", content.encode(encoding))
    file = delimited.Delimited(path, ["text"], None, of_texts=True)
    tables = list(file.tables(draw.choice([1, 7, 50])))
    assert len(tables) > 3
    cells = [[x[n].as_py() for x in table.columns] for table in tables for n in range(table.rows)]
    places = [table.locate(n).split()[1] for table in tables for n in range(table.rows)]
    assert cells == rows
    assert places == [str(number) for number in range(2, len(rows) + 2)]


def as_csv(folder, rows, form="{a},{b},{target}\n", header="Sales\n\na,b,target\n"):
    lines = (form.format(n=n, **row) for n, row in enumerate(rows, 1))
    return write(folder / "a.csv", header + "".join(lines))


def as_parquet(folder, rows):
    parquet.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", 7)
    return folder / "a.parquet"


SOURCES = {
    "csv": as_csv,
    "r": lambda folder, rows: as_csv(folder, rows, "{n},{a},{b},{target}\n", "a,b,target\n"),
    "parquet": as_parquet,
    "frame": lambda _, rows: pa.Table.from_pylist(rows),
    "lines": lambda folder, rows: save_lines(folder / "a.jsonl", rows),
    "lines of lists": lambda folder, rows: save_lines(
        folder / "a.jsonl", [{"x": [row["a"], row["b"]], "target": row["target"]} for row in rows]
    ),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_an_epoch_has_each_row_once_and_resumes(tmp_path, source):
    rows = [{"a": n, "b": n / 2 if n > 30 else 0, "target": n % 2} for n in range(50)]
    data = open_data(source(tmp_path, rows), [X, LABEL])

    def epoch(start):
        batches = [batch.arrays for batch in data.batches(Sampler(8, seed=1, start=start))]
        return np.vstack([np.c_[batch["x"], batch["target"]] for batch in batches]).tolist()

    assert epoch(0) != sorted(epoch(0)) == [[*row.values()] for row in rows]
    assert epoch(16) == epoch(0)[16:]


def test_classes_are_found_in_all_pieces(tmp_path):
    path = write(tmp_path / "a.csv", f"a,b,target\n{ROWS.replace('0', 'yes')}1,2,no\n")
    batch, found = everything(path)
    assert (found.classes, batch["target"]) == (("no", "yes"), [1] * 40 + [0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"a,b,target\n{ROWS}\n1,,0\n", 'column "b", row 43 .* missing'),
        (f"a,b,target\n{ROWS}1,inf,0\n", "row 42 .* not a finite"),
        (f"a,b,target\n{ROWS}1,2,99\n", "row 42"),
        (f"a,b,target\n{ROWS}1,2,other\n", '"other" in row 42 .* others are numbers'),
        (f"a,b,target\n{ROWS}1,2\n", "Row 42 .* has 2 cells"),
        (f'a,b,target\n{ROWS}1,"2,0\n{ROWS}', "[Rr]ow 42"),
        (f'a,b,target\n1.234,2,0\n{ROWS}"1,5",2,0\n', '"1,5" in column "a", row 43'),
        (f"a,b,target,\n{ROWS.replace('0', '0,')}1,2,0,7\n", "first appears in row 42"),
        (f"é,b,target\n{ROWS}".encode() + b"1,2,\xe9\n", "Cannot decode .* as utf-8"),
    ],
    ids=range(9),
)
def test_a_late_fault_is_found_on_opening(tmp_path, content, message):
    with pytest.raises(OrtgradError, match=message):
        open_data(write(tmp_path / "a.csv", content), [X, LABEL])


def test_an_open_quotation_mark_is_refused_without_reading_on(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MOST_LINE_BYTES", 100)
    with pytest.raises(OrtgradError, match=r"Row 42 .* quotation marks"):
        read(write(tmp_path / "a.csv", f'a,b,target\n{ROWS}1,"2,0\n{ROWS * 9}'))


def test_a_late_column_is_refused_only_if_it_would_be_used(tmp_path):
    rows = [{"a": 1, "b": 2, "target": 0}] * 9 + [{"c": 5, "b": 4, "a": 3, "target": 1}]
    path = save_lines(tmp_path / "a.jsonl", rows)
    with pytest.raises(OrtgradError, match='"c" first appears in line 10'):
        everything(path)
    assert everything(path, columns=["a", "b"])[0]["x"] == [[1, 2]] * 9 + [[3, 4]]


def test_lists_that_grow_between_pieces_are_refused(tmp_path):
    rows = [{"x": [1.0] * length, "target": 0} for length in (2, 2, 3)]
    with pytest.raises(OrtgradError, match=r"row 3 .* not as long as the first"):
        read(as_parquet(tmp_path, rows), [Field("x", np.float32, ("batch", "n")), LABEL])


def test_each_file_of_a_pattern_is_read_in_its_own_dialect(tmp_path):
    write(tmp_path / "0.csv", "a,b,target\n1,2,0\n")
    write(tmp_path / "1.csv", "b;a;target\n1.200;1,5;1\n")
    assert everything(tmp_path / "*.csv")[0] == {"x": [[1, 2], [1.5, 1200]], "target": [0, 1]}


def test_a_full_disk_names_the_remedy(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(OrtgradError, match=r"No space left.*TMPDIR"):
        read(write(tmp_path / "a.csv", f"a,b,target\n{ROWS}"))


def test_memory_does_not_follow_the_file(tmp_path, monkeypatch):
    for module, name in (dataset, "WINDOW"), (records, "BLOCK"), (delimited, "BLOCK"):
        monkeypatch.setattr(module, f"{name}_BYTES", 1 << 17)
    monkeypatch.setattr("ortgrad.data.arrays._CHECKED_AT_ONCE", 1 << 15)
    header = ",".join(f"c{n}" for n in range(20))
    path = write(tmp_path / "a.csv", f"{header},target\n" + ("0.123456789," * 20 + "1\n") * 50_000)
    fields = [Field("x", np.float32, ("batch", 20)), LABEL]
    open_data(write(tmp_path / "b.csv", f"{header},target\n{'1,' * 20}1\n"), fields)  # imports
    tracemalloc.start()
    try:
        open_data(path, fields)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50_000 * 20 * 4  # what the numbers alone take
