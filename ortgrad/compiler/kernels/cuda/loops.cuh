// A thread's part of a loop nest, as loops.h describes it. compiler/fusion/cuda.py prints the code
// that uses this, after the numbers of OPERANDS, of SUMS, and of LOOPS with the row.
#pragma once
#include "packs.cuh"
#include "sums.cuh"

// Without __grid_constant__, a reference to the parameter makes each thread copy it.
#define KERNEL(name, parameter)                                 \
    extern "C" __global__ __launch_bounds__(MOST_THREADS) void \
    name(const __grid_constant__ parameter)
#define EACH UNROLLED for (int j = 0; j < WIDTH; j++)

struct Plan : Grid {
    int64_t extents[LOOPS];  // in slots
    struct {
        char *data;
        int64_t advance, strides[LOOPS];  // in bytes: for a turn, and along each loop
    } operands[OPERANDS];
};

// It has WIDTH neighbouring columns. LANES is 0 where only the plan knows how many there are.
template <int WIDTH, int LANES, class Index> struct Thread {
    const Plan &plan;
    int lanes, turns, parity = 0;
    Index index[LOOPS] = {}, copy = 0;
    bool has_columns, writes_sums;

    __device__ __forceinline__ Thread(const Plan &plan) : plan(plan) {
        lanes = LANES ? LANES : plan.lanes;
        Index summed = (Index)blockIdx.x * (blockDim.x / lanes) + threadIdx.x / lanes, kept = 0;
        Index place_in_team = summed & (plan.sharing - 1);
        if (SUMS) {
            copy = summed >> (__ffs((int)plan.sharing) - 1);
            kept = take(copy, plan.kept_slots);
            summed = copy * plan.sharing + place_in_team;
        }
        bool exists = summed < (Index)plan.summed_slots, is_longer = false;
        UNROLLED for (int loop = 0; loop < LOOPS; loop++) {
            if (loop >= (int)plan.rank) break;
            bool is_kept = SUMS && plan.kept >> loop & 1;
            Index rest = is_kept ? kept : summed, digit = take(rest, plan.extents[loop]);
            kept = is_kept ? rest : kept, summed = is_kept ? summed : rest;
            is_longer |= (loop == (int)plan.walked) & (digit < (Index)plan.longer_walks);
            index[loop] = digit;
        }
        index[0] = index[0] * lanes + threadIdx.x % lanes;
        has_columns = (int64_t)index[0] * WIDTH < plan.length;
        turns = exists ? plan.turns + is_longer : 0;
        writes_sums = exists && place_in_team == 0;
    }

    // The lowest digit of a number in mixed radix, which `rest` loses.
    INLINE Index take(Index &rest, Index radix) {
        Index digit = rest % radix;
        return rest /= radix, digit;
    }

    // Threads that reduce rows together all take this many turns, with a row or without.
    __device__ int most_turns() const { return (int)plan.turns + (plan.longer_walks > 0); }
    __device__ float mean(float sum) const { return sum / plan.row_terms; }
    __device__ bool has_first_column() const { return index[0] == 0; }

    __device__ __forceinline__ int64_t offset(int operand) const {
        int64_t bytes = 0;
        UNROLLED for (int loop = 0; loop < LOOPS; loop++)
            bytes += index[loop] * plan.operands[operand].strides[loop];
        return bytes;
    }
    template <class T> __device__ T *start(int operand) const {
        return (T *)(plan.operands[operand].data + offset(operand));
    }
    template <class T> __device__ void advance(T *&p, int operand) const {
        p = (T *)((char *)p + plan.operands[operand].advance);
    }

    // In a pass over a whole row, `i` counts elements from the thread's first column.
    __device__ bool reaches(Index i) const { return index[0] * WIDTH + i < (Index)plan.length; }
    __device__ int step(int operand) const {
        return WIDTH > 1 || plan.operands[operand].strides[0];
    }

    // All lanes get the result. The whole block must call it.
    template <float combined(float, float)> __device__ __forceinline__ float across_row(float x) {
        UNROLLED for (int lane = WARP / 2; lane; lane /= 2)
            if (lane < lanes) x = combined(x, __shfl_xor_sync(~0u, x, lane));
        if (lanes <= WARP) return x;
        // Two buffers take turns, so one barrier is enough.
        __shared__ float of_warps[2][MOST_THREADS / WARP];
        float *all = of_warps[parity ^= 1], *own = all + threadIdx.x / lanes * (lanes / WARP);
        if (threadIdx.x % WARP == 0) all[threadIdx.x / WARP] = x;
        __syncthreads();
        x = own[0];
        for (int warp = 1; warp < lanes / WARP; warp++) x = combined(x, own[warp]);
        return x;
    }

    // The strides of a sum are those of its result, in float32.
    template <class Kind> __device__ Kind *copy_of(int operand) const {
        return (Kind *)plan.operands[operand].data + copy * plan.copy_size + offset(operand) / 4;
    }
    template <int N, class Kind>
    __device__ __forceinline__ void write(const Kind *sums, int operand) {
        if (plan.copy_size) {
            Kind *copy = copy_of<Kind>(operand);
            UNROLLED for (int j = 0; j < N; j++) copy[j] = sums[j];
        } else {
            float *result = start<float>(operand);
            UNROLLED for (int j = 0; j < N; j++) result[j] = sums[j].result(plan.inv_terms);
        }
    }

    template <class Kind> __device__ __forceinline__ void finish_columns(Kind *sums, int operand) {
        merge_slots<WIDTH>(sums, lanes, plan.sharing);
        if (writes_sums && has_columns) write<WIDTH>(sums, operand);
    }

    // For a sum that takes in whole rows.
    template <class Kind> __device__ __forceinline__ void finish_rows(Kind *sums, int operand) {
        UNROLLED for (int half = WIDTH / 2; half; half /= 2)
            UNROLLED for (int j = 0; j < half; j++) sums[j].merge(sums[j + half]);
        if constexpr (LANES != 1) sums->total = across_row<plus>(sums->total);
        merge_slots<1>(sums, lanes, plan.sharing);
        if (writes_sums && threadIdx.x % lanes == 0) write<1>(sums, operand);
    }
};
