// What the host tells around_cudnn.cu.
#pragma once

enum { THREADS = 256, MOST_OPERANDS = 16 };

// Planes of rows. Lengths are in units of 2 bytes. Only a wide copy fills with other than zeros.
typedef struct {
    const void *from;
    void *to;
    int64_t planes, from_rows, from_length, to_rows, to_length;
    int fill, is_wide;  // wide: 16 bytes divide both addresses and both lengths
} Resize;

typedef struct {
    Resize of[MOST_OPERANDS];
} Resizes;

typedef struct {
    short *y;  // [batch, queries, heads, size]
    float *statistics;  // [batch, heads, queries]
    int64_t batch, heads, queries, size;
} BlindRows;
