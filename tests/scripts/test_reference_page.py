import pytest

from scripts.reference_page import PAGE, page


@pytest.mark.slow  # ortgrad.torch imports PyTorch
def test_the_reference_is_current():
    assert PAGE.read_text("utf-8") == page(), "Run: python -m scripts.reference_page"
