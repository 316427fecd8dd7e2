// Transposes each plane through shared memory, a tile for each block, and casts it.
#include "scalar.cuh"
#include "rotate.h"

enum { HALF = 10, BFLOAT = 16 };

extern "C" __global__ void rotate(const Rotation r) {
    __shared__ float tile[2 << TILE_BITS];  // with a spare column, against bank conflicts
    int height = 1 << r.row_bits, width = 1 << r.column_bits;
    unsigned strip = blockIdx.x / r.across;
    int64_t plane = strip / r.down * r.rows * r.columns, top = (int64_t)(strip % r.down) * height,
            left = (int64_t)(blockIdx.x % r.across) * width;
    for (int i = threadIdx.x; i < height * width; i += THREADS) {
        int row = i >> r.column_bits, column = i & (width - 1);
        if (top + row >= r.rows || left + column >= r.columns) continue;
        int64_t at = plane + (top + row) * r.columns + left + column;
        tile[row * (width + 1) + column] =
            r.from_type == HALF     ? (float)((const half *)r.from)[at]
            : r.from_type == BFLOAT ? (float)((const bfloat *)r.from)[at]
                                    : ((const float *)r.from)[at];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < height * width; i += THREADS) {
        int column = i >> r.row_bits, row = i & (height - 1);
        if (top + row >= r.rows || left + column >= r.columns) continue;
        int64_t at = plane + (left + column) * r.rows + top + row;
        float x = tile[row * (width + 1) + column];
        if (r.to_type == HALF) ((half *)r.to)[at] = x;
        else if (r.to_type == BFLOAT) ((bfloat *)r.to)[at] = x;
        else ((float *)r.to)[at] = x;
    }
}
