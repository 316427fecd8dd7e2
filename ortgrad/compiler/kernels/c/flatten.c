// Many tensors into one vector, each padded with zeros. A tensor may lie in its place already.
#include <string.h>

#include "kernel.h"

// Inputs after the first `count` are not read: they only have to be complete first.
struct Arguments { int64_t count, padded_sizes[]; };

EXPORT const char *flatten(Call *call) {
    int64_t count = call->arguments->count, size = 0;
    const int64_t *sizes = call->arguments->padded_sizes;
    for (int i = 0; i < count; size += sizes[i++])
        REQUIRE(call->inputs[i].type == FLOAT && call->inputs[i].size <= sizes[i],
                "a gradient does not fit its parameter");
    float *flat;
    TRY(flat = call->output(call, 0, FLOAT, SHAPE(size)));
    for (int i = 0; i < count; flat += sizes[i++]) {
        const Tensor *x = call->inputs + i;
        if (x->size && x->data != flat) memcpy(flat, x->data, x->size * sizeof(float));
        memset(flat + x->size, 0, (sizes[i] - x->size) * sizeof(float));
    }
    return NULL;
}
