// The arguments are how many tensors to take, and the room of each. Further inputs are not read:
// they only have to be complete first. The outputs are the vector, and norms that add up to its
// own.
#include "launch.h"
#include "flatten.h"

EXPORT const char *flatten(Call *call) {
    int64_t count = call->arguments[0], size = 0, blocks = 0, start = 0;
    const int64_t *rooms = call->arguments + 1;
    for (int i = 0; i < count; i++) {
        const Tensor *x = call->inputs + i;
        REQUIRE((x->type == FLOAT || x->type == HALF || x->type == BFLOAT) && x->size <= rooms[i],
                "a gradient does not fit its parameter");
        size += rooms[i], blocks += CEIL_DIV(rooms[i], FLATTEN_CHUNK);
    }
    Pieces p = {0};
    TRY(p.flat = call->output(call, 0, FLOAT, SHAPE(size)));
    TRY(p.norms = call->output(call, 1, FLOAT, SHAPE(blocks)));
    blocks = 0;
    for (int i = 0; i < count; start += rooms[i++]) {
        const Tensor *x = call->inputs + i;
        p.pieces[p.count++] = (Piece){x->data, x->size, start, rooms[i], x->type, blocks};
        blocks += CEIL_DIV(rooms[i], FLATTEN_CHUNK);
        if (p.count < MOST_PIECES && i + 1 < count) continue;
        PASS_ON(launch(call, 0, blocks, 1, FLATTEN_THREADS, &p));
        p.norms += blocks, p.count = blocks = 0;
    }
    return NULL;
}
