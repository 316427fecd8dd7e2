import os
import signal
from unittest import mock

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before anything imports the runtime

# Each of these needs what one of scripts/test-* sets up.
_SET_BY_SCRIPT = {
    "cuda": "CUDA_STAND_INS",
    "ort_training": "ORTGRAD_TRAINING_WHEEL",
    "browser": "ORTGRAD_BROWSER",
    "compiler/test_sanitizer.py": "ORTGRAD_SANITIZER",
    "processors/test_builds.py": "ORTGRAD_ZIG",
}
collect_ignore = [path for path, name in _SET_BY_SCRIPT.items() if name not in os.environ]
collect_ignore.append("gpu")  # scripts/gpu_check names its files


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help='where tests run: "cpu", "cuda" or "cuda:N"')


@pytest.fixture(scope="session")
def device(request):
    """The name of the device under test, as users give it."""
    from ortgrad.runtime import choose_device

    name = request.config.getoption("--device")
    choose_device(name)  # loads NVIDIA's libraries, or says what is missing
    return name


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def own_registry():
    """What a test gives to `register_gradient` is forgotten after it."""
    from gradient_builders.core.registry import USER_RULES

    with mock.patch.dict(USER_RULES):
        yield
