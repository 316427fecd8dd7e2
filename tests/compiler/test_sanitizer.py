"""The sanitizer's run must catch planted overruns of one element, or its silence means nothing."""

import subprocess
import sys

import pytest

SOURCE = """
#include "vector.h"
struct Arguments { int64_t counts[3]; };
static void task(const void *state, int64_t index, void *scratch) {
    store_some(scratch, splat(1), *(const int64_t *)state);
}
EXPORT const char *copy(Call *call) {
    const int64_t *counts = call->arguments->counts;
    float *y = call->output(call, 0, FLOAT, SHAPE(5));
    store_some(y, load_some(call->inputs->data, counts[0]), counts[1]);
    call->parallel(call, 1, task, counts + 2, 5 * sizeof(float));
    return NULL;
}
"""
PROGRAM = f"""
import sys
from ortgrad.compiler.kernels import Kernel, launch
from tests.compiler.native import floats, loaded, traced

for counts in [5, 5, 5], map(int, sys.argv[1]):
    kernel = Kernel({SOURCE!r}, "copy")
    graph, feeds = traced(lambda x: launch(kernel, [x], [x.spec], dict(counts=counts)), floats(5))
    loaded(graph)[0](feeds)
    print("passed", flush=True)
"""


@pytest.mark.parametrize("counts", ["655", "565", "556"], ids=["input", "output", "scratch"])
def test_an_overrun_is_caught(counts):
    done = subprocess.run([sys.executable, "-c", PROGRAM, counts], capture_output=True, text=True)
    assert done.stdout == "passed\n"
    assert "AddressSanitizer: heap-buffer-overflow" in done.stderr
