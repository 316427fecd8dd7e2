import pytest

from gradient_builders.status import Status, statuses
from scripts.operator_page import PAGE, page

ENTRIES = {(entry.domain, entry.operator): entry for entry in statuses()}


def test_every_operator_of_the_installed_onnx_has_a_status():
    unexplained = [k for k, e in ENTRIES.items() if e.status is Status.UNSUPPORTED and not e.reason]
    assert not unexplained, "give these a rule, a lowering, or a reason in status.py"


@pytest.mark.parametrize(
    ("domain", "operator", "status"),
    [
        ("", "Tanh", Status.RULE),
        ("", "ScatterND", Status.LOWERED),
        ("", "Floor", Status.ZERO),
        ("", "ArgMax", Status.NOT_DIFFERENTIABLE),
        ("ai.onnx.preview.training", "Adam", Status.UNSUPPORTED),
    ],
)
def test_statuses_stay_apart(domain, operator, status):
    assert ENTRIES[domain, operator].status is status


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == page(), "run python -m scripts.operator_page"
