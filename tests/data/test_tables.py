import json
import tracemalloc
from dataclasses import asdict, replace

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import Field, find_classes, open_data
from tests.data.common import LABEL, X, read, write

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

CLEAN = "a,b,kind\n1.5,1200,thé\n-2.25,3,café\n"
EXPECTED = {"x": [[1.5, 1200], [-2.25, 3]], "target": [1, 0]}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
VALUE = Field("target", np.float32, ("batch", 1), target=True)
SAME_TABLE = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": 'a,b,kind\n"1,5",1200,thé\n"-2,25",3,café',
    "thousands points": SEMICOLONS.replace("1200", "1.200"),
    "thousands spaces": SEMICOLONS.replace("1200", "1\u00a0200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "true minus": CLEAN.replace("-", "−"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "separate accents": CLEAN.replace("é", "e\u0301"),
    "title": "Drinks, by kind\n\n" + SEMICOLONS,
    "padded title": "Kind,,\n,,\n" + CLEAN,
    "excel hint": "sep=;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "header case": CLEAN.replace("kind", " KIND"),
    "spaces and quotes": 'a, b, "kind"\n1.5, 1200, "thé"\n-2.25, 3, "café"\n',
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing in the header": CLEAN.replace("kind", "kind,"),
    "trailing in the rows": CLEAN.replace("é", "é,"),
    "pandas index": ",a,b,kind\n0,1.5,1200,thé\n1,-2.25,3,café\n",
    "r row numbers": "a,b,kind\n1,1.5,1200,thé\n2,-2.25,3,café\n",
}


def as_lists(batch):
    return {name: array.tolist() for name, array in batch.items()}


@pytest.fixture
def table(tmp_path):
    def table(content, fields=(X, LABEL), **options):
        if isinstance(content, dict):
            parquet.write_table(pa.table(content), path := tmp_path / "data.parquet")
        else:
            path = write(tmp_path / "data.csv", content)
        batch, found = read(path, fields, **{"target": "kind"} | options)
        return as_lists(batch), found

    return table


@pytest.mark.parametrize("name", SAME_TABLE)
def test_a_table_as_people_save_it(table, name):
    batch, found = table(SAME_TABLE[name])
    assert (batch, found.classes, found.columns) == (EXPECTED, ("café", "thé"), ("a", "b"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "empty below its header"),
        ("1,2,p\n\n \n3,,q", 'column "b", row 5 .* missing'),
        ("1,NaN,p", 'column "b", row 2 .* NaN'),
        ("1,2,p\n1,inf,p", "holds inf in row 3"),
        ("1,2,p\n1,2 kg,p", '"2 kg" in column "b", row 3 .* not a number'),
        ('1,"2,500",p', '"2,500" .* row 2 .* decimal option'),
        ('1,2.5,p\n1,"2,5",p', '"2,5" .* row 3 .* not a number'),
        ("1,2,p\n1,2,p\n1,2\n1,2,p", "Row 4 .* 2 cells where 3"),
        ("1,5,2,p\n3,5,4,q", "Row 2 .* more cells than the header"),
        ('1,2,p\n1,2,"q\n1,2,p', "quotation mark in row 3"),
        ("1,2,p\n1,2,", "label is missing in row 3"),
        ("1,2,0\n1,2,3", "holds 3 in row 3"),
        ("1,2,0\n1,2,-1", "holds -1 in row 3"),
        ("1,2,0.5", "holds 0.5 in row 2"),
        ("1,2,0\n1,2,one", '"one" in row 3 .* others are numbers'),
        ("1,2,cat\n1,2,Cat", '"Cat" in row 3 .* look like one class'),
        ("1,2,cat\n1,2,cat.", "look like one class"),
        ("1,2,p\n1,2,q\n1,2,r\n1,2,s", "4 classes .* room for 3"),
    ],
)
def test_bad_rows_are_named(table, rows, message):
    with pytest.raises(OrtgradError, match=message):
        table("a,b,kind\n" + rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "empty"),
        ("1,2,0\n3,4,1\n", "no header"),
        ("a,b,c\n1,2,0\n", 'no column "kind" .* only "a", "b" and "c"'),
        ("a,kind,kind\n1,2,0\n", "more than one column"),
        ("id,a,b,kind\n7,1,2,0\n", 'takes 2 values per row, .* 3: "id", "a" and "b"'),
        ("a;b;kind\n1.200;2;0\n", "decimal option"),
        (CLEAN.encode("utf-16-le"), "not plain text"),
        ({"a": [1.0, None], "b": [1, 2], "kind": [0, 1]}, 'column "a", row 2 .* missing'),
        ({"a": [[1, 2], [3]], "kind": [0, 1]}, "row 2 .* not as long"),
        ({"a": [b"1"], "b": [1], "kind": [0]}, 'holds "binary"'),
    ],
)
def test_bad_tables_are_refused(table, content, message):
    with pytest.raises(OrtgradError, match=message):
        table(content)


