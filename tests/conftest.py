import os
from unittest import mock

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before anything imports the runtime

# These need their own environment, which scripts/test-cuda makes.
collect_ignore = [] if "CUDA_STAND_INS" in os.environ else ["cuda"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help='where tests run: "cpu", "cuda" or "cuda:N"')


@pytest.fixture(scope="session")
def device(request):
    """The name of the device under test, as users give it."""
    return request.config.getoption("--device")


@pytest.fixture
def own_registry():
    """What a test gives to `register_gradient` is forgotten after it."""
    from gradient_builders.core.registry import USER_RULES

    with mock.patch.dict(USER_RULES):
        yield
