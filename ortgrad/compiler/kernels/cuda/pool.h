// What max_pool.c tells max_pool.cu. Going back, `x` and `y` are the gradients.
#pragma once

enum { THREADS = 256 };

typedef struct {
    void *x, *y;
    unsigned char *choices;
    int x_sizes[2], y_sizes[2], channels;
    int is_wide;  // whether a thread can take 16 bytes of channels at once
} Pool;
