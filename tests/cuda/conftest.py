import os

import pytest

from ortgrad.runtime import choose_device, diagnose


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
