"""The CPU's kernel that joins gradients, against NumPy."""

import numpy as np

from ortgrad.compiler.forms.flatten import flatten
from tests.compiler.native import floats, functions_run, loaded, traced


def test_many_tensors_become_one_padded_vector():
    arrays = [floats(n % 7, 3) for n in range(20)] + [floats(20000)]
    sizes = [x.size + i % 3 for i, x in enumerate(arrays)]
    graph, feeds = traced(lambda *tensors: flatten(tensors, sizes), *arrays)
    run, nodes = loaded(graph)
    flat, squared_norm = run(feeds)
    assert functions_run(nodes, but=["loops"]) == {"flatten"}
    parts = [np.pad(x.ravel(), (0, size - x.size)) for x, size in zip(arrays, sizes, strict=True)]
    np.testing.assert_array_equal(flat, np.concatenate(parts))
    np.testing.assert_allclose(squared_norm, np.square(flat, dtype=float).sum(), rtol=1e-6)
