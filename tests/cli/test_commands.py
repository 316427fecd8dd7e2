import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import typer

from models import mlp
from ortgrad.cli import COMMANDS, app, main
from ortgrad.runtime import Problem, diagnosis
from tests.graphs import normal, parse
from tests.oracle import session

pytestmark = pytest.mark.usefixtures("own_registry")

BLOCKED = parse(
    "m (float[2] x) => (float[2] y) { z = Mul(x, w) [one] a = my.Warp(z) [two] y = my.Twist(a) }",
    w=normal(2),
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with two models, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp.build(), "model.onnx")
    onnx.save(BLOCKED, "blocked.onnx")
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ortgrad", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in names
    assert not names & {"numpy", "onnx", "onnxruntime", "rich", "torch"}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_each_option_once_in_a_short_section(run, command):
    sections = re.split(r"(?m)^\w.*:\n", run(f"{command} --help")[1])[1:]
    listed = [re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", section) for section in sections]
    declared = typer.main.get_command(app).commands[command].params
    flags = [p.opts[0] for p in declared if p.param_type_name == "option"]
    assert sorted(flag for section in listed for flag in section) == sorted([*flags, "--help"])
    assert max(map(len, listed)) <= 15
    assert all(flag.islower() for flag in flags)


def test_inspect(run):
    status, out, _ = run("inspect model.onnx")
    assert status == 0
    assert "float32[batch, 64]" in out and "2,410 numbers" in out and "Nothing blocks" in out
    facts = json.loads(run("inspect blocked.onnx --json")[1])
    assert list(facts["parameters"]) == ["w"] and facts["parameters"]["w"]["reason"]
    assert [node["operator"] for node in facts["missing_rules"]] == ["my::Warp", "my::Twist"]


def test_names_from_a_model_stay_plain_text(run):
    model = parse("m (float[2] x) => (y) { y = Sin(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "[bold]\x1b[2J\nx"
    onnx.save(model, "odd.onnx")
    for line in ("inspect odd.onnx", "check odd.onnx", "grad odd.onnx -o g.onnx --wrt ?*x"):
        status, out, _ = run(line)
        assert status == 0
        assert r"[bold]\x1b[2J\nx" in out and "\x1b" not in out


def test_grad_writes_a_graph_and_reports_what_it_skipped(run):
    status, out, _ = run(
        "grad model.onnx -o g.onnx --of hidden --ones --no-materialize-grads --json"
    )
    result = json.loads(out)
    assert status == 0
    assert result["skipped"] == {"nodes": 1, "gradients": ["fc2.weight", "fc2.bias"], "bytes": 1320}
    values = session(onnx.load("g.onnx"))({"x": normal(1, 64)})
    assert set(np.unique(values[result["grads"]["fc1.bias"]])) == {0, 1}
    assert (
        "2 zero gradients (1.32 kB"
        in run("grad model.onnx -o g.onnx --of hidden --no-materialize-grads")[1]
    )


def test_grad_of_second_order_for_cuda_needs_no_gpu(run):
    onnx.save(parse("m (float[] x) => (y) { y = Sin(x) }"), "sine.onnx")
    out = run(
        "grad sine.onnx -o g.onnx --wrt x --ones --order 2 --device cuda --input-shape x=n,3 --json"
    )[1]
    x = normal(2, 3)
    second = session(onnx.load("g.onnx"))({"x": x})[json.loads(out)["grads"]["x"]]
    np.testing.assert_allclose(second, -np.sin(x), atol=1e-6)


@pytest.mark.parametrize("kind", ["jvp", "hvp", "jacobian", "hessian"])
def test_grad_writes_other_derivatives(kind, run):
    onnx.save(parse("m (float[3] x) => (float[3] y) { y = Sin(x) }"), "sine.onnx")
    names = json.loads(run(f"grad sine.onnx -o g.onnx --wrt x --kind {kind} --json")[1])
    x, vector = normal(3), normal(3, seed=1)
    results = session(onnx.load("g.onnx"))(
        {"x": x} | dict.fromkeys(names["seeds"].values(), vector)
    )
    matrix = np.diag(-np.sin(x) if kind.startswith("h") else np.cos(x))
    (name,) = names["grads"].values()
    np.testing.assert_allclose(
        results[name], matrix @ vector if "vp" in kind else matrix, atol=1e-6
    )
    assert run(f"grad sine.onnx -o g.onnx --wrt x --kind {kind}")[0] == 0
    assert run(f"grad sine.onnx -o g.onnx --wrt x --kind {kind} --ones")[0] == 2


def test_record_and_compare(run, tmp_path):
    assert run("record model.onnx -o baseline.safetensors --loss cross_entropy")[0] == 0
    status, out, _ = run("compare model.onnx baseline.safetensors --kernels portable")
    assert status == 0 and "3 losses, 4 updates" in out
    (tmp_path / "rules.py").write_text(
        "import ortgrad\nortgrad.register_gradient('Relu', override=True)(lambda ctx, dy: dy)"
    )
    line = "compare model.onnx baseline.safetensors --rules rules.py"
    status, out, _ = run(f"{line} --json")
    parting = json.loads(out)["parting"]
    assert (status, parting["direction"], parting["node"]) == (1, "backward", "relu")
    assert run(f"{line} --tolerance inf")[0] == 0
    assert run("compare model.onnx absent.safetensors")[0] == 2
    assert run("record model.onnx -o model.onnx")[0] == 2


@pytest.mark.slow
def test_compare_draws_the_errors(run, tmp_path):
    assert run("compare model.onnx model.onnx --plot errors.svg")[0] == 0
    assert "<svg" in (tmp_path / "errors.svg").read_text()


def test_two_missing_rules_give_one_error_and_status_2(run, tmp_path):
    status, out, err = run("grad blocked.onnx -o g.onnx")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert '"one"' in err and '"two"' in err
    assert not (tmp_path / "g.onnx").exists()
    assert "Traceback" in run("grad blocked.onnx -o g.onnx --debug")[2]
    (tmp_path / "rules.py").write_text(
        "import ortgrad\nfor name in 'Warp', 'Twist':\n"
        "    ortgrad.register_gradient(name, domain='my')(lambda ctx, dy: dy)"
    )
    assert run("grad blocked.onnx -o g.onnx --rules rules.py")[0] == 0


def test_check_passes_fails_and_takes_inputs(run, tmp_path):
    np.savez("inputs.npz", x=normal(3, 64))
    status, out, _ = run("check model.onnx --order 2 --inputs inputs.npz --json")
    assert (status, json.loads(out)["status"]) == (0, "passed")
    (tmp_path / "rules.py").write_text(
        "import ortgrad\nortgrad.register_gradient('Relu', override=True)(lambda ctx, dy: dy)"
    )
    status, out, _ = run("check model.onnx --rules rules.py")
    assert status == 1 and "failed for 3 of 5" in out


def test_an_inconclusive_check_has_status_1(run):
    onnx.save(parse("m (float[2] x) => (y) { y = Relu(x) }"), "kink.onnx")
    np.savez("inputs.npz", x=np.zeros(2))
    status, out, _ = run("check kink.onnx --inputs inputs.npz")
    assert status == 1 and "inconclusive" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect absent.onnx", "absent.onnx"),
        ("inspect model.onnx --input-shape x", "x=batch"),
        ("inspect model.onnx --input-shape x=2,-1", '"x=2,-1" is not a name and a value'),
        ("grad model.onnx -o g.onnx --padding-idx table=first", "emb.weight=0"),
        ("compare model.onnx model.onnx --tolerance loose", '"loose" is not a name and a value'),
        ("inspect model.onnx --rules absent.py", "no file of rules"),
        ("grad model.onnx", "Missing option"),
        ("grad model.onnx -o model.onnx", "also an input"),
        ("grad model.onnx -o .", "Cannot write"),
        ("grad model.onnx -o g.onnx --wrt fc1.wieght", 'Did you mean "fc1.weight"'),
        ("grad model.onnx -o g.onnx --order 1000", "from 1 to 8"),
        ("grad model.onnx -o g.onnx --device tpu", "Unknown device"),
        ("grad model.onnx -o g.onnx --custom-ops absent.so", "operator library"),
        ("check model.onnx --inputs model.onnx", "numpy.savez"),
        ("check model.onnx --device tpu", "Unknown device"),
    ],
)
def test_bad_input_gets_a_message_and_status_2_and_writes_nothing(run, tmp_path, line, message):
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert message in err and "Traceback" not in err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_doctor_fails_only_for_the_device_that_is_asked_for(run, monkeypatch):
    monkeypatch.setattr(diagnosis, "cuda_problem", lambda: Problem("No driver.", "Install it."))
    status, out, _ = run("doctor --json")
    assert status == 0 and "CPUExecutionProvider" in json.loads(out)["providers"]
    status, out, _ = run("doctor --device cuda")
    assert status == 1 and "Problem: No driver.\n  Install it." in out
    assert run("check model.onnx --device cuda")[0] == 2


@pytest.mark.slow
def test_a_compiled_operator_library(run, tmp_path):
    from onnxruntime_extensions import get_library_path

    model = parse(
        "m (float[5] x) => (y) { low, high = ai.onnx.contrib.NegPos(x)  y = Mul(high, x) }"
    )
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    onnx.save(model, "compiled.onnx")
    (tmp_path / "rules.py").write_text(
        "import ortgrad\n"
        "@ortgrad.register_gradient('NegPos', domain='ai.onnx.contrib')\n"
        "def neg_pos(ctx, low, high):\n"
        "    return ctx.op.Where(ctx.inputs[0] > 0, high, low)"
    )
    status, _, err = run("check compiled.onnx --rules rules.py")
    assert status == 2 and "custom_ops" in err
    assert run(f"check compiled.onnx --order 2 --custom-ops {get_library_path()}")[0] == 0
    assert run(f"grad compiled.onnx -o g.onnx --wrt x --custom-ops {get_library_path()}")[0] == 0
