"""Bad input as a user meets it: one message, status 2, no training, and no file changed."""

import json
import os
import pickle
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import mlp
from ortgrad.cli import main
from tests.graphs import normal, parse

WHOLE = mlp.build().SerializeToString()
DATA = mlp.data(16)
TRAIN = "train model.onnx --data data.npz -o out.onnx --threads 1"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(WHOLE)
    Path("out.onnx").write_bytes(b"an earlier result")
    np.savez("data.npz", **DATA)


@pytest.fixture
def refusal(capsys):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def run(line):
        before = contents()
        status = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert (status, out, err.count("Error:")) == (2, "", 1)
        assert "Traceback" not in err and "Epoch" not in err
        assert contents() == before
        return err

    return run


def small(body, opset=21):
    model = parse(f"m (float[2] x) => (float[2] y) {{ {body} }}", opset, w=normal(2))
    return model.SerializeToString()


def with_external_data(location):
    model = onnx.load_from_string(small("y = Mul(x, w)"))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


BAD_MODELS = {
    "is empty": b"",
    "cut short": WHOLE[:2000],
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "PyTorch": pickle.dumps({}),
    ".ort format": b"\x14\0\0\0ORTM",
    "cycle": small("a = Add(x, y) y = Mul(a, w)"),
    '"nowhere"': small("y = Mul(nowhere, w)"),
    "older opset": small("y = Mul(x, w)", opset=999),
    "which is missing": with_external_data("absent.data"),
    "has 4 bytes": with_external_data("short.data"),
    "outside the model's folder": with_external_data("../weights.data"),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model_in_every_command(refusal, message):
    Path("model.onnx").write_bytes(BAD_MODELS[message])
    Path("short.data").write_bytes(b"1234")
    for line in (
        "inspect model.onnx",
        "grad model.onnx -o out.onnx",
        "check model.onnx",
        "convert model.onnx -o step",
        "export model.onnx --state data.npz -o out.onnx",
        TRAIN,
    ):
        assert message in refusal(line)


def with_row_7(key, value):
    changed = DATA[key].copy()
    changed[7] = value
    return DATA | {key: changed}


BAD_DATA = {
    'lacks "target"': {"x": DATA["x"]},
    'has "id"': DATA | {"id": DATA["target"]},
    "unequal numbers of rows": DATA | {"target": DATA["target"][:5]},
    "needs [any, 64]": DATA | {"x": DATA["x"][:, :5]},
    "nan in row 7": with_row_7("x", np.nan),
    "is empty": {key: rows[:0] for key, rows in DATA.items()},
    "pickled": DATA | {"target": DATA["target"].astype(object)},
    "10 in row 7": with_row_7("target", 10),
    "-1 in row 7": with_row_7("target", -1),
}


@pytest.mark.parametrize("message", BAD_DATA)
@pytest.mark.parametrize("flag", ["--data", "--validation"])
def test_bad_data(refusal, flag, message):
    np.savez("bad.npz", **BAD_DATA[message])
    assert message in refusal(f"{TRAIN} {flag} bad.npz")


@pytest.mark.parametrize("token", [-1, 5])
def test_a_token_id_out_of_range(refusal, token):
    source = "m (int64[N] ids) => (float[N, 3] logits) { logits = Gather(weight, ids) }"
    onnx.save(parse(source, weight=normal(5, 3)), "model.onnx")
    np.savez("data.npz", ids=[0, 4, token], target=[0, 1, 2])
    assert f"{token} in row 2" in refusal(TRAIN)


def test_harmless_differences_change_nothing():
    data = with_row_7("target", -100)
    results = []
    for floats, integers in (("float32", "int64"), ("float64", "int32")):
        np.savez("data.npz", x=data["x"].astype(floats), target=data["target"].astype(integers))
        assert main(TRAIN.split()) == 0
        results.append(Path("out.onnx").read_bytes())
    assert results[0] == results[1] != WHOLE


def test_an_output_never_takes_the_place_of_a_pipe_or_a_device(refusal):
    os.mkfifo("pipe")
    assert "not a plain file" in refusal(f"{TRAIN} -o pipe")
    assert Path("pipe").is_fifo()


def test_an_output_is_no_input_under_another_name(refusal):
    onnx.save(mlp.build(), "model.onnx", save_as_external_data=True, location="weights")
    Path("link.onnx").symlink_to("model.onnx")
    Path("rules.py").touch()
    for flags in ("-o link.onnx", "--checkpoint weights", "--rules rules.py --log rules.py"):
        assert "also an input" in refusal(f"{TRAIN} {flags}")


def test_a_folder_is_tried_and_its_permissions_are_not_believed(refusal, monkeypatch):
    def touch(path):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(Path, "touch", touch)
    assert "Read-only" in refusal(TRAIN)


def test_more_memory_than_there_is(refusal):
    assert "Out of memory" in refusal(f"{TRAIN} --head {10**15}")


def test_debug_shows_the_traceback(capsys):
    assert main(["inspect", "absent.onnx", "--debug"]) == 2
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.slow
def test_names_stay_plain_in_the_terminal_in_logs_and_in_file_names(capsys):
    model, suffix = mlp.build(), "\x1b[31m\r/../[red]\u202e"
    for node in model.graph.node:
        node.name += suffix
        for names in (node.input, node.output):
            names[:] = [name if name == "x" else name + suffix for name in names]
    for value in (*model.graph.initializer, *model.graph.output):
        value.name += suffix
    onnx.save(model, "model.onnx")
    for line, status in {
        "inspect model.onnx": 0,
        "grad model.onnx -o out.onnx": 0,
        "grad model.onnx -o out.onnx --wrt fc1.weight": 2,
        "check model.onnx": 0,
        "convert model.onnx -o step --json": 0,
        f"{TRAIN} --stop hidden* --profile --log log.jsonl": 0,
    }.items():
        assert main(line.split()) == status
        shown = "".join(capsys.readouterr())
        assert "[red]" in shown and shown.replace("\n", "").isprintable()
    assert json.loads(Path("out.trace.json").read_text())
    assert Path("log.jsonl").read_text().replace("\n", "").isprintable()
    assert {path.as_posix() for path in Path().rglob("*.*")} == {
        *("model.onnx", "data.npz", "out.onnx", "out.trace.json", "log.jsonl"),
        *("step/step.onnx", "step/eval.onnx", "step/state.safetensors"),
    }
