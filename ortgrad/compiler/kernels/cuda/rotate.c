// Launching rotate.cu, which moves the channels to the end, or back, and casts as it does.
#include "launch.h"
#include "rotate.h"

enum Helpers { ROTATE };

// Axis 0 stays, `next_axis` comes to follow it, and the axes between the two go to the end.
struct Arguments { int64_t next_axis, type; };

// Of the power of two that covers `size`, but at most `most`.
static int bits_for(int64_t size, int most) {
    int bits = 0;
    while (bits < most && (int64_t)1 << bits < size) bits++;
    return bits;
}

EXPORT const char *rotate_axes(Call *call) {
    const Tensor *x = call->inputs;
    int64_t next = call->arguments->next_axis, shape[MAX_RANK] = {x->shape[0]};
    REQUIRE((x->type == FLOAT || x->type == HALF || x->type == BFLOAT) && next < x->rank,
            "a tensor has too few axes");
    Rotation r = {x->data, NULL, 1, 1, x->type, call->arguments->type};
    for (int axis = 1; axis < x->rank; axis++) {
        shape[axis] = x->shape[1 + (next + axis - 2) % (x->rank - 1)];
        *(axis < next ? &r.rows : &r.columns) *= x->shape[axis];
    }
    TRY(r.to = call->output(call, 0, r.to_type, x->rank, shape));
    // A short side, such as three colours or nine taps, leaves its share to the other.
    r.column_bits = bits_for(r.columns, TILE_BITS - bits_for(r.rows, TILE_BITS / 2));
    r.row_bits = bits_for(r.rows, TILE_BITS - r.column_bits);
    r.down = CEIL_DIV(r.rows, 1 << r.row_bits), r.across = CEIL_DIV(r.columns, 1 << r.column_bits);
    return launch(call, ROTATE, x->shape[0] * r.down * r.across, 1, THREADS, &r);
}
