"""The published MiniLM file, at opset 11 and untouched, against the network that it came from."""

import onnx
import pytest

import ortgrad
from models import hub
from tests.regression.compare import (
    assert_finds_exactly_the_parameters,
    assert_matches_pytorch,
    plain_session,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def twin():
    from models.twin import Twin

    return Twin(hub.minilm_module(), onnx.load(hub.minilm_path()))


@pytest.fixture(scope="module")
def built(twin):
    return ortgrad.gradient_graph(hub.minilm_path(), padding_idx=twin.padding_idx)


@pytest.fixture(scope="module")
def session(built):
    return plain_session(built.model, threads=2)


def test_the_parameters_are_pytorchs(built, twin):
    assert_finds_exactly_the_parameters(built, twin)


@pytest.mark.parametrize(("batch", "length"), [(1, 12), (3, 7)])
def test_gradients_match_pytorch(built, session, twin, batch, length):
    assert_matches_pytorch(built, session, twin, hub.minilm_inputs(batch, length))


def test_thousands_of_repeated_tokens_lose_no_update_on_two_threads(built, session, twin):
    """The runtime's ScatterND races on repeated indices, and only at sizes like this one."""
    assert_matches_pytorch(built, session, twin, hub.minilm_inputs(32, 64, tokens=100))
