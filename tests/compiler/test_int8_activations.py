"""MatMulNBits with accuracy_level=4, whose CPU kernel gives zeros unless its scales are stored."""

import numpy as np
import pytest

import ortgrad
from tests.gradient_builders.sample import Fixed, Sample, Stored, floats
from tests.oracle import ON_OLDEST_RUNTIME, assert_close, session

TEXT = """layer (float[3, 32] x) => (y) {
    a = Softsign(x)
    b = com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=32, accuracy_level=4>(a, q, s)
    c = Softsign(b)
    y = Neg(c)
}"""


@pytest.mark.skipif(ON_OLDEST_RUNTIME, reason="its MatMulNBits takes no float16 on the CPU")
@pytest.mark.parametrize(("dtype", "kind"), [(np.float16, Stored), (np.float32, Fixed)])
def test_scales_that_the_runtime_casts_or_is_fed(dtype, kind):
    codes = np.random.default_rng(0).integers(0, 16, (4, 1, 32), np.uint8)
    x, scales, packed = floats(3, 32), floats(4) / 200, codes[..., ::2] | codes[..., 1::2] << 4
    sample = Sample.text("layer", TEXT, x=x, q=Stored(packed), s=kind(scales))
    built = ortgrad.gradient_graph(sample.model(dtype=dtype), wrt="x", seed_with_ones=True)
    y = session(built.model, optimize=False)(sample.feed(dtype))["y"]
    product = x / (1 + abs(x)) @ ((codes[:, 0] - 8.0) * scales[:, None]).T
    assert_close(y, -product / (1 + abs(product)), 2e-2)
