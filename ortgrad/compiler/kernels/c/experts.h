// Reading a part of one expert's matrix, which is stored as floats or as a MatMulNBits' weight is.
// The definition is `ExpertPacking` in gradient_builders/packed_experts.py.
#pragma once
#include "packed.h"
#include "prefetch.h"

// The largest part: DEPTH along the axis that a matmul sums, and STRIP along the other.
enum { DEPTH = 256, STRIP = 64, STRIP_ROW = STRIP + 16, LEAST_BLOCK = 16 };

// All experts' matrices, one below the other.
typedef struct {
    const Tensor *weights, *scales, *zeros;  // floats have neither of the last two
    Quantization q;                          // of one matrix
    int64_t blocks;                          // in a row
} Experts;

// Room for a part: its blocks' scales and zero points, its levels transposed, and its weights.
typedef struct {
    float scales[DEPTH * STRIP / LEAST_BLOCK], zeros[DEPTH * STRIP / LEAST_BLOCK];
    float words[DEPTH / 4 * STRIP], weights[DEPTH * STRIP_ROW];
} Unpacked;

static const char MISFIT_EXPERTS[] = "the experts' weights do not fit their inputs";

// From `count` tensors: the weights, and if `q` has bits, their scales and perhaps zero points.
static const char *read_experts(Experts *e, const Tensor *in, int count, int64_t experts,
                                Quantization q) {
    if (!q.bits) {
        REQUIRE(has_floats(in) && has_shape(in, in->type, SHAPE(experts, -1, -1)), MISFIT_EXPERTS);
        return *e = (Experts){in, .q = {in->shape[1], in->shape[2]}}, NULL;
    }
    *e = (Experts){in, in + 1, count > 2 ? in + 2 : NULL, q, q.K / q.block_size};
    int64_t rows = experts * q.N, zero_bytes = CEIL_DIV(e->blocks * q.bits, 8);
    REQUIRE(in->type == UINT8 && in->size == rows * q.K * q.bits / 8, MISFIT_EXPERTS);
    REQUIRE(has_floats(e->scales) && e->scales->size == rows * e->blocks,
            "each block needs one scale");
    REQUIRE(!e->zeros || has_shape(e->zeros, UINT8, SHAPE(experts, q.N, zero_bytes)),
            "each block needs one zero point");
    return NULL;
}

INLINE Matrix rows_of(const Tensor *x, int64_t first) {
    int64_t width = x->shape[x->rank - 1];
    return (Matrix){element(x->type, x->data, first * width), x->type, width};
}

// Some of a row's scales, as floats. `room` has space for them, rounded up to whole vectors.
INLINE const float *scales_at(const Experts *e, int64_t row, int64_t block, int64_t count,
                              float *room) {
    const int type = e->scales->type;
    const void *stored = element(type, e->scales->data, row * e->blocks + block);
    if (type == FLOAT) return stored;
    EACH_VECTOR(i, count) store(room + i, load_as(type, stored, i, MIN(count - i, LANES)));
    return room;
}

INLINE float zero_point_at(const Experts *e, int64_t row, int64_t block, int bits) {
    if (!e->zeros) return 1 << (bits - 1);
    return level((const uint8_t *)e->zeros->data + row * e->zeros->shape[2], block, bits);
}

INLINE const uint8_t *bytes_at(const Experts *e, int64_t row, int64_t column, int bits) {
    return (const uint8_t *)e->weights->data + ((row * e->q.K + column) * bits >> 3);
}

// That of row i and block j of the part goes to [i * down + j * across].
INLINE void read_blocks(const Experts *e, PackedPart part, Unpacked *to, int down, int across,
                        const int bits) {
    int64_t first = part.left / e->q.block_size;
    int64_t count = CEIL_DIV(part.left + part.columns, e->q.block_size) - first;
    for (int64_t i = 0, row = part.top; i < part.rows; i++, row++) {
        float room[DEPTH / LEAST_BLOCK];
        const float *scales = scales_at(e, row, first, count, room);
        for (int64_t j = 0; j < count; j++) {
            to->scales[i * down + j * across] = scales[j];
            to->zeros[i * down + j * across] = zero_point_at(e, row, first + j, bits);
        }
    }
}

INLINE void unpack_as_stored(const Experts *e, PackedPart part, Unpacked *to, const int bits) {
    enum { BLOCKS = STRIP / LEAST_BLOCK };
    read_blocks(e, part, to, BLOCKS, 1, bits);
    int64_t row = e->q.K * bits / 8, size = e->q.block_size;
    for (int64_t j = 0; j < part.columns; j += LEAST_BLOCK) {
        const uint8_t *packed = bytes_at(e, part.top, part.left + j, bits);
        int64_t block = (part.left + j) / size - part.left / size;
        for (int64_t i = 0; i < part.rows; i++, packed += row, block += BLOCKS) {
            float zero = to->zeros[block], scale = to->scales[block];
            UNROLLED for (int at = 0; at < LEAST_BLOCK; at += LANES)
                store(to->weights + i * STRIP_ROW + j + at,
                      (levels(packed + at * bits / 8, bits) - zero) * scale);
        }
    }
}

