// Reductions across threads: each thread gathers a few terms, and those are added up as a tree.
#pragma once
#include "scalar.cuh"
#include "loops.h"

template <bool IS_MEAN> struct Total {
    float total;

    __device__ void add(float x, int) { total += x; }
    __device__ void add(float a, float b, int) { total = fmaf(a, b, total); }
    __device__ void merge(Total other) { total += other.total; }
    __device__ float result(float inv_terms) const { return IS_MEAN ? total * inv_terms : total; }
};
typedef Total<false> Sum;
typedef Total<true> Mean;

// In one pass and without cancellation: Welford's update, and Chan's rule for merging.
struct Variance {
    float count, mean, squares;

    __device__ void add(float x, int earlier_terms) {
        float deviation = x - mean;
        count = earlier_terms + 1;
        mean = fmaf(deviation, reciprocal(count), mean);
        squares = fmaf(deviation, x - mean, squares);
    }
    __device__ void merge(Variance other) {
        float gap = other.mean - mean, both = count + other.count;
        float step = gap * (other.count * reciprocal(MAX(both, 1)));
        squares += other.squares + gap * count * step;
        mean += step, count = both;
    }
    __device__ float result(float inv_terms) const { return squares * inv_terms; }
};

template <int BYTES> INLINE void *shared_memory() {
    __shared__ float words[BYTES / 4];
    return words;
}

// Merges the sums of each team of `sharing` slots into its first. The whole block must call it.
template <int N, class Kind> INLINE void merge_slots(Kind *sums, int lanes, int sharing) {
    enum { AT_ONCE = MIN(N, sizeof(Kind) == 4 ? 8 : 2) };  // they take up to 16 KB
    Kind *own = (Kind *)shared_memory<AT_ONCE * MOST_THREADS * sizeof(Kind)>() + threadIdx.x;
    int slot = threadIdx.x / lanes & (sharing - 1);
    UNROLLED for (int first = 0; first < N; first += AT_ONCE) {
        ROLLED for (int half = sharing / 2; half; half /= 2) {
            if (slot >= half && slot < 2 * half)
                UNROLLED for (int j = 0; j < AT_ONCE; j++) own[j * MOST_THREADS] = sums[first + j];
            __syncthreads();
            if (slot < half)
                UNROLLED for (int j = 0; j < AT_ONCE; j++)
                    sums[first + j].merge(own[j * MOST_THREADS + half * lanes]);
        }
        __syncthreads();
    }
}

template <int SUMS> struct Partials : Copies {
    struct {
        const void *copies;
        float *result;
    } sums[MAX(SUMS, 1)];
};

// Each row of the grid has one of the sums.
template <class Kind, int SUMS> INLINE void add_copies_of(const Partials<SUMS> &p) {
    enum { RUN = 64 };  // copies that are added one after another
    int sharing = p.sharing, lanes = blockDim.x / sharing, slot = threadIdx.x / lanes;
    int64_t i = (int64_t)blockIdx.x * lanes + threadIdx.x % lanes;
    const Kind *copies = (const Kind *)p.sums[blockIdx.y].copies + i;
    Kind sum = {};
    ROLLED for (int64_t copy = slot; i < p.size && copy < p.copies;) {
        Kind run = {};
        int64_t end = MIN(copy + RUN * sharing, p.copies);
        _Pragma("unroll 4") for (; copy < end; copy += sharing) run.merge(copies[copy * p.size]);
        sum.merge(run);
    }
    merge_slots<1>(&sum, lanes, sharing);
    if (slot == 0 && i < p.size) p.sums[blockIdx.y].result[i] = sum.result(p.inv_terms);
}
