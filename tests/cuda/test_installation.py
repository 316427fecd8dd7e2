"""Users' machines: NVRTC as pip installs it, and a card for which the wheel has no code."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ortgrad
from models import mlp
from ortgrad import OrtgradError
from ortgrad.cli import main
from tests.cuda.observe import trace

NO_CODE = "The installed onnxruntime-gpu has no code for this card."


def take_a_native_step(nvrtc):
    ctypes.CDLL(nvrtc)  # by its path, as onnxruntime.preload_dlls does
    with trace() as seen:
        ortgrad.Trainer(mlp.build(), device="cuda", kernels="native", threads=1).step(mlp.data(8))
    assert "loops" in {call.name for call in seen.of("launch")}


def test_nvrtc_finds_its_builtins_without_a_search_path(tmp_path):
    folder, *others = os.environ["LD_LIBRARY_PATH"].split(":")
    (nvrtc,) = Path(folder).glob("libnvrtc.so.*")
    changes = {"LD_LIBRARY_PATH": ":".join(others), "ORTGRAD_CACHE": str(tmp_path)}
    code = f"from {__name__} import take_a_native_step; take_a_native_step({str(nvrtc)!r})"
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], cwd=root, env=os.environ | changes, check=True)


@pytest.mark.parametrize(
    ("arguments", "devices"), [("", [0]), ("--device cuda:1", [1]), ("--device cpu", [])]
)
def test_the_doctor_runs_one_kernel(arguments, devices, capsys):
    with trace() as seen:
        assert main(["doctor", *arguments.split()]) == 0
    assert [call.device for call in seen.of("launch")] == devices
    assert "No problem found." in capsys.readouterr().out


def test_the_doctor_says_when_the_wheel_has_no_code_for_the_card(unknown_card, capsys):
    assert main(["doctor", "--device", "cuda"]) == 1
    assert f"Problem: cuda:0 is sm_80. {NO_CODE}" in capsys.readouterr().out
    assert main(["doctor"]) == 0  # the CPU still works
    assert NO_CODE in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("kernels", ["portable", "native"])
def test_a_trainer_says_the_same(kernels, unknown_card):
    with pytest.raises(OrtgradError, match=NO_CODE):
        ortgrad.Trainer(mlp.build(), device="cuda", kernels=kernels).step(mlp.data(8))
