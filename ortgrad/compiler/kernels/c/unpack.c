// Some rows of a MatMulNBits' weight, as floats: (level - zero point) * scale.
// Its definition is `Packing` in gradient_builders/packed.py.
#include "vector.h"

enum { ROWS_PER_TASK = 32 };

typedef struct {
    int64_t columns, blocks, block_size, bits, start, stop;
    const float *scales;
    const uint8_t *packed;
    const Tensor *zeros;  // floats, or levels that are packed row by row, or NULL for the middle
    float *weights;
} Unpacking;

INLINE int level(const uint8_t *packed, int64_t index, int bits) {
    return packed[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1);
}

static float zero_point(const Unpacking *u, int64_t row, int64_t block) {
    if (!u->zeros) return 1 << (u->bits - 1);
    if (u->zeros->type == FLOAT) return ((const float *)u->zeros->data)[row * u->blocks + block];
    const uint8_t *levels = u->zeros->data;
    return level(levels + row * CEIL_DIV(u->blocks * u->bits, 8), block, u->bits);
}

// Each lane takes the word that holds its level, and shifts that into place.
INLINE floats levels(const uint8_t *packed, const int bits) {
    int32_t words[CEIL_DIV(LANES * 8, 32)] = {0};
    __builtin_memcpy(words, packed, LANES * bits / 8);
    ints word, shift;
    _Pragma("GCC unroll 16")
    EACH_LANE(i) word[i] = words[i * bits / 32], shift[i] = i * bits % 32;
    return to_floats(word >> shift & ((1 << bits) - 1));
}

INLINE void unpack_row(const Unpacking *u, int64_t row, const int bits) {
    const uint8_t *packed = u->packed + row * u->blocks * u->block_size * bits / 8;
    float *weights = u->weights + (row - u->start) * u->columns;
    for (int64_t block = 0; block < u->blocks; block++) {
        float scale = u->scales[row * u->blocks + block], zero = zero_point(u, row, block);
        int64_t k = block * u->block_size, end = MIN(k + u->block_size, u->columns);
        for (; k + LANES <= end; k += LANES)
            store(weights + k, (levels(packed + k * bits / 8, bits) - zero) * scale);
        for (; k < end; k++) weights[k] = (level(packed, k, bits) - zero) * scale;
    }
}

static void unpack_rows(const void *state, int64_t task, void *scratch) {
    const Unpacking *u = state;
    int64_t first = u->start + task * ROWS_PER_TASK;
    for (int64_t row = first; row < MIN(first + ROWS_PER_TASK, u->stop); row++) {
        if (u->bits == 2) unpack_row(u, row, 2);
        else if (u->bits == 4) unpack_row(u, row, 4);
        else unpack_row(u, row, 8);
    }
}

EXPORT const char *unpack(Call *call) {
    const int64_t *given = call->arguments, rows = given[0];
    const Tensor *scales = &call->inputs[0], *packed = &call->inputs[1];
    Unpacking u = {
        .columns = given[1], .block_size = given[2], .bits = given[3],
        .start = given[4], .stop = given[5], .blocks = CEIL_DIV(given[1], given[2]),
        .scales = scales->data, .packed = packed->data,
        .zeros = call->input_count > 2 ? &call->inputs[2] : NULL,
    };
    int64_t count = rows * u.blocks;
    REQUIRE(scales->type == FLOAT && scales->size == count, "each block needs one scale");
    REQUIRE(packed->type == UINT8 && packed->size == count * u.block_size * u.bits / 8,
            "the packed weight does not have the size that K, N and bits give");
    if (u.zeros) {
        int64_t bytes = rows * CEIL_DIV(u.blocks * u.bits, 8);
        REQUIRE(u.zeros->type == FLOAT ? u.zeros->size == count
                                       : u.zeros->type == UINT8 && u.zeros->size == bytes,
                "each block needs one zero point");
    }
    TRY(u.weights = call->output(call, 0, FLOAT, SHAPE(u.stop - u.start, u.columns)));
    TRY(call->parallel(call, CEIL_DIV(u.stop - u.start, ROWS_PER_TASK), unpack_rows, &u, 0));
    return NULL;
}
