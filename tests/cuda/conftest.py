import os

import pytest

from ortgrad.runtime import choose_device, diagnose
from tests.cuda.observe import faults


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


@pytest.fixture(autouse=True)
def no_faults(cuda):
    """The runtime ignores some failures. A test that means to cause one resets the count."""
    faults().value = 0
    yield
    assert not faults().value, "The stand-ins refused a call, and printed why."
