// The small kernels that run before and after a graph of cuDNN's.
#include "scalar.cuh"
#include "around_cudnn.h"

struct alignas(16) Wide {
    int words[4];
};

template <class Unit> INLINE void copy(const Resize &r, Unit fill) {
    int64_t from_length = 2 * r.from_length / sizeof fill, length = 2 * r.to_length / sizeof fill;
    // A warp has a row, so the divisions are few.
    int64_t warps = gridDim.x * (THREADS / WARP);
    for (int64_t row = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
         row < r.planes * r.to_rows; row += warps) {
        int64_t plane = row / r.to_rows, own = row - plane * r.to_rows;
        int64_t given = own < r.from_rows ? from_length : 0;
        const Unit *from = (const Unit *)r.from + (plane * r.from_rows + own) * from_length;
        for (int64_t i = threadIdx.x % WARP; i < length; i += WARP)
            ((Unit *)r.to)[row * length + i] = i < given ? from[i] : fill;
    }
}

// Crops or pads each plane of a tensor at its ends. Each row of the grid makes one copy.
extern "C" __global__ void resize(const Resizes all) {
    const Resize r = all.of[blockIdx.y];
    if (r.is_wide) copy(r, Wide{{r.fill, r.fill, r.fill, r.fill}});
    else copy(r, (short)0);
}

// A query that sees no key gives zeros. To cuDNN a hidden key has a bias of -30,000, as -inf may
// give NaN, so the log of such a row's sum tells. A huge one then makes its weights 0 going back.
extern "C" __global__ void clear_blind_rows(const BlindRows a) {
    int64_t row = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (row >= a.batch * a.heads * a.queries || !(a.statistics[row] < -20000)) return;
    int64_t plane = row / a.queries, query = plane / a.heads * a.queries + row % a.queries;
    a.statistics[row] = 1e30f;
    for (int i = 0; i < a.size; i++) a.y[(query * a.heads + plane % a.heads) * a.size + i] = 0;
}
