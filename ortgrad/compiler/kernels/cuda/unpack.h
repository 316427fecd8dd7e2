// What unpack.c tells unpack.cu. The layout of a packed weight is in ../c/packed.h.
#pragma once

enum { UNPACK_THREADS = 256 };

typedef struct {
    const float *scales, *float_zeros;
    const unsigned char *levels, *packed_zeros;  // with neither, a zero point is the middle level
    void *weights;
    int64_t start;  // the first row
    int columns, blocks, log2_block_size, bits, type;
} Unpacking;
