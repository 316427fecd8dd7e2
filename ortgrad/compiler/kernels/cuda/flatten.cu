// Many tensors into one vector of float32, a chunk for each block, with that chunk's norm.
#include "packs.cuh"
#include "flatten.h"

enum { HALF = 10, BFLOAT = 16 };

// Copies `size` elements and pads them to `padded_size`. Gives the thread's sum of squares.
template <class T> INLINE float copy_chunk(const T *from, float *to, int size, int padded_size) {
    enum { WIDTH = 16 / sizeof(T), TURNS = FLATTEN_CHUNK / FLATTEN_THREADS / WIDTH };
    int vectors = ((int64_t)from | (int64_t)to) % 16 ? 0 : size / WIDTH;
    float squares = 0;
    Pack<T, WIDTH> packs[TURNS];  // all loads are under way before the first is needed
    UNROLLED for (int turn = 0, i = threadIdx.x; turn < TURNS; turn++, i += FLATTEN_THREADS)
        if (i < vectors) packs[turn] = load<WIDTH>(from + i * WIDTH);
    UNROLLED for (int turn = 0, i = threadIdx.x; turn < TURNS; turn++, i += FLATTEN_THREADS) {
        if (i >= vectors) break;
        float x[WIDTH];
        UNROLLED for (int j = 0; j < WIDTH; j++)
            x[j] = packs[turn][j], squares = fmaf(x[j], x[j], squares);
        store(to + i * WIDTH, x);
    }
    ROLLED for (int i = vectors * WIDTH + threadIdx.x; i < padded_size; i += FLATTEN_THREADS) {
        float x = i < size ? (float)from[i] : 0.f;
        to[i] = x, squares = fmaf(x, x, squares);
    }
    return squares;
}

extern "C" __global__ void flatten(const Pieces p) {
    int which = 0;  // the last piece that starts at this block or before it
    for (int end = p.count; end - which > 1;) {
        int middle = (which + end) / 2;
        if (p.pieces[middle].first_block <= blockIdx.x) which = middle;
        else end = middle;
    }
    const Piece piece = p.pieces[which];
    int64_t first = (int64_t)(blockIdx.x - piece.first_block) * FLATTEN_CHUNK;
    int size = MAX(MIN(piece.size - first, FLATTEN_CHUNK), 0);
    int padded_size = MIN(piece.padded_size - first, FLATTEN_CHUNK);
    auto copy = [&](auto *from) {
        return copy_chunk(from + first, p.flat + piece.start + first, size, padded_size);
    };
    float squares = reduce_add(piece.type == HALF     ? copy((const half *)piece.data)
                               : piece.type == BFLOAT ? copy((const bfloat *)piece.data)
                                                      : copy((const float *)piece.data));
    if (threadIdx.x == 0) p.norms[blockIdx.x] = sqrtf(squares);
}
