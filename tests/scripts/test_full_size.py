"""The GPU check's comparison with PyTorch, on small rows. It must catch a single wrong tensor."""

import numpy as np
import pytest

from models.zoo import ARCHITECTURES
from scripts.benchmark.workloads import Workload
from tests.gpu.full_size import SLACK, Row, judge
from tests.scripts.test_lora_workload import SMALL

pytestmark = pytest.mark.slow

ROWS = {"resnet": Workload("", ARCHITECTURES["resnet_training"], 10, (8,)), "lora": SMALL}


@pytest.fixture(scope="module", params=ROWS)
def row(request):
    return Row(ROWS[request.param], "cpu")


@pytest.mark.parametrize(("precision", "factor"), [("fp32", 1.01), ("bf16", 0), ("bf16", np.nan)])
def test_right_gradients_pass_and_one_wrong_tensor_fails(row, precision, factor):
    found, references = row.by_ortgrad(precision), (row.exact, row.rounded[precision])
    assert judge(found, *references, SLACK[precision])[1] == []
    for name, gradient in found.items():
        (line,) = judge(found | {name: gradient * factor}, *references, SLACK[precision])[1]
        assert line.startswith(f"{name} is off")
