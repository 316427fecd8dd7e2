"""Each tensor's gradient in the benchmark's rows, against PyTorch's on the same device."""

import pytest

from scripts.benchmark.workloads import WORKLOADS
from scripts.gpu_check import parts
from tests.gpu.full_size import SLACK, Row, judge


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("workloads", None) or parts.WORKLOADS
    metafunc.parametrize("row", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def row(request, device):
    return Row(WORKLOADS[request.param], device)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_gradients(row, precision, record_property):
    found = row.by_ortgrad(precision)
    summary, wrong = judge(found, row.exact, row.rounded[precision], SLACK[precision])
    record_property("note", summary)
    assert not wrong, f"{len(wrong)} tensors are off:\n" + "\n".join(wrong[:20])
