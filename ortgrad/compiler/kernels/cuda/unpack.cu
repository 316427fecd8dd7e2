// Some rows of a packed weight, a row for each block.
#include "scalar.cuh"
#include "unpack.h"

enum { HALF = 10, BFLOAT = 16 };

INLINE int level(const unsigned char *packed, unsigned index, int bits) {
    return packed[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1);
}

extern "C" __global__ void unpack(const Unpacking u) {
    int64_t row = u.start + blockIdx.x, first_block = row * u.blocks;
    const unsigned char *levels = u.levels + (first_block << u.log2_block_size) * u.bits / 8;
    int64_t first_zero = row * CEIL_DIV(u.blocks * u.bits, 8);
    for (int k = threadIdx.x; k < u.columns; k += UNPACK_THREADS) {
        int block = k >> u.log2_block_size;
        float zero = u.float_zeros    ? u.float_zeros[first_block + block]
                     : u.packed_zeros ? level(u.packed_zeros + first_zero, block, u.bits)
                                      : 1 << (u.bits - 1);
        float w = (level(levels, k, u.bits) - zero) * u.scales[first_block + block];
        int64_t at = (int64_t)blockIdx.x * u.columns + k;
        if (u.type == HALF) ((half *)u.weights)[at] = w;
        else if (u.type == BFLOAT) ((bfloat *)u.weights)[at] = w;
        else ((float *)u.weights)[at] = w;
    }
}
