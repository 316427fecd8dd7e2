"""The default kernels on CUDA. No kernel computes on the stand-ins, so real trials fail here.

tests/compiler/test_trials.py has kernels that compute.
"""

from dataclasses import replace
from unittest import mock

import pytest

from gradient_builders.core.targets import Gpu
from ortgrad import OrtgradError, sessions
from ortgrad.compiler.kernels import nvidia, toolchain
from ortgrad.runtime import cudart, session_options
from ortgrad.trials import Card, Verdicts, comparison
from ortgrad.trials.cases import TRIALS
from tests.compiler.test_trials import BATCH, MODEL, WEIGHTS
from tests.cuda.observe import report_bytes, trace
from tests.trainer.common import DATA, rows, trainer


def new_process():
    for remembered in (sessions._on_card, toolchain._is_at_hand, nvidia._nvrtc):
        remembered.cache_clear()


@pytest.fixture(autouse=True)
def defaults(monkeypatch):
    monkeypatch.delenv("ORTGRAD_KERNELS")
    new_process()
    yield
    new_process()


@pytest.fixture
def untrusted(monkeypatch, tmp_path):
    monkeypatch.delenv("ORTGRAD_TRUST_KERNELS")
    found = replace(toolchain.find_toolchain(), folder=tmp_path)
    monkeypatch.setattr("ortgrad.trials.verdicts.find_toolchain", lambda: found)


def launches_loops(device="cuda:0"):
    with trace() as seen:
        trainer(device=device).step(rows(DATA, 0, 8))
    assert {call.device for call in seen.of("launch", "allocate")} == {int(device[-1])}
    return "loops" in {call.name for call in seen.of("launch")}


def test_auto_is_native(caplog):
    assert launches_loops()
    assert not caplog.messages


@pytest.mark.parametrize("missing", ["libnvrtc", "libcudnn", "a C compiler"])
def test_auto_warns_once_of_what_is_missing_and_native_refuses(missing, monkeypatch, caplog):
    library = nvidia.load_library
    monkeypatch.setattr(
        nvidia, "load_library", lambda name: library(f"{name}.gone" if missing in name else name)
    )
    if missing == "a C compiler":
        monkeypatch.setattr(
            sessions, "find_toolchain", mock.Mock(side_effect=OrtgradError(missing))
        )
    assert not launches_loops() and not launches_loops()
    (warning,) = caplog.messages
    assert "portable kernels" in warning and missing in warning
    with pytest.raises(OrtgradError, match=missing):
        trainer(device="cuda", kernels="native")


def test_a_card_is_tried_once_for_each_version(untrusted, monkeypatch, caplog):
    assert launches_loops("cuda:1")  # in the trial
    assert not launches_loops("cuda:1")
    (warning,) = caplog.messages
    assert "Not using native kernels on cuda:1" in warning and "relative error" in warning
    new_process()
    assert not launches_loops("cuda:1")
    assert caplog.messages == [warning] * 2

    for name, value in (("card_name", "Another"), ("library_versions", "newer")):
        new_process()
        monkeypatch.setattr(nvidia, name, mock.Mock(return_value=value))
        assert launches_loops("cuda:1")


def test_kernels_are_not_blamed_for_a_card_that_runs_nothing(untrusted, unknown_card, tmp_path):
    with pytest.raises(OrtgradError, match="no code for this card"):
        trainer(device="cuda")
    assert not list(tmp_path.glob("*.verdict"))


@pytest.mark.parametrize("kind", TRIALS)
def test_each_trial_runs_on_the_provider(kind, cuda):
    target = sessions.compile_options(session_options(cuda)).target
    card = Card(cuda, target, sessions.open_session)
    for dtype in card.types(TRIALS[kind]):
        assert list(comparison.relative_errors(kind, dtype, card))


@pytest.mark.parametrize("kind", TRIALS)
def test_without_any_one_kind_the_step_stays_on_the_device(kind, monkeypatch):
    """In bfloat16, for which the runtime lacks the most kernels."""
    monkeypatch.setattr(Verdicts, "allows", lambda _, asked: asked != kind)
    made = trainer(MODEL, device="cuda", precision="bf16", train=[*WEIGHTS])
    made.step(BATCH)
    with trace() as seen:
        made.step(BATCH)
    assert seen.download == [report_bytes("bf16")]


@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("kind", TRIALS)
def test_each_trial_reaches_its_kernel_on_other_cards(kind, architecture, cuda):
    if (kind, architecture) == ("cudnn_attention", 75):
        return  # no form asks for it there
    target = sessions.compile_options(session_options(cuda)).target
    gpu = Gpu(architecture, cudart.wheel_version(), tf32=False)
    card = Card(cuda, replace(target, gpu=gpu), sessions.open_session)
    comparison.compiled(kind, card.types(TRIALS[kind])[-1], card)
