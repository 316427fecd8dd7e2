import numpy as np
import pytest

from tests.compiler.native import RNG


@pytest.fixture(autouse=True)
def same_numbers():
    """Whichever tests ran before on this worker."""
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
