"""The verdict that each kind of native kernel gets before its first use on this card."""

import pytest

from ortgrad.runtime import session_options
from ortgrad.sessions import compile_options
from ortgrad.trials.cases import TRIALS
from tests.regression.test_device import needs_a_gpu


@pytest.mark.parametrize("kind", TRIALS)
def test_trial(kind, device, monkeypatch, caplog, record_property):
    needs_a_gpu(device)
    monkeypatch.setenv("ORTGRAD_TRUST_KERNELS", "1")  # or failed loops would hide the other kinds
    gpu = compile_options(session_options(device, kernels="native")).gpu
    if kind == "cudnn_attention" and gpu.architecture < 80:
        pytest.skip("cuDNN has no attention for this card")
    monkeypatch.delenv("ORTGRAD_TRUST_KERNELS")
    is_allowed, said = gpu.allows(kind), " ".join(caplog.messages)
    record_property("note", "allowed" if is_allowed else f"**turned off.** {said}")
    assert is_allowed, said
