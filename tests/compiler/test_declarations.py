"""Arguments by name, against the layout that the C compiler gives the same declaration."""

import pytest

from gradient_builders.core import DataType, Spec
from ortgrad.compiler.kernels import Kernel, launch
from ortgrad.compiler.kernels.declarations import decoded, encoded, helper_names
from tests.compiler.native import floats, loaded, traced

SOURCE = """
#include "kernel.h"
enum { RED, GREEN, BLUE };
enum Helpers { FIRST, SECOND };
typedef struct { int64_t x, y[MAX_RANK]; } Point;
struct Arguments {
    int64_t color;  // a comment; with, signs[2]
    Point origin, others[];
};
EXPORT const char *echo(Call *call) {
    const Arguments *a = call->arguments;
    int64_t *y = call->output(call, 0, INT64, SHAPE(5));
    y[0] = a->color == BLUE, y[1] = a->origin.x, y[2] = a->origin.y[1];
    y[3] = a->others[0].y[MAX_RANK - 1], y[4] = a->others[1].x;
    return NULL;
}
"""
GIVEN = {"others": [None, {"y": [], "x": 9}], "origin": {"y": [5, 6], "x": 4}, "color": "BLUE"}


def test_the_kernel_finds_each_argument_under_its_name():
    kernel, spec = Kernel(SOURCE, "echo"), Spec(DataType.INT64, (5,))
    graph, feeds = traced(lambda x: launch(kernel, [x], [spec], GIVEN), floats(1))
    assert loaded(graph)[0](feeds)[0].tolist() == [1, 4, 6, 0, 9]
    assert helper_names(SOURCE) == ["FIRST", "SECOND"]


def test_arguments_are_read_back_with_their_arrays():
    found = decoded(SOURCE, iter(encoded(SOURCE, GIVEN)))
    assert found["origin"] == {"x": 4, "y": [5, 6, 0, 0, 0, 0, 0, 0]}
    assert [point["x"] for point in found["others"]] == [0, 9]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"colour": 1}, "has the fields"),
        ({"origin": {"x": 1}}, "struct Point has the fields"),
        ({"origin": {"x": 1, "y": range(9)}}, "holds 8 items"),
        ({"color": "PINK"}, "PINK"),
    ],
)
def test_a_wrong_or_missing_name_is_an_error(change, problem):
    with pytest.raises(TypeError, match=problem):
        encoded(SOURCE, GIVEN | change)
