import ctypes
import os
from unittest import mock

import pytest

from ortgrad.runtime import choose_device, diagnose
from tests.cuda.observe import faults, stand_ins


@pytest.fixture(scope="session", autouse=True)
def cuda():
    """The pretend GPU."""
    problem = diagnose().cuda_problem
    if "CUDA_STAND_INS" not in os.environ:
        problem = "These tests need the CUDA stand-ins: run scripts/test-cuda."
    if problem:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(str(problem))
    return choose_device("cuda")


@pytest.fixture(scope="session", autouse=True)
def portable_unless_asked():
    """Most tests here are about the runtime's own kernels. The others ask for native ones."""
    with mock.patch.dict(os.environ, ORTGRAD_KERNELS=os.environ.get("ORTGRAD_KERNELS", "portable")):
        yield


@pytest.fixture(autouse=True)
def no_faults(cuda):
    """The runtime ignores some failures. A test that means to cause one resets the count."""
    faults().value = 0
    yield
    assert not faults().value, "The stand-ins refused a call, and printed why."


@pytest.fixture
def unknown_card():
    """One that the wheel has no code for."""
    lacks_code = ctypes.c_bool.in_dll(stand_ins(), "stand_in_lacks_code")
    lacks_code.value = True
    yield
    lacks_code.value, faults().value = False, 0
