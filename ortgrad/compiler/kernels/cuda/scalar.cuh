// The functions of c/vector.h, for a thread that has one element. Half precision is only stored:
// arithmetic is in float32. NVRTC has no standard headers, and this needs none.
#pragma once

#define INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#ifdef __CUDACC_RTC__
typedef signed char int8_t;
typedef int int32_t;
typedef long long int64_t;
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define __FLT_MAX__ 0x1.fffffep127f

INLINE float from_half_bits(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

INLINE unsigned short half_bits(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#endif

struct half {
    unsigned short bits;
    __device__ half(float x) : bits(half_bits(x)) {}
    __device__ operator float() const { return from_half_bits(bits); }
};

struct bfloat {
    unsigned short bits;
    __device__ bfloat(float x) {
        unsigned wide = __float_as_int(x);  // rounded to the nearest, and ties to even
        bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    __device__ operator float() const { return __int_as_float((unsigned)bits << 16); }
};

typedef float floats;
typedef bool bools;

// Arithmetic on `ints` wraps around, which that of int does not promise.
struct ints {
    int32_t value;
    __device__ ints(int32_t x) : value(x) {}
};
#define WRAPPING(sign) \
    INLINE ints operator sign(ints a, ints b) { return (unsigned)a.value sign(unsigned) b.value; }
#define COMPARING(sign) INLINE bool operator sign(ints a, ints b) { return a.value sign b.value; }
WRAPPING(+) WRAPPING(-) WRAPPING(*)
COMPARING(==) COMPARING(!=) COMPARING(<) COMPARING(<=) COMPARING(>) COMPARING(>=)
INLINE ints operator-(ints a) { return 0 - a; }

INLINE float splat(float x) { return x; }
INLINE int32_t splat_int(int32_t x) { return x; }
INLINE float to_floats(ints x) { return x.value; }
INLINE float v_select(bool c, float a, float b) { return c ? a : b; }
INLINE ints v_select_int(bool c, ints a, ints b) { return c ? a : b; }

template <class T> INLINE float load_some(const T *p, int) { return *p; }
template <class T> INLINE void store_some(T *p, float x, int) { *p = x; }
INLINE ints load_ints(const int32_t *p, int) { return *p; }
INLINE void store_ints(int32_t *p, ints x, int) { *p = x.value; }
INLINE bool load_bools(const int8_t *p, int) { return *p; }
INLINE void store_bools(int8_t *p, bool x, int) { *p = x; }

INLINE float v_max(float a, float b) { return a > b || a != a ? a : b; }
INLINE float v_min(float a, float b) { return a < b || a != a ? a : b; }
INLINE float v_sign(float x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
INLINE float v_abs(float x) { return fabsf(x); }
INLINE float v_sqrt(float x) { return sqrtf(x); }
INLINE float v_floor(float x) { return floorf(x); }
INLINE float v_ceil(float x) { return ceilf(x); }
INLINE float v_rint(float x) { return rintf(x); }
INLINE float v_exp(float x) { return expf(x); }
INLINE float v_log(float x) { return logf(x); }
INLINE float v_tanh(float x) { return tanhf(x); }
INLINE float v_erf(float x) { return erff(x); }

INLINE float v_sigmoid(float x) {
    float e = expf(-fabsf(x));
    return (x < 0 ? e : 1) / (1 + e);
}

enum { WARP = 32 };
INLINE float plus(float a, float b) { return a + b; }

// Reduces each group of `width` neighbouring threads in a warp. All of them get the result.
template <float combined(float, float)> INLINE float warp_reduce(int width, float x) {
    UNROLLED for (int lane = width / 2; lane; lane /= 2)
        x = combined(x, __shfl_xor_sync(~0u, x, lane));
    return x;
}

// Reduces over the block. Every thread of the block must call it.
template <float combined(float, float)> INLINE float block_reduce(float x) {
    __shared__ float of_warps[WARP];
    x = warp_reduce<combined>(WARP, x);
    if (blockDim.x == WARP) return x;
    __syncthreads();  // the last call's results have been read
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = x;
    __syncthreads();
    x = of_warps[0];
    for (int warp = 1; warp < blockDim.x / WARP; warp++) x = combined(x, of_warps[warp]);
    return x;
}

INLINE float reduce_add(float x) { return block_reduce<plus>(x); }
INLINE float reduce_max(float x) { return block_reduce<v_max>(x); }
INLINE float reduce_min(float x) { return block_reduce<v_min>(x); }

// A sum that carries its rounding errors along (Knuth's two-sum). Most cards are slow in float64.
struct accumulator {
    float sum, error;
    // Beside an infinite sum the error is NaN.
    __device__ float rounded() const { return error == error ? sum + error : sum; }
};

INLINE accumulator accumulate(accumulator a, float x) {
    float sum = a.sum + x, added = sum - a.sum;
    return {sum, a.error + ((a.sum - (sum - added)) + (x - added))};
}

INLINE float sum_of(accumulator a) { return reduce_add(a.rounded()); }
