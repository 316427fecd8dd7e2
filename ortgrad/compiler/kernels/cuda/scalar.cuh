// The functions of c/vector.h, for a thread that has one element. Half precision is only stored:
// arithmetic is in float32. NVRTC has no standard headers, and this needs none.
#pragma once

#define INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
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

// Within a unit in the last place, for a normal number whose reciprocal is normal.
INLINE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#endif

// Two numbers rounded to the nearest, with ties to even. The first takes the low bits.
// In the maximum and the minimum, NaN wins.
#if __CUDA_ARCH__ >= 800
#define INSTRUCTION(name, Result, constraint, text)                      \
    INLINE Result name(float a, float b) {                               \
        Result y;                                                        \
        asm(text " %0, %2, %1;" : "=" constraint(y) : "f"(a), "f"(b));   \
        return y;                                                        \
    }
INSTRUCTION(half_pair, unsigned, "r", "cvt.rn.f16x2.f32")
INSTRUCTION(bfloat_pair, unsigned, "r", "cvt.rn.bf16x2.f32")
INSTRUCTION(v_max, float, "f", "max.NaN.f32")
INSTRUCTION(v_min, float, "f", "min.NaN.f32")
#undef INSTRUCTION
#else
INLINE unsigned bfloat_bits(float x) {
    unsigned wide = __float_as_int(x);
    return x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
}
INLINE unsigned half_pair(float a, float b) { return half_bits(a) | (unsigned)half_bits(b) << 16; }
INLINE unsigned bfloat_pair(float a, float b) { return bfloat_bits(a) | bfloat_bits(b) << 16; }
INLINE float v_max(float a, float b) { return a > b || a != a ? a : b; }
INLINE float v_min(float a, float b) { return a < b || a != a ? a : b; }
#endif

struct half {
    unsigned short bits;
    half() = default;
    __device__ half(float x) : bits(half_bits(x)) {}
    __device__ operator float() const { return from_half_bits(bits); }
    INLINE float rounded(float x) { return half(x); }
};

struct bfloat {
    unsigned short bits;
    bfloat() = default;
    __device__ bfloat(float x) : bits(bfloat_pair(x, 0)) {}
    __device__ operator float() const { return __int_as_float((unsigned)bits << 16); }
    INLINE float rounded(float x) { return __int_as_float(bfloat_pair(0, x)); }
};

typedef float floats;
typedef bool bools;

// Arithmetic on `ints` wraps around, which that of int does not promise.
struct ints {
    int32_t value;
    ints() = default;
    __device__ ints(int32_t x) : value(x) {}
    __device__ explicit operator int32_t() const { return value; }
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

INLINE float v_relu(float x) { return v_max(x, 0); }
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
