"""A Range of floats meets the limit on fixed shapes, although inference reads no stored float."""

import numpy as np
import pytest

from ortgrad import OrtgradError
from ortgrad.graph.normalize import load
from tests.graphs import parse


def ranging(end, nodes):
    numbers = {"zero": 0, "one": 1, "end": end}
    stored = {name: np.array(x, np.float32) for name, x in numbers.items()}
    return parse(f"m () => (float[?] y) {{ {nodes} }}", **stored)


@pytest.mark.parametrize(
    ("end", "nodes"),
    [
        (2**31, "y = Range(zero, end, one)"),
        (2**16, "far = Mul(end, end) y = Range(zero, far, one)"),
        (2**31, "fine = Div(one, end) y = Range(zero, one, fine)"),
    ],
)
def test_a_long_range_of_floats_is_refused(end, nodes):
    with pytest.raises(OrtgradError, match="limit"):
        load(ranging(end, nodes))
    assert list(load(ranging(100, nodes)).outputs) == ["y"]
