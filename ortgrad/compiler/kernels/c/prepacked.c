// y = x w, for a frozen matrix that ../../prepacked.py has laid out once, in 16-bit floats:
//
//     y[i][n] = sum over k of x[i][k] * w[n / PANEL][k][n % PANEL]
//
// In bfloat16 a panel's two halves of columns alternate, so that a shift or a mask widens a lane.
// With few rows the time is that of reading w, so half the bytes take half the time. All sums are
// in float32 and in the order of k, so a row's result does not depend on the other rows.
#include "narrow.h"

struct Arguments {
    int64_t columns, threads;
};

enum { PANEL = 32, SIDE = PANEL / 2, LINE = 2 * PANEL, MOST_ROWS = 6, BLOCK_ROWS = 16 * MOST_ROWS };
enum { WIDE = MIN(2, SIDE / LANES), NARROW = 1 };  // a tile's pairs, for few and for more rows

typedef struct {
    const float *x;
    const Tensor *w;
    float *y;
    int64_t rows, depth, columns, parts;
} Product;

// A panel is read from memory once, and then from the cache for each further tile. So that memory
// is never idle, each tile fetches its share of the next panel. A lone tile fetches just ahead.
typedef struct {
    uintptr_t address, step;
} Prefetch;

// A vector of columns from each half of a panel.
INLINE void load_pair(int type, const uint16_t *line, int64_t column, floats *pair) {
    if (type == BFLOAT) {
        unsigneds both = (unsigneds)load((const float *)(line + 2 * column));
        pair[0] = (floats)(both << 16), pair[1] = (floats)(both & 0xffff0000);
    } else {
        pair[0] = load_as(HALF, line, column, LANES);
        pair[1] = load_as(HALF, line, column + SIDE, LANES);
    }
}

INLINE void tile(int type, int rows, int pairs, const Product *p, int64_t row, int64_t panel,
                 int64_t column, Prefetch *ahead) {
    int64_t depth = p->depth;
    const float *x = p->x + row * depth;
    const uint16_t *line = (const uint16_t *)p->w->data + panel * depth * PANEL;
    uintptr_t address = ahead->address, step = ahead->step;
    floats sums[MOST_ROWS][2 * WIDE] = {0};
    _Pragma("GCC unroll 2")
    for (int64_t k = 0; k < depth; k++, line += PANEL, address += step) {
        __builtin_prefetch((const void *)address);
        floats w[2 * WIDE];
        _Pragma("GCC unroll 2")
        for (int j = 0; j < pairs; j++) load_pair(type, line, column + j * LANES, w + 2 * j);
        _Pragma("GCC unroll 6")
        for (int i = 0; i < rows; i++) {
            floats a = splat(x[i * depth + k]);
            _Pragma("GCC unroll 4")
            for (int j = 0; j < 2 * pairs; j++) sums[i][j] = v_fma(a, w[j], sums[i][j]);
        }
    }
    ahead->address = address;
    _Pragma("GCC unroll 6")
    for (int i = 0; i < rows; i++)
        _Pragma("GCC unroll 4")
        for (int j = 0; j < 2 * pairs; j++) {
            int64_t at = panel * PANEL + column + j / 2 * LANES + j % 2 * SIDE;
            if (at < p->columns)
                store_some(p->y + (row + i) * p->columns + at, sums[i][j],
                           MIN(LANES, p->columns - at));
        }
}

INLINE void multiply(int type, const Product *p, int64_t first, int64_t rows, int64_t panel) {
    int64_t strips = CEIL_DIV(rows, MOST_ROWS), width = (rows <= 2 ? WIDE : NARROW) * LANES;
    int64_t tiles = strips * (SIDE / width), bytes = p->depth * LINE;
    Prefetch ahead = {(uintptr_t)p->w->data + panel * bytes + (tiles > 1 ? bytes : 32 * LINE),
                      CEIL_DIV(LINE, tiles)};
    for (int64_t strip = 0; strip < strips; strip++) {
        int64_t start = rows * strip / strips, count = rows * (strip + 1) / strips - start;
        for (int64_t column = 0; column < SIDE; column += width)
            switch (count) {  // strips are even, so none of several has fewer than 3 rows
#define ROWS(n, pairs) \
    case n: tile(type, n, pairs, p, first + start, panel, column, &ahead); break;
                ROWS(1, WIDE) ROWS(2, WIDE)
                ROWS(3, NARROW) ROWS(4, NARROW) ROWS(5, NARROW) ROWS(6, NARROW)
            }
    }
}

// One block of rows, with one thread's share of the panels.
static void part(const void *product, int64_t task, void *scratch) {
    (void)scratch;
    const Product *p = product;
    int64_t first = task / p->parts * BLOCK_ROWS, rows = MIN(BLOCK_ROWS, p->rows - first);
    int64_t panels = p->w->shape[0], own = task % p->parts;
    for (int64_t i = panels * own / p->parts; i < panels * (own + 1) / p->parts; i++) {
        if (p->w->type == BFLOAT) multiply(BFLOAT, p, first, rows, i);
        else multiply(HALF, p, first, rows, i);
    }
}

EXPORT const char *prepacked_matmul(Call *call) {
    static const char MISFIT[] = "the factors of a matmul do not fit each other";
    REQUIRE(call->input_count == 2, "wrong number of inputs");
    const Tensor *x = call->inputs, *w = x + 1;
    int64_t columns = call->arguments->columns, panels = CEIL_DIV(columns, PANEL), shape[MAX_RANK];
    REQUIRE(x->type == FLOAT && x->rank > 0 && (w->type == BFLOAT || w->type == HALF), MISFIT);
    int64_t depth = x->shape[x->rank - 1];
    REQUIRE(depth > 0 && columns > 0 && has_shape(w, w->type, SHAPE(panels, depth, PANEL)), MISFIT);
    for (int axis = 0; axis < x->rank; axis++) shape[axis] = x->shape[axis];
    shape[x->rank - 1] = columns;
    Product p = {x->data, w, call->output(call, 0, FLOAT, x->rank, shape), x->size / depth, depth,
                 columns, MAX(1, MIN(call->arguments->threads, panels))};
    TRY(p.y);
    if (p.rows) TRY(call->parallel(call, CEIL_DIV(p.rows, BLOCK_ROWS) * p.parts, part, &p, 0));
    return NULL;
}
