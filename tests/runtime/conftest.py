import pytest

from ortgrad.runtime import choose_device


@pytest.fixture(scope="session")
def place(device):
    return choose_device(device, tf32=False)
