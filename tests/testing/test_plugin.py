import subprocess
import sys

import onnx
import pytest

from models import mlp
from tests.testing import mutations

TEST = """
def test_model(ortgrad_regression):
    ortgrad_regression.check("model.onnx", kernels="portable")
"""


@pytest.mark.slow
def test_from_a_missing_baseline_to_a_failing_test(tmp_path):
    def run(*flags):
        command = [sys.executable, "-m", "pytest", "test_it.py", *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout

    (tmp_path / "test_it.py").write_text(TEST)
    onnx.save(mlp.build(), tmp_path / "model.onnx")
    status, out = run()
    assert status == 1 and "pytest --ortgrad-record test_it.py::test_model" in out
    assert run("--ortgrad-record")[0] == 0
    assert (tmp_path / "test_it" / "test_model.safetensors").exists()
    onnx.save(mutations.operator(mlp.build(), "relu").model, tmp_path / "model.onnx")
    status, out = run()
    assert status == 1 and 'forward pass: LeakyRelu (node "relu")' in out
