// Many tensors into one vector of float32, a chunk for each block, with that chunk's norm.
#include "scalar.cuh"
#include "flatten.h"

enum { HALF = 10, BFLOAT = 16 };

extern "C" __global__ void flatten(const Pieces p) {
    int which = 0;
    while (which + 1 < p.count && p.pieces[which + 1].first_block <= blockIdx.x) which++;
    const Piece piece = p.pieces[which];
    int64_t first = (int64_t)(blockIdx.x - piece.first_block) * FLATTEN_CHUNK;
    float squares = 0;
    for (int64_t i = first + threadIdx.x; i < MIN(first + FLATTEN_CHUNK, piece.padded_size);
         i += FLATTEN_THREADS) {
        float x = i >= piece.size       ? 0.f
                  : piece.type == HALF   ? (float)((const half *)piece.data)[i]
                  : piece.type == BFLOAT ? (float)((const bfloat *)piece.data)[i]
                                         : ((const float *)piece.data)[i];
        p.flat[piece.start + i] = x, squares += x * x;
    }
    squares = reduce_add(squares);
    if (threadIdx.x == 0) p.norms[blockIdx.x] = sqrtf(squares);
}