@pytest.mark.parametrize(("decimal", "value"), [(",", 2.5), (".", 2500)])
def test_the_decimal_option_settles_a_doubt(table, decimal, value):
    assert table("a;b;kind\n1;2,500;0", decimal=decimal)[0]["x"] == [[1, value]]


def test_saved_options_read_a_later_file_alike(table):
    saved = json.loads(json.dumps(asdict(table(CLEAN)[1])))
    assert table("Kind,note,B,A\nthé,hello,2,1", **saved)[0] == {"x": [[1, 2]], "target": [1]}
    assert table("b,a\n2,1", [X, replace(LABEL, optional=True)], **saved)[0] == {"x": [[1, 2]]}
    with pytest.raises(OrtgradError, match=r'"milk" in row 2 .* not one of the classes'):
        table("a,b,kind\n1,2,milk", **saved)


def test_classes_may_be_numbers(table):
    assert table("a,b,kind\n1,2,7.0\n1,2,3", classes=[3, 5, 7])[0]["target"] == [2, 0]
    assert table({"x": [[1, 2]], "kind": [5]}, classes=[3, 5, 7])[0]["target"] == [1]


def test_float_targets(table):
    assert table("a;b;kind\n1;2;0,5", [X, VALUE])[0]["target"] == [[0.5]]
    assert table("a,b,kind\n1,2,yes\n1,2,no", [X, VALUE])[0]["target"] == [[1], [0]]
    pair = replace(VALUE, shape=("batch", 2))
    assert table("u,a,b,v\n1,2,3,4", [X, pair], target=["v", "u"])[0]["target"] == [[4, 1]]
    with pytest.raises(OrtgradError, match="cross_entropy"):
        table("a,b,kind\n1,2,p\n1,2,q\n1,2,r", [X, VALUE])


def test_one_input_per_column(table):
    fields = [
        Field("city", object, (None, 1)),
        Field("height__cm_", np.float32, (None, 1)),
        Field("member", np.int64, (None,)),
        LABEL,
    ]
    batch, _ = table("id,Height (cm),member,city,kind\n9,1.5,TRUE,Oslo,2", fields)
    assert batch == {"city": [["Oslo"]], "height__cm_": [[1.5]], "member": [1], "target": [2]}


def test_columns_fill_an_input_with_more_axes(table):
    image = Field("x", np.float32, (8, 1, 2, 2))
    assert table("0,1,2,3,kind\n5,6,7,8,0", [image, LABEL])[0]["x"] == [[[[5, 6], [7, 8]]]]


def test_missing_features_can_be_allowed(table):
    np.testing.assert_equal(table("a,b,kind\n,2,0", allow_nan=True)[0]["x"], [[np.nan, 2]])


def test_parquet(table):
    kind = pa.array(["thé", "café"]).dictionary_encode()
    assert table({"a": [1.5, -2.25], "b": [1200, 3], "kind": kind})[0] == EXPECTED
    assert (
        table({"vector": EXPECTED["x"], "kind": kind, "__index_level_0__": [4, 9]})[0] == EXPECTED
    )


