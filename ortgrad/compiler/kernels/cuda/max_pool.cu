// MaxPool with the channels last, as c/max_pool.c defines it: a byte notes which tap each result came
// from. The code that includes this defines the type Element, and the window as constants.
#include "pool.h"

enum { NO_TAP = 255, WIDE = 16 / sizeof(Element) };

// N neighbouring channels, which move in one access.
template <class T, int N> struct alignas(sizeof(T) * N) Channels {
    T of[N];
    __device__ T &operator[](int i) { return of[i]; }
};

template <int N> INLINE void pool_row(const Pool &p) {
    typedef Channels<Element, N> Values;
    int groups = p.channels / N, length = p.y_sizes[1] * groups, row = blockIdx.x % p.y_sizes[0];
    const Values *image = (Values *)p.x + (int64_t)(blockIdx.x / p.y_sizes[0]) * p.x_sizes[0] * p.x_sizes[1] * groups;
    for (int at = threadIdx.x; at < length; at += THREADS) {
        int column = at / groups, group = at - column * groups, tap = 0;
        float best[N];
        Channels<unsigned char, N> choice;
        UNROLLED for (int c = 0; c < N; c++) best[c] = -INFINITY, choice[c] = NO_TAP;
        for (int i = 0; i < KERNEL_0; i++)
            for (int j = 0; j < KERNEL_1; j++, tap++) {
                unsigned down = row * STRIDES_0 - BEFORE_0 + i * DILATIONS_0,
                         across = column * STRIDES_1 - BEFORE_1 + j * DILATIONS_1;
                if (down >= p.x_sizes[0] || across >= p.x_sizes[1]) continue;
                Values x = image[((int64_t)down * p.x_sizes[1] + across) * groups + group];
                UNROLLED for (int c = 0; c < N; c++) {
                    float value = x[c];
                    if (value > best[c] || value != value || choice[c] == NO_TAP)
                        best[c] = value, choice[c] = tap;
                }
            }
        Values y;
        UNROLLED for (int c = 0; c < N; c++) y[c] = best[c];
        ((Values *)p.y)[(int64_t)blockIdx.x * length + at] = y;
        ((decltype(choice) *)p.choices)[(int64_t)blockIdx.x * length + at] = choice;
    }
}

// Each element of dx looks for the windows that cover it, so nothing is atomic.
template <int N> INLINE void unpool_row(const Pool &p) {
    typedef Channels<Element, N> Values;
    int groups = p.channels / N, length = p.x_sizes[1] * groups, row = blockIdx.x % p.x_sizes[0];
    int64_t image = (int64_t)(blockIdx.x / p.x_sizes[0]) * p.y_sizes[0] * p.y_sizes[1] * groups;
    for (int at = threadIdx.x; at < length; at += THREADS) {
        int column = at / groups, group = at - column * groups, tap = 0;
        float sums[N] = {};
        for (int i = 0; i < KERNEL_0; i++)
            for (int j = 0; j < KERNEL_1; j++, tap++) {
                int down = row + BEFORE_0 - i * DILATIONS_0, across = column + BEFORE_1 - j * DILATIONS_1;
                if (down < 0 || across < 0 || down % STRIDES_0 || across % STRIDES_1) continue;
                down /= STRIDES_0, across /= STRIDES_1;
                if (down >= p.y_sizes[0] || across >= p.y_sizes[1]) continue;
                int64_t window = image + ((int64_t)down * p.y_sizes[1] + across) * groups + group;
                Values dy = ((Values *)p.y)[window];
                auto choice = ((Channels<unsigned char, N> *)p.choices)[window];
                UNROLLED for (int c = 0; c < N; c++) sums[c] += choice[c] == tap ? (float)dy[c] : 0;
            }
        Values dx;
        UNROLLED for (int c = 0; c < N; c++) dx[c] = sums[c];
        ((Values *)p.x)[(int64_t)blockIdx.x * length + at] = dx;
    }
}

extern "C" __global__ void pool(const Pool p) { p.is_wide ? pool_row<WIDE>(p) : pool_row<1>(p); }
extern "C" __global__ void unpool(const Pool p) { p.is_wide ? unpool_row<WIDE>(p) : unpool_row<1>(p); }
