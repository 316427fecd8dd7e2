"""What cuDNN is asked for, and that the emulation would notice a wrong answer."""

import json
from unittest import mock

import numpy as np
import pytest

from gradient_builders.core import constant, op
from ortgrad.compiler.kernels import cudnn
from tests.compiler import native
from tests.compiler.emulation import cudnn_graphs, emulated_cuda
from tests.compiler.native import floats, traced, with_gradients
from tests.compiler.test_attention import causal, hiding
from tests.compiler.test_cuda_attention import BF16, attention_with, in_half, self_attention

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def cuda():
    with emulated_cuda():
        yield


def test_lengths_share_a_few_plans():
    arrays, _, shapes = self_attention(1, 9, 1, 1, 40)
    run, _ = in_half(
        traced(
            with_gradients(attention_with(op.Softmax), [0]),
            *arrays,
            arrays[0],
            shapes=[*shapes, shapes[0]],
        )[0],
        BF16,
    )
    start = len(cudnn_graphs.planned)
    for length in (1, 9, 64, 257, 300, 383):
        run(dict.fromkeys(["x0", "x1", "x2", "x3"], floats(1, 1, length, 40)))
    assert [problem["keys"] for problem in cudnn_graphs.planned[start:]] == [64, 64, 384, 384]


def _heads_first(graph):
    tensor = next(t for t in graph["tensors"] if t["name"] == "1")  # the queries
    _, heads, length, size = tensor["dim"]
    tensor["stride"] = [heads * length * size, length * size, size, 1]


def _keys_for_values(graph):
    keys, values = (next(t for t in graph["tensors"] if t["name"] == uid) for uid in "23")
    keys["name"], values["name"] = "3", "2"
    for node in graph["nodes"]:
        if node.get("matB") in ("2", "3"):
            node["matB"] = "3" if node["matB"] == "2" else "2"


def _looking_ahead(graph):
    (band,) = (node for node in graph["nodes"] if "comparisonMode" in node)
    band["comparisonMode"] = "CUDNN_POINTWISE_CMP_LE"


@pytest.mark.parametrize(
    ("heads", "spoil"), [(5, None), (6, _heads_first), (7, _keys_for_values), (8, _looking_ahead)]
)
def test_the_emulation_sees_a_wrong_stride_binding_or_mask(heads, spoil):
    """Each case has its own number of heads, since plans are kept."""

    def plan(*problem, **card):
        record = cudnn_graphs.plan(*problem, **card)
        content = json.loads(record["cudnn_backend_data"])
        if spoil:
            spoil(content["operationGraph"])
        cudnn_graphs.engine_bytes[text := json.dumps(content)] = 0
        return record | {"cudnn_backend_data": text}

    arrays, _, shapes = self_attention(1, 20, heads, heads)
    attend = attention_with(lambda x: op.Softmax(x + hiding(constant(causal(20, 20)), -np.inf)))
    graph, feeds = traced(lambda *xs: attend(*(x * 1.5 for x in xs)), *arrays, shapes=shapes)
    with mock.patch.object(cudnn, "plan", plan):
        (found,) = in_half(graph, BF16)[0](feeds)
    (expected,) = native.loaded(graph, "portable")[0](feeds)
    assert (np.abs(found - expected).max() > 0.1) == bool(spoil)
