// Launching flatten.cu. The outputs are the vector, and the norm of each of its chunks.
#include "launch.h"
#include "flatten.h"

enum Helpers { FLATTEN };

// Inputs after the first `count` are not read: they only have to be complete first.
struct Arguments { int64_t count, padded_sizes[]; };

EXPORT const char *flatten(Call *call) {
    int64_t count = call->arguments->count, size = 0, blocks = 0, start = 0;
    const int64_t *sizes = call->arguments->padded_sizes;
    for (int i = 0; i < count; i++) {
        const Tensor *x = call->inputs + i;
        REQUIRE((x->type == FLOAT || x->type == HALF || x->type == BFLOAT) && x->size <= sizes[i],
                "a gradient does not fit its parameter");
        size += sizes[i], blocks += CEIL_DIV(sizes[i], FLATTEN_CHUNK);
    }
    Pieces p = {0};
    TRY(p.flat = call->output(call, 0, FLOAT, SHAPE(size)));
    TRY(p.norms = call->output(call, 1, FLOAT, SHAPE(blocks)));
    blocks = 0;
    for (int i = 0; i < count; start += sizes[i++]) {
        const Tensor *x = call->inputs + i;
        p.pieces[p.count++] = (Piece){x->data, x->size, start, sizes[i], x->type, blocks};
        blocks += CEIL_DIV(sizes[i], FLATTEN_CHUNK);
        if (p.count < MOST_PIECES && i + 1 < count) continue;
        PASS_ON(launch(call, FLATTEN, blocks, 1, FLATTEN_THREADS, &p));
        p.norms += blocks, p.count = blocks = 0;
    }
    return NULL;
}
