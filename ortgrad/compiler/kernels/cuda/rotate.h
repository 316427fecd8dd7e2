// What rotate.c tells rotate.cu: planes of rows by columns, in tiles whose sides are powers of two.
#pragma once

enum { THREADS = 256, TILE_BITS = 11 };

typedef struct {
    const void *from;
    void *to;
    int64_t rows, columns;
    int from_type, to_type, row_bits, column_bits, down, across;  // the last two count tiles
} Rotation;
