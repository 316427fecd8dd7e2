// Neighbouring elements as they lie in memory, so that a thread moves up to 16 bytes at once.
#pragma once
#include "scalar.cuh"

// Two half-precision numbers in one register, the first in its low bits.
INLINE float of_pair(const half *, unsigned pair, int which) {
    return from_half_bits(pair >> 16 * which);
}
INLINE float of_pair(const bfloat *, unsigned pair, int which) {
    return __int_as_float(which ? pair & 0xffff0000 : pair << 16);
}
INLINE unsigned pair_of(const half *, float low, float high) { return half_pair(low, high); }
INLINE unsigned pair_of(const bfloat *, float low, float high) { return bfloat_pair(low, high); }

template <class T, int N, bool IS_PAIRED = sizeof(T) == 2 && N % 2 == 0>
struct alignas(MIN(N * sizeof(T), 16)) Pack {
    T items[N];

    __device__ T operator[](int j) const { return items[j]; }
    template <class Value> INLINE Pack of(const Value (&x)[N]) {
        Pack pack;
        UNROLLED for (int j = 0; j < N; j++) pack.items[j] = T(x[j]);
        return pack;
    }
};

template <class T, int N> struct alignas(MIN(N * sizeof(T), 16)) Pack<T, N, true> {
    unsigned pairs[N / 2];

    __device__ float operator[](int j) const { return of_pair((T *)0, pairs[j / 2], j % 2); }
    INLINE Pack of(const float (&x)[N]) {
        Pack pack;
        UNROLLED for (int j = 0; j < N; j += 2) pack.pairs[j / 2] = pair_of((T *)0, x[j], x[j + 1]);
        return pack;
    }
};

// `p` must be aligned as the pack is.
template <int N, class T> INLINE Pack<T, N> load(const T *p) { return *(const Pack<T, N> *)p; }

template <int N, class T, class Value> INLINE void store(T *p, const Value (&x)[N]) {
    *(Pack<T, N> *)p = Pack<T, N>::of(x);
}
