// What CUDA gives device code, for a host compiler. driver.cc runs the threads.
#pragma once
#include <stdint.h>
#include <string.h>

// C++'s <math.h> takes longer to compile than a kernel does.
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
extern "C" float fabsf(float), sqrtf(float), floorf(float), ceilf(float), rintf(float), expf(float),
    logf(float), tanhf(float), erff(float), fmaf(float, float, float);

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another

struct Index {
    unsigned x, y;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

// Waits for the block's other threads, and gives the values that they all came with.
const float *exchange(float value);

static inline void __syncthreads() { exchange(0); }

// Stricter than a warp's: the whole block must take part.
static inline float __shfl_xor_sync(unsigned, float x, int lanes) {
    return exchange(x)[threadIdx.x ^ lanes];
}

static inline int __syncthreads_or(int x) {
    const float *all = exchange(x != 0);
    for (unsigned i = 0; i < blockDim.x; i++)
        if (all[i]) return 1;
    return 0;
}

template <class To, class From> static inline To bits_as(From x) {
    To y;
    return memcpy(&y, &x, sizeof y), y;
}
static inline float __int_as_float(int x) { return bits_as<float>(x); }
static inline int __float_as_int(float x) { return bits_as<int>(x); }
static inline float from_half_bits(unsigned short bits) { return bits_as<_Float16>(bits); }
static inline unsigned short half_bits(float x) { return bits_as<unsigned short>((_Float16)x); }
static inline float reciprocal(float x) { return 1 / x; }
static inline int __ffs(int x) { return __builtin_ffs(x); }

template <class Parameter> static void call_with(void (*kernel)(Parameter), void *parameter) {
    kernel(*(Parameter *)parameter);
}
#define ENTRY(kernel) \
    extern "C" void call_##kernel(void *parameter) { call_with(kernel, parameter); }
