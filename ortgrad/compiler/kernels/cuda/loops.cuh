// The loops around a generated row function. The code that includes this defines `row`, the numbers
// of OPERANDS and of LOOPS around the row, and `sums_rows`, which is true of a sum along rows.
//
// A unit is a piece of a row. Blocks across the grid own the loops along which the sums vary, and
// blocks down it share out the other units, each into a copy of the sums.
#pragma once

struct Plan {
    int64_t length, piece, pieces, units;
    int64_t owned, owns_pieces;  // a bit for each loop, and whether the pieces are owned too
    int64_t terms;  // of each sum
    int64_t words[LOOPS + OPERANDS * (3 + LOOPS)];

    __device__ int64_t extent(int loop) const { return words[loop]; }
    // The address, the bytes from copy to copy, the step along a row, and the stride of each loop.
    __device__ int64_t of(int operand, int word) const {
        return words[LOOPS + operand * (3 + LOOPS) + word];
    }
};

extern "C" __global__ void loops(const Plan plan) {
    char *at[OPERANDS];
    int64_t step[OPERANDS];
    accumulator sums[OPERANDS] = {};
    float inv_count = plan.terms ? 1.f / plan.terms : 0;
    int64_t first = plan.units * blockIdx.y / gridDim.y,
            end = plan.units * (blockIdx.y + 1) / gridDim.y;
    for (int64_t unit = first; unit < end; unit++) {
        int64_t own = blockIdx.x, other = unit;
        auto take = [&](bool is_owned, int64_t extent) {
            int64_t rest = is_owned ? own : other, next = extent == 1 ? rest : rest / extent;
            own = is_owned ? next : own, other = is_owned ? other : next;
            return rest - next * extent;
        };
        int64_t start = take(plan.owns_pieces, plan.pieces) * plan.piece;
        UNROLLED for (int i = 0; i < OPERANDS; i++)
            at[i] = (char *)plan.of(i, 0) + blockIdx.y * plan.of(i, 1), step[i] = plan.of(i, 2);
        UNROLLED for (int loop = LOOPS - 1; loop >= 0; loop--) {
            int64_t index = take(plan.owned >> loop & 1, plan.extent(loop));
            UNROLLED for (int i = 0; i < OPERANDS; i++) at[i] += index * plan.of(i, 3 + loop);
        }
        row(at, step, start, MIN(start + plan.piece, plan.length), unit == first, inv_count, sums);
    }
    UNROLLED for (int i = 0; i < OPERANDS; i++)
        if (sums_rows(i)) {
            float sum = sum_of(sums[i]);
            if (threadIdx.x == 0) *(float *)at[i] = sum;
        }
}

struct Partials {
    int64_t parts, size;
    struct {
        const float *copies;
        float *sum;
    } sums[OPERANDS];
};

// A block has a warp's width of one sum, and each of its warps takes some of the copies.
extern "C" __global__ void add_partials(const Partials p) {
    __shared__ float of_warps[8][WARP];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int64_t i = (int64_t)blockIdx.x * WARP + lane;
    accumulator own = {};
    for (int64_t part = warp; i < p.size && part < p.parts; part += 8)
        own = accumulate(own, p.sums[blockIdx.y].copies[part * p.size + i]);
    float sum = of_warps[warp][lane] = own.rounded();
    __syncthreads();
    if (warp || i >= p.size) return;
    for (int other = 1; other < 8; other++) sum += of_warps[other][lane];
    p.sums[blockIdx.y].sum[i] = sum;
}
