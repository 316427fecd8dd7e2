"""scripts/uv hands pip's settings on, and the lock suits every machine."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP_SETTINGS = r"""
:env:.default-timeout='180'
:env:.index-url='file:///environment'
global.cert='/my files/ca.pem'
global.find-links='\n/wheels\n/more'
global.index-url='file:///configured'
"""


@pytest.fixture
def variables_of_uv(tmp_path):
    """Runs a copy of scripts/uv, with a pip that has settings and a uv that prints its own."""
    (tmp_path / "scripts").mkdir()
    script = Path(shutil.copy(ROOT / "scripts/uv", tmp_path / "scripts"))
    version = re.search(r"^version=(.*)", script.read_text(), re.MULTILINE)[1]
    programs = {"python": f"cat <<'END'{PIP_SETTINGS}END", "uv": f"echo uv {version}"}
    programs["uv"] += '\n[ "$1" = --version ] || env'
    (folder := tmp_path / ".venv-uv/bin").mkdir(parents=True)
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)

    def run(*arguments, **variables):
        variables["PATH"] = os.environ["PATH"]
        lines = subprocess.check_output([script, *arguments], env=variables, text=True)
        return dict(re.findall(r"^((?:UV|SSL)_\w+)=(.*)", lines, re.MULTILINE))

    return run


def test_uv_gets_the_settings_of_pip(variables_of_uv):
    assert variables_of_uv("pip", "install") == {
        "UV_DEFAULT_INDEX": "file:///environment",
        "UV_FIND_LINKS": "/wheels,/more",
        "UV_HTTP_TIMEOUT": "180",
        "SSL_CERT_FILE": "/my files/ca.pem",
    }


def test_a_variable_of_uv_overrides_pip(variables_of_uv):
    assert variables_of_uv("pip", "install", UV_HTTP_TIMEOUT="5")["UV_HTTP_TIMEOUT"] == "5"


def test_local_wheels_stay_out_of_the_lock(variables_of_uv):
    assert "UV_FIND_LINKS" not in variables_of_uv("pip", "compile")
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pin = r"#.*|[\w.-]+==[\w.]+( ; .*)?"  # no address, and no build label such as +cpu
    assert [line for line in lines if not re.fullmatch(pin, line)] == []
