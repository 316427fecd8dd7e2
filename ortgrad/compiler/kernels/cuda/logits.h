// What linear_cross_entropy.c tells linear_cross_entropy.cu.
#pragma once

enum { LOGITS_THREADS = 256 };

// Some rows of the last layer. Rows of `logits` and of `d_logits` are `stride` elements apart.
typedef struct {
    const float *logits, *bias, *d_log_p;  // without `d_log_p`, there is no gradient
    const int64_t *labels;
    const int8_t *ignored;
    float *log_p;
    int64_t *argmax;
    void *d_logits, *ones;  // in the factors' type. `ones` gets a 1 for each row
    int classes, stride;
    float scale, cap;  // as in `LastLayer`
} Chunk;

typedef struct {
    float *data;
    int64_t size;
} Zeros;