def test_a_parquet_file_may_repeat_a_name_that_is_not_used(tmp_path):
    columns, names = [[1], [2], [0], [7], [8]], ["a", "b", "target", "id", "id"]
    parquet.write_table(pa.table(columns, names), path := tmp_path / "data.parquet")
    assert as_lists(read(path, columns=["a", "b"])[0]) == {"x": [[1, 2]], "target": [0]}


def test_classes_are_found_without_a_model(tmp_path):
    path = write(tmp_path / "data.tsv", SAME_TABLE["tabs"])
    assert find_classes(path, target="kind") == ["café", "thé"]


@pytest.mark.parametrize(
    ("saved_as", "given"),
    [
        ("utf-32", None),
        ("utf-16-be", None),
        ("utf-16-be", "utf-16"),
        ("utf-8", "utf-8"),
        ("mac-roman", "mac-roman"),
    ],
)
def test_encodings(table, caplog, saved_as, given):
    content = ("\ufeff" * saved_as.startswith("utf") + CLEAN).encode(saved_as)
    assert table(content, encoding=given)[1].classes == ("café", "thé")
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "given"),
    [
        (CLEAN.encode("cp1252"), "utf-8"),
        (CLEAN.encode(), "no such encoding"),
        (CLEAN.encode("utf-8-sig") + b"\xe9", None),
        (CLEAN.encode("utf-16")[:-1], None),
        (CLEAN.encode() + "、".encode("shift-jis"), None),
    ],
)
def test_an_encoding_is_never_guessed(table, content, given):
    with pytest.raises(OrtgradError, match="Cannot decode"):
        table(content, encoding=given)


def test_windows_1252_is_announced(table, caplog):
    table(SAME_TABLE["windows"])
    assert "read as Windows-1252" in caplog.text


@pytest.mark.slow
def test_a_csv_file_is_not_copied_many_times(tmp_path):
    row = ",".join(["0.123456"] * 50) + ",1\n"
    path = write(
        tmp_path / "a.csv", ",".join([*map("x{}".format, range(50)), "target\n"]) + row * 9000
    )
    fields = [replace(X, shape=("batch", 50)), LABEL]
    open_data(path, fields)  # imports
    tracemalloc.start()
    try:
        open_data(path, fields)
        _, peak = tracemalloc.get_traced_memory()  # Arrow's one copy of the cells is not traced
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * path.stat().st_size


def test_a_partitioned_parquet_folder(tmp_path, caplog):
    whole = pa.table({"a": [1.5, -2.25], "b": [1200, 3], "kind": ["thé", "café"]})
    parquet.write_to_dataset(whole, tmp_path, partition_cols=["kind"])
    write(tmp_path / "_SUCCESS", "")
    write(tmp_path / "README.md", "Drinks")
    batch, found = read(tmp_path, target="kind")
    assert as_lists(batch) == {name: rows[::-1] for name, rows in EXPECTED.items()}
    assert (found.classes, found.columns) == (("café", "thé"), ("a", "b"))
    assert "README.md" in caplog.text


def test_parquet_shards_are_matched_by_column_name(tmp_path):
    parquet.write_table(pa.table({"a": [1], "b": [2], "target": [0]}), tmp_path / "0.parquet")
    parquet.write_table(pa.table({"target": [1], "b": [4], "a": [0.5]}), tmp_path / "1.parquet")
    assert as_lists(read(tmp_path)[0]) == {"x": [[1, 2], [0.5, 4]], "target": [0, 1]}
    parquet.write_table(pa.table({"a": [1], "target": [0]}), tmp_path / "00.parquet")
    with pytest.raises(OrtgradError, match=r'column "b", row 1 of .*00\.parquet.* missing'):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-00000.parquet", "test-00000.parquet"], "splits"),
        (["split=train/0.parquet", "split=validation/0.parquet"], "splits"),
        (["0.parquet", "_delta_log/0.parquet"], "Delta"),
    ],
)
def test_parquet_files_that_are_not_one_table(tmp_path, names, message):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        parquet.write_table(pa.table({"a": [1], "b": [2], "target": [0]}), tmp_path / name)
    with pytest.raises(OrtgradError, match=message):
        read(tmp_path)
