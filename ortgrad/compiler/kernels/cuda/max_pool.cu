// MaxPool with the channels last, as c/max_pool.c defines it: a byte notes which tap each result
// came from. The code that includes this defines the type Element, and the window as constants.
#include "packs.cuh"
#include "pool.h"

enum { NO_TAP = 255, WIDE = 16 / sizeof(Element) };

// A thread has N neighbouring channels of a pixel.
template <int N> INLINE void pool_row(const Pool &p) {
    int length = p.y_sizes[1] * p.channels, row = blockIdx.x % p.y_sizes[0];
    int64_t image = (int64_t)(blockIdx.x / p.y_sizes[0]) * p.x_sizes[0];
    for (int at = threadIdx.x * N; at < length; at += THREADS * N) {
        int column = at / p.channels, channel = at - column * p.channels, tap = 0;
        float best[N];
        int choice[N];
        UNROLLED for (int c = 0; c < N; c++) best[c] = -INFINITY, choice[c] = NO_TAP;
        for (int i = 0; i < KERNEL_0; i++)
            for (int j = 0; j < KERNEL_1; j++, tap++) {
                unsigned down = row * STRIDES_0 - BEFORE_0 + i * DILATIONS_0,
                         across = column * STRIDES_1 - BEFORE_1 + j * DILATIONS_1;
                if (down >= p.x_sizes[0] || across >= p.x_sizes[1]) continue;
                int64_t pixel = (image + down) * p.x_sizes[1] + across;
                auto x = load<N>((const Element *)p.x + pixel * p.channels + channel);
                UNROLLED for (int c = 0; c < N; c++) {
                    float value = x[c];
                    if (value > best[c] || value != value || choice[c] == NO_TAP)
                        best[c] = value, choice[c] = tap;
                }
            }
        store((Element *)p.y + (int64_t)blockIdx.x * length + at, best);
        store(p.choices + (int64_t)blockIdx.x * length + at, choice);
    }
}

// Each element of dx looks for the windows that cover it, so nothing is atomic.
template <int N> INLINE void unpool_row(const Pool &p) {
    int length = p.x_sizes[1] * p.channels, row = blockIdx.x % p.x_sizes[0];
    int64_t image = (int64_t)(blockIdx.x / p.x_sizes[0]) * p.y_sizes[0];
    for (int at = threadIdx.x * N; at < length; at += THREADS * N) {
        int column = at / p.channels, channel = at - column * p.channels, tap = 0;
        float sums[N] = {};
        for (int i = 0; i < KERNEL_0; i++)
            for (int j = 0; j < KERNEL_1; j++, tap++) {
                int down = row + BEFORE_0 - i * DILATIONS_0,
                    across = column + BEFORE_1 - j * DILATIONS_1;
                if (down < 0 || across < 0 || down % STRIDES_0 || across % STRIDES_1) continue;
                down /= STRIDES_0, across /= STRIDES_1;
                if (down >= p.y_sizes[0] || across >= p.y_sizes[1]) continue;
                int64_t window = ((image + down) * p.y_sizes[1] + across) * p.channels + channel;
                auto dy = load<N>((const Element *)p.y + window);
                auto choice = load<N>(p.choices + window);
                UNROLLED for (int c = 0; c < N; c++) sums[c] += choice[c] == tap ? (float)dy[c] : 0;
            }
        store((Element *)p.x + (int64_t)blockIdx.x * length + at, sums);
    }
}

extern "C" __global__ void pool(const Pool p) { p.is_wide ? pool_row<WIDE>(p) : pool_row<1>(p); }

extern "C" __global__ void unpool(const Pool p) {
    p.is_wide ? unpool_row<WIDE>(p) : unpool_row<1>(p);
}
