"""CUDA's form of an integer Mod has NumPy's values."""

import numpy as np
import pytest

from gradient_builders.core import op
from tests.compiler.test_cuda_forms import on_cuda


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
@pytest.mark.parametrize(("fmod", "reference"), [(0, np.mod), (1, np.fmod)])
def test_every_pair_of_signs_and_the_largest_numbers(fmod, reference, dtype):
    limits = np.iinfo(dtype)
    numbers = [-7, -6, -3, -2, 1, 2, 3, 6, 7, limits.min, limits.max - 1, limits.max]
    x = np.array([n for n in numbers if n and n >= limits.min], dtype)
    y, nodes = on_cuda(lambda x: op.Mod(x.unsqueeze(1), x, fmod=fmod), x)
    assert "Mod" not in {node.op_type for node in nodes}
    np.testing.assert_array_equal(y, reference(x[:, None], x), strict=True)
