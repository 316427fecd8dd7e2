// What lies between the last layer's matmuls: from float32 logits, each label's log-probability,
// each row's arg-max, and the gradient of the logits. The code that includes this defines `Factor`,
// the type of the matmuls' operands. If that is float, the gradient overwrites the logits.
#include "logits.h"

enum { WIDTH = 16 / sizeof(Factor) };  // classes that a thread takes at once

// Moved by accesses of 16 bytes.
template <class T> struct alignas(16) Classes { T at[WIDTH]; };

// A logit, from the matmuls' sum with its bias.
INLINE float finished(const Chunk &c, float z) {
    return c.cap ? c.cap * tanhf(c.scale * z) : c.scale * z;
}

// The derivative of `finished`, from its result.
INLINE float slope(const Chunk &c, float logit) {
    float tanh = c.cap ? logit / c.cap : 0;
    return c.scale * (c.cap ? c.cap * MAX(1 - tanh * tanh, 0.f) : 1.f);
}

// The row's padding may hold anything, and counts as -infinity.
INLINE Classes<float> logits_at(const Chunk &c, const float *row, int first) {
    Classes<float> x = *(const Classes<float> *)(row + first);
    if (c.bias)
        UNROLLED for (int i = 0; i < WIDTH; i++) x.at[i] += c.bias[MIN(first + i, c.classes - 1)];
    UNROLLED for (int i = 0; i < WIDTH; i++)
        x.at[i] = first + i < c.classes ? finished(c, x.at[i]) : -INFINITY;
    return x;
}

#define EACH_PIECE(first, c) \
    for (int first = threadIdx.x * WIDTH; first < c.stride; first += LOGITS_THREADS * WIDTH)

// A block for each row.
extern "C" __global__ void __launch_bounds__(LOGITS_THREADS) cross_entropy(const Chunk c) {
    int64_t row = blockIdx.x, label = c.labels[row];
    const float *logits = c.logits + row * c.stride;
    Factor *d_logits = (Factor *)c.d_logits + row * c.stride;
    Classes<Factor> gradient;
    if (threadIdx.x == 0) ((Factor *)c.ones)[row] = 1.f;
    if (c.ignored[row]) {
        if (threadIdx.x == 0) c.log_p[row] = 0, c.argmax[row] = -1;
        UNROLLED for (int i = 0; i < WIDTH; i++) gradient.at[i] = 0.f;
        if (c.d_log_p) EACH_PIECE(first, c) *(Classes<Factor> *)(d_logits + first) = gradient;
        return;
    }
    // The host cannot be told of a label that is no class, so the loss becomes NaN.
    bool is_class = label >= 0 && label < c.classes;
    float picked = is_class ? finished(c, logits[label] + (c.bias ? c.bias[label] : 0)) : NAN;

    // An online softmax. The maximum stays finite, since a thread may see only -infinity.
    float max = -__FLT_MAX__, sum = 0;
    int argmax = 0;
    EACH_PIECE(first, c) {
        Classes<float> x = logits_at(c, logits, first);
        float before = max;
        UNROLLED for (int i = 0; i < WIDTH; i++)  // a NaN reaches the sum all the same
            if (x.at[i] > max) max = x.at[i], argmax = first + i;
        sum *= expf(before - max);
        UNROLLED for (int i = 0; i < WIDTH; i++) sum += expf(x.at[i] - max);
    }
    float row_max = reduce_max(max);
    sum = reduce_add(sum * expf(max - row_max));
    argmax = reduce_min(max == row_max ? argmax : INFINITY);  // the first of equals
    if (threadIdx.x == 0) c.log_p[row] = picked - row_max - logf(sum), c.argmax[row] = argmax;
    if (!c.d_log_p) return;

    float d_log_p = is_class ? c.d_log_p[row] : NAN, scale = -d_log_p / sum;
    EACH_PIECE(first, c) {
        Classes<float> x = logits_at(c, logits, first);
        UNROLLED for (int i = 0; i < WIDTH; i++) {
            float d = expf(x.at[i] - row_max) * scale + (first + i == (int)label) * d_log_p;
            gradient.at[i] = d * slope(c, x.at[i]);
        }
        *(Classes<Factor> *)(d_logits + first) = gradient;
    }
}

extern "C" __global__ void clear(const Zeros z) {
    int64_t i = (int64_t)blockIdx.x * LOGITS_THREADS + threadIdx.x;
    if (i < z.size) z.data[i] = 0;
}
