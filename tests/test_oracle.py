"""The checks that the other tests rely on catch what they should."""

import numpy as np
import pytest

from tests.graphs import normal, parse
from tests.oracle import assert_gradients
from tests.trainer.common import assert_same


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_a_rule_that_is_one_percent_off_is_caught_at_any_scale(scale):
    source = "g (float[5] x) => (float[5] y) {s = Sin(x)\n y = Mul(s, scale)}"
    model, feed = parse(source, scale=np.array(scale, np.float32)), {"x": normal(5)}
    assert_gradients(model, feed)
    wrong = {"Sin": lambda ctx, dy: 1.01 * dy * ctx.op.Cos(ctx.inputs[0])}
    with pytest.raises(AssertionError, match="d/dx"):
        assert_gradients(model, feed, rules=wrong)


def test_nan_is_not_the_same_as_nan():
    with pytest.raises(AssertionError):
        assert_same({"w": np.array([np.nan])}, {"w": np.array([np.nan])})
