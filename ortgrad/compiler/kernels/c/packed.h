// The weight of a MatMulNBits, whose elements are (level - zero point) * scale.
// Its definition is `Packing` in gradient_builders/packed.py.
#pragma once
#include "vector.h"

typedef struct {
    int64_t rows, columns, block_size, bits, blocks;
    const float *scales;
    const uint8_t *levels;
    const Tensor *zeros;  // floats, or levels that are packed row by row, or NULL for the middle
} Packed;

typedef struct { int64_t N, K, block_size, bits; } Quantization;  // as MatMulNBits names them

// From `count` tensors: the scales, the levels and perhaps the zero points.
static const char *read_packed(Packed *p, const Tensor *in, int count, Quantization q) {
    *p = (Packed){q.N, q.K, q.block_size, q.bits, CEIL_DIV(q.K, q.block_size)};
    p->scales = in[0].data, p->levels = in[1].data, p->zeros = count > 2 ? in + 2 : NULL;
    int64_t blocks = p->rows * p->blocks, zero_bytes = p->rows * CEIL_DIV(p->blocks * p->bits, 8);
    REQUIRE(in[0].type == FLOAT && in[0].size == blocks, "each block needs one scale");
    REQUIRE(in[1].type == UINT8 && in[1].size == blocks * p->block_size * p->bits / 8,
            "the packed weight does not have the size that K, N and bits give");
    REQUIRE(!p->zeros || (in[2].type == FLOAT ? in[2].size == blocks
                                              : in[2].type == UINT8 && in[2].size == zero_bytes),
            "each block needs one zero point");
    return NULL;
}

INLINE int level(const uint8_t *packed, int64_t index, int bits) {
    return packed[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1);
}

INLINE float zero_point(const Packed *p, int64_t row, int64_t block) {
    if (!p->zeros) return 1 << (p->bits - 1);
    if (p->zeros->type == FLOAT) return ((const float *)p->zeros->data)[row * p->blocks + block];
    const uint8_t *levels = p->zeros->data;
    return level(levels + row * CEIL_DIV(p->blocks * p->bits, 8), block, p->bits);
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

INLINE void unpack_row(const Packed *p, int64_t row, float *to, const int bits) {
    const uint8_t *packed = p->levels + row * p->blocks * p->block_size * bits / 8;
    for (int64_t block = 0; block < p->blocks; block++) {
        float scale = p->scales[row * p->blocks + block], zero = zero_point(p, row, block);
        int64_t k = block * p->block_size, end = MIN(k + p->block_size, p->columns);
        for (; k + LANES <= end; k += LANES)
            store(to + k, (levels(packed + k * bits / 8, bits) - zero) * scale);
        for (; k < end; k++) to[k] = (level(packed, k, bits) - zero) * scale;
    }
}

static void unpack_rows(const Packed *p, int64_t first, int64_t count, float *to, int64_t to_row) {
    for (int64_t row = first; row < first + count; row++, to += to_row) {
        if (p->bits == 2) unpack_row(p, row, to, 2);
        else if (p->bits == 4) unpack_row(p, row, to, 4);
        else unpack_row(p, row, to, 8);
    }
}
