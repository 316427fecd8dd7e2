// What flatten.c tells flatten.cu.
#pragma once

enum { FLATTEN_THREADS = 256, FLATTEN_CHUNK = 1 << 13, MOST_PIECES = 96 };  // 4 KB of parameters

typedef struct {
    const void *data;
    int64_t size, start, padded_size;  // zeros follow the `size` elements, up to `padded_size`
    int type, first_block;
} Piece;

typedef struct {
    float *flat, *norms;  // one norm for each block
    int64_t count;
    Piece pieces[MOST_PIECES];
} Pieces;
