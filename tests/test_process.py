"""What using ortgrad does to its process, and needs of it."""

import os
import subprocess
import sys

import pytest

from tests.data.text.common import chat, save_folder, save_lines

pytestmark = pytest.mark.slow

STEP = """
from ortgrad import Trainer
from models import mlp
Trainer(mlp.build(), kernels="portable").fit(mlp.data(8))
"""


def python(*arguments, **variables):
    kept = {name: x for name, x in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run([sys.executable, *arguments], env=kept | variables, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_runtime_keeps_no_telemetry(tmp_path):
    """When that is on, it stores an identifier and a queue of events in the user's cache."""
    python("-c", STEP, HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_arrays_train_without_beautiful_soup():
    python("-c", f"import sys; sys.modules['bs4'] = None{STEP}")


def test_output_survives_a_code_page_that_lacks_its_characters(tmp_path):
    data = save_lines(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}])
    command = "-m", "ortgrad", "preview", save_folder(tmp_path), "--data", data
    assert "⟦b<|eot|>⟧" in python(*command, PYTHONIOENCODING="cp1252").decode()