// Whole words of levels are transposed, which is several times less work than their floats are.
INLINE void unpack_transposed(const Experts *e, PackedPart part, Unpacked *to, const int bits) {
    const int per_word = 32 / bits;
    int64_t words = part.columns / per_word, size = e->q.block_size;
    read_blocks(e, part, to, 1, STRIP, bits);
    transpose(part.rows, words, (const float *)bytes_at(e, part.top, part.left, bits),
              e->q.K / per_word, to->words, STRIP);
    for (int64_t w = 0; w < words; w++) {
        int64_t block = ((part.left + w * per_word) / size - part.left / size) * STRIP;
        EACH_VECTOR(i, part.rows) {
            ints word = (ints)load(to->words + w * STRIP + i);
            floats zero = load(to->zeros + block + i), scale = load(to->scales + block + i);
            _Pragma("GCC unroll 16")
            for (int at = 0; at < per_word; at++)
                store(to->weights + (w * per_word + at) * STRIP_ROW + i,
                      (to_floats(word >> at * bits & ((1 << bits) - 1)) - zero) * scale);
        }
    }
}

// A part, or its transpose. Its columns begin and end at multiples of LEAST_BLOCK, if it is packed.
static Matrix read_part(const Experts *e, PackedPart part, int transpose, Unpacked *room) {
    if (!e->q.bits) {
        Matrix stored = submatrix(rows_of(e->weights, part.top), 0, part.left);
        return transpose ? transposed(stored) : stored;
    }
#define UNPACK(bits) \
    transpose ? unpack_transposed(e, part, room, bits) : unpack_as_stored(e, part, room, bits)
    if (e->q.bits == 2) UNPACK(2);
    else if (e->q.bits == 4) UNPACK(4);
    else UNPACK(8);
    return (Matrix){room->weights, FLOAT, STRIP_ROW};
}

INLINE float dot_packed(const Experts *e, int64_t row, const float *x, float *room, int bits) {
    const uint8_t *packed = bytes_at(e, row, 0, bits);
    const float *scales = scales_at(e, row, 0, e->blocks, room);
    floats total = splat(0);
    for (int64_t block = 0; block < e->blocks; block++) {
        float zero = zero_point_at(e, row, block, bits);
        floats sum = splat(0);
        __builtin_prefetch(packed + 2048);
        for (int64_t left = e->q.block_size; left; left -= LEAST_BLOCK)
            UNROLLED for (int at = 0; at < LEAST_BLOCK; at += LANES) {
                sum = v_fma(levels(packed, bits) - zero, load(x), sum);
                packed += LANES * bits / 8, x += LANES;
            }
        total = v_fma(sum, splat(scales[block]), total);
    }
    return reduce_add(total);
}

INLINE float dot_floats(const void *w, const float *x, int64_t length, const int type) {
    floats even = splat(0), odd = even;  // two sums, so that neither waits for the other
    WITH_LANES(k, length, {
        __builtin_prefetch(element(type, w, k + 512));
        floats sum = v_fma(load_as(type, w, k, lanes), load_some(x + k, lanes), even);
        even = odd, odd = sum;
    })
    return reduce_add(even + odd);
}

// A row of the weights times `x`. `room` is for `scales_at`.
static float dot_with_row(const Experts *e, int64_t row, const float *x, float *room) {
    if (e->q.bits == 2) return dot_packed(e, row, x, room, 2);
    if (e->q.bits == 4) return dot_packed(e, row, x, room, 4);
    if (e->q.bits == 8) return dot_packed(e, row, x, room, 8);
    Matrix w = rows_of(e->weights, row);
    if (w.type == FLOAT) return dot_floats(w.data, x, w.row, FLOAT);
    if (w.type == HALF) return dot_floats(w.data, x, w.row, HALF);
    return dot_floats(w.data, x, w.row, BFLOAT);
}

// Of a part of x, whose rows have `length` elements of so many bits, over so many tiles.
INLINE Prefetch prefetch_part(const Tensor *x, int64_t length, int bits, PackedPart part,
                              int64_t tiles) {
    const char *first = (const char *)x->data + (part.top * length + part.left) * bits / 8;
    int64_t skew = (uintptr_t)first % CACHE_LINE, width = skew + part.columns * bits / 8;
    return (Prefetch){first - skew, part.rows, length * bits / 8, width, 0,
                      CEIL_DIV(part.rows * CEIL_DIV(width, CACHE_LINE), MAX(tiles, 1))};
}

// Fills `ahead` with what `read_part` will read, and returns the count.
INLINE int prefetch_weights(const Experts *e, PackedPart part, int64_t tiles, Prefetch ahead[2]) {
    int bits = e->q.bits ? e->q.bits : 8 * size_of(e->weights->type);
    ahead[0] = prefetch_part(e->weights, e->q.K, bits, part, tiles);
    if (!e->q.bits) return 1;
    part.left /= e->q.block_size, part.columns = CEIL_DIV(part.columns, e->q.block_size);
    ahead[1] = prefetch_part(e->scales, e->blocks, 8 * size_of(e->scales->type), part, tiles);
    return 2;
}
