"""Matmuls with a matrix that is packed once in 16 bits, against NumPy in float64."""

import numpy as np
import onnx_ir as ir
import pytest

from gradient_builders.core import DataType, weight
from ortgrad.compiler.prepacked import with_prepacked_matmuls
from tests.compiler.native import assert_close, floats, functions_run, loaded, traced

BFLOAT = DataType.BFLOAT16.numpy()
DEPTH = 131


def product(matrix, *, transposed=False, threads=2):
    def function(x):
        w = weight("w", ir.Tensor(matrix.T.copy() if transposed else matrix, name="w"))
        return x @ (w.mT if transposed else w).cast(DataType.FLOAT)

    graph, _ = traced(function, floats(1, 1, DEPTH), shapes=[("batch", "rows", DEPTH)])
    run, nodes = loaded(with_prepacked_matmuls(graph, threads), threads=threads)
    return lambda x: run({"x0": x})[0], functions_run(nodes)


@pytest.mark.parametrize(
    ("types", "columns", "transposed"),
    [
        ((BFLOAT, BFLOAT), 64, False),
        ((np.float16, np.float16), 83, False),
        ((BFLOAT, np.float32), 71, False),
        ((BFLOAT, np.float32), 125, True),
    ],
)
def test_any_number_of_rows_gives_the_same_exact_product(types, columns, transposed):
    matrix = floats(DEPTH, columns).astype(types[0]).astype(types[1])
    multiply, kernels = product(matrix, transposed=transposed)
    assert kernels == {"prepacked_matmul"}
    x = floats(2, 49, DEPTH)
    whole = multiply(x)
    assert_close([whole], [(x.astype("d") @ matrix.astype("d")).astype("f")], 2e-6)
    for rows in range(14):
        np.testing.assert_array_equal(multiply(x[:1, :rows]), whole[:1, :rows], strict=True)
    np.testing.assert_array_equal(product(matrix, transposed=transposed, threads=1)[0](x), whole)


def test_a_matrix_that_needs_its_32_bits_is_left_alone():
    matrix = floats(DEPTH, 64).astype(BFLOAT).astype("f")
    matrix[-1, -1] = 1 + 2**-20
    assert not product(matrix)[1]
