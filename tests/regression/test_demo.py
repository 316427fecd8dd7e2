import pytest

from examples import digits


@pytest.mark.slow
def test_the_demo_reaches_97_percent_on_held_out_digits(tmp_path):
    assert digits.main(tmp_path) >= 0.97
