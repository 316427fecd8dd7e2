"""The forms and the arithmetic that keep CUDA steps clear of the runtime's limits on sizes.

tests/cuda/test_large_tensors.py shows the faults themselves.
"""

from unittest import mock

import numpy as np
import pytest

from gradient_builders.core import nested, op, targets
from ortgrad import OrtgradError
from ortgrad.compiler.forms import cuda
from ortgrad.compiler.large_tensors import misses_elements
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.compiler.sizes import RunSizes, sizing_nodes
from ortgrad.runtime import Session
from tests.compiler.native import RNG, floats, loaded, traced

FOR_CUDA = CompileOptions(targets.CUDA)


@pytest.mark.parametrize("power", range(20, 31))
def test_float32_rounds_down_by_at_most_half_its_spacing(power):
    missed = [extra for extra in range(512) if misses_elements(2**power + extra)]
    assert missed == [n for n in range(512) if 0 < n % 256 <= 2.0 ** (power - 24)]


def indices(*shape):
    return RNG.integers(-3, 3, shape)


LENGTHENED = {
    "Transpose": (lambda x: op.Transpose(x, perm=[1, 2, 0]), [floats(3, 5, 9)]),
    "reversed axes": (op.Transpose, [floats(9, 5, 3)]),
    "Gather, before": (lambda x, i: op.Gather(x, i, axis=1), [floats(9, 3, 5), indices(3, 1)]),
    "Gather, indices": (lambda x, i: op.Gather(x, i, axis=-2), [floats(5, 3, 5), indices(3, 9)]),
    "Gather, after": (op.Gather, [floats(3, 5, 9), indices(3, 1, 5)]),
    "Gather, scalar": (op.Gather, [floats(3, 5, 9), indices()]),
    "Pad": (lambda x: op.Pad(x, [1, 3, 1, -1], 7.0), [floats(3, 9)]),
    "Clip": (lambda x: op.Clip(x, -0.5, 0.5), [floats(3, 9, 5)]),
    "Trilu, rows": (lambda x: op.Trilu(x, 1), [floats(3, 9, 5)]),
    "Trilu, columns": (lambda x: op.Trilu(x, upper=0), [floats(5, 9)]),
}


@pytest.mark.parametrize(("function", "arrays"), LENGTHENED.values(), ids=LENGTHENED)
def test_a_lengthened_node_gives_the_same(function, arrays):
    graph, feeds = traced(function, *arrays)
    with mock.patch.object(cuda, "misses_elements", lambda count: count % 4):
        compiled = compile(graph, FOR_CUDA)
    assert compiled.graph.nodes[-1].operator == "Slice"
    (found,) = Session(compiled.to_ir()).run(feeds).values()
    np.testing.assert_array_equal(found, loaded(graph, "portable")[0](feeds)[0], strict=True)


def test_sizes_that_have_no_name_are_found_for_each_run():
    def network(x, w):
        y = op.MaxPool(op.Conv(x, w, strides=[2, 3]), kernel_shape=[2, 2], ceil_mode=1)
        longer = op.Concat(y, y.slice(2, 1), axis=2)
        half = op.Where(longer.size(2) > 4, longer.size(2) - 2, 1)
        return y, longer, longer.slice(2, 0, half).reshape([-1, 2]), op.NonZero(x)

    shapes = [("n", 2, "height", "width"), (4, 2, 3, 3)]
    graph, _ = traced(network, floats(1, 2, 9, 9), floats(4, 2, 3, 3), shapes=shapes)
    run, nodes = loaded(graph, "portable")[0], sizing_nodes(nested(graph.nodes))
    for shape in [(1, 2, 9, 9), (3, 2, 20, 31)]:
        *results, _ = run({"x0": floats(*shape), "x1": floats(4, 2, 3, 3)})
        sizes = RunSizes({graph.inputs["x0"]: shape}, nodes)
        assert [*map(sizes.of, graph.outputs.values())] == [*(y.shape for y in results), None]


def test_a_fixed_size_is_refused_before_a_file_is_written():
    graph, _ = traced(op.Exp, floats(1), shapes=[(2**16, 2**15)])
    with pytest.raises(OrtgradError, match=r"Exp .* \[65536, 32768\], has 2\^31 elements"):
        compile(graph, FOR_CUDA)
    compile(graph, CompileOptions())
