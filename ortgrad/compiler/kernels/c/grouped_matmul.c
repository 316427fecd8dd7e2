// Matmuls in which each group of rows has a matrix of its own. A quantized matrix is unpacked in
// blocks that stay in the cache. The definitions are in gradient_builders/rules/grouped_matmul.py.
#include "gemm.h"
#include "packed.h"

struct Arguments {
    int64_t transpose, has_bias;
    Quantization quantization;  // of one group's matrix, with 0 bits for floats
};

enum {
    TASK_COLUMNS = 512,  // of the result
    DEPTH = 256, STRIP = 64,  // of a block of the weights
};

static const char MISFIT_GROUPS[] = "the experts' weights do not fit their inputs";

typedef struct {
    const Tensor *x, *bias, *weights, *scales, *zeros;
    const int64_t *offsets;
    Quantization q;
    int64_t groups, n, k, transpose, tasks_per_group;
    float *y;
} Grouped;

// From the first two inputs: the rows, and where each group of them begins.
static const char *read_groups(Grouped *g, const Tensor *x) {
    const Tensor *offsets = x + 1;
    REQUIRE(has_floats(x) && x->rank == 2, MISFIT_GROUPS);
    REQUIRE(has_shape(offsets, INT64, SHAPE(-1)) && offsets->size, MISFIT_GROUPS);
    *g = (Grouped){.x = x, .offsets = offsets->data, .groups = offsets->size - 1};
    REQUIRE(g->offsets[0] == 0 && g->offsets[g->groups] == x->shape[0], MISFIT_GROUPS);
    for (int64_t i = 0; i < g->groups; i++)
        REQUIRE(g->offsets[i] <= g->offsets[i + 1], MISFIT_GROUPS);
    return NULL;
}

INLINE Matrix rows_of(const Tensor *x, int64_t first) {
    int64_t width = x->shape[x->rank - 1];
    return (Matrix){element(x->type, x->data, first * width), x->type, width};
}

INLINE void widen(const Tensor *x, int64_t first, int64_t count, float *to) {
    WITH_LANES(i, count, { store_some(to + i, load_as(x->type, x->data, first + i, lanes), lanes); })
}

// A part of a group's stored matrix. `room` has space for it and for as many scales.
static Matrix stored_part(const Grouped *g, int64_t group, PackedPart part, float *room) {
    const Quantization q = g->q;
    int64_t top = group * q.N + part.top;
    if (!q.bits) return submatrix(rows_of(g->weights, top), 0, part.left);
    int64_t blocks = q.K / q.block_size, row = staggered(part.columns);
    float *scales = room + part.rows * row;
    Packed p = {part.rows, q.K, q.block_size, q.bits, blocks, scales};
    p.levels = (const uint8_t *)g->weights->data + top * q.K * q.bits / 8;
    if (g->scales->type == FLOAT) p.scales = (const float *)g->scales->data + top * blocks;
    else {
        int64_t first = part.left / q.block_size;
        int64_t count = CEIL_DIV(part.left + part.columns, q.block_size) - first;
        for (int64_t i = 0, at = first; i < part.rows; i++, at += blocks)
            widen(g->scales, top * blocks + at, count, scales + at);
    }
    Tensor zeros = {.type = UINT8};
    if (g->zeros)
        zeros.data = (uint8_t *)g->zeros->data + top * CEIL_DIV(blocks * q.bits, 8), p.zeros = &zeros;
    unpack_part(&p, (PackedPart){0, part.rows, part.left, part.columns}, FLOAT, room, row);
    return (Matrix){room, FLOAT, row};
}

// [depth, width] of a group's second factor, from [k, column] on.
INLINE Matrix factor_part(const Grouped *g, int64_t group, int64_t k, int64_t depth,
                          int64_t column, int64_t width, float *room) {
    if (g->transpose) return transposed(stored_part(g, group, (PackedPart){column, width, k, depth}, room));
    return stored_part(g, group, (PackedPart){k, depth, column, width}, room);
}

typedef struct {
    float bias[TASK_COLUMNS];
    word right[DEPTH * PANEL], left[GEMM_ROWS * (DEPTH + 64)];
    float unpacked[];
} Scratch;

static void multiply_group(const void *state, int64_t task, void *scratch) {
    const Grouped *g = state;
    Scratch *s = scratch;
    int64_t group = task / g->tasks_per_group, left = task % g->tasks_per_group * TASK_COLUMNS;
    int64_t right = MIN(left + TASK_COLUMNS, g->n), end = g->offsets[group + 1];
    if (g->bias) widen(g->bias, group * g->n + left, right - left, s->bias);
    for (int64_t top = g->offsets[group]; top < end; top += GEMM_ROWS)
        for (int64_t k = 0; k < g->k; k += DEPTH) {
            int64_t rows = MIN(end - top, GEMM_ROWS), depth = MIN(g->k - k, DEPTH);
            Left a = pack_left(submatrix(rows_of(g->x, top), 0, k), rows, depth, s->left);
            for (int64_t strip = left; strip < right; strip += STRIP) {
                int64_t width = MIN(right - strip, STRIP);
                Matrix w = factor_part(g, group, k, depth, strip, width, s->unpacked);
                for (int64_t j = 0; j < width; j += PANEL) {
                    int64_t column = strip + j, columns = MIN(width - j, PANEL);
                    Right b = pack_right(submatrix(w, 0, j), depth, columns, s->right);
                    float *y = g->y + top * g->n + column;
                    Addend addend = {k ? y : g->bias ? s->bias + column - left : NULL, k ? g->n : 0};
                    if (!g->q.bits) prefetch_panel(submatrix(w, 0, j + PANEL), depth, 0, 1);
                    multiply_add(rows, columns, depth, a, b, addend, (Result){y, FLOAT, g->n});
                }
            }
        }
}

// From the rows, the offsets, perhaps the biases, and the weights with any scales and zero points.
EXPORT const char *grouped_matmul(Call *call) {
    const Arguments *args = call->arguments;
    const Tensor *w = call->inputs + 2 + args->has_bias, *end = call->inputs + call->input_count;
    Grouped g;
    PASS_ON(read_groups(&g, call->inputs));
    Quantization q = args->quantization;
    int64_t blocks = q.bits ? q.K / q.block_size : 0;
    if (q.bits) {
        int64_t rows = g.groups * q.N;
        g.scales = w + 1, g.zeros = w + 2 < end ? w + 2 : NULL;
        REQUIRE(w->type == UINT8 && w->size == rows * q.K * q.bits / 8, MISFIT_GROUPS);
        REQUIRE(has_floats(g.scales) && g.scales->size == rows * blocks, "each block needs one scale");
        REQUIRE(!g.zeros || has_shape(g.zeros, UINT8, SHAPE(g.groups, q.N, CEIL_DIV(blocks * q.bits, 8))),
                "each block needs one zero point");
    } else {
        REQUIRE(has_floats(w) && has_shape(w, w->type, SHAPE(g.groups, -1, -1)), MISFIT_GROUPS);
        q.N = w->shape[1], q.K = w->shape[2];
    }
    g.weights = w, g.q = q, g.transpose = args->transpose, g.bias = args->has_bias ? w - 1 : NULL;
    g.n = g.transpose ? q.N : q.K, g.k = g.transpose ? q.K : q.N;
    REQUIRE(g.k && g.x->shape[1] == g.k, MISFIT_GROUPS);
    REQUIRE(!g.bias || (has_floats(g.bias) && g.bias->size == g.groups * g.n), MISFIT_GROUPS);
    TRY(g.y = call->output(call, 0, FLOAT, SHAPE(g.x->shape[0], g.n)));
    g.tasks_per_group = CEIL_DIV(g.n, TASK_COLUMNS);
    size_t bytes = sizeof(Scratch) + 4 * DEPTH * (staggered(STRIP) + blocks) + 4 * STRIP * 64;
    TRY(call->parallel(call, g.groups * g.tasks_per_group, multiply_group, &g, bytes));
    return NULL;
}

static void outer_of_group(const void *state, int64_t task, void *scratch) {
    const Grouped *g = state;
    int64_t group = task / g->tasks_per_group, first = g->offsets[group], m = g->x->shape[1];
    Gemm product = {m, g->n, g->offsets[group + 1] - first, .down = g->tasks_per_group, .across = 1};
    product.a = transposed(rows_of(g->x, first)), product.b = rows_of(g->weights, first);
    product.c = (Result){g->y + group * m * g->n, FLOAT, g->n};
    if (product.k) return gemm_block(&product, task % g->tasks_per_group, scratch);
    Block at = block_of(&product, task % g->tasks_per_group);
    __builtin_memset((float *)product.c.data + at.top * g->n, 0, 4 * at.rows * g->n);
}

// The transpose of a times b for each group, from a, the offsets and b.
EXPORT const char *grouped_outer(Call *call) {
    Grouped g;
    PASS_ON(read_groups(&g, call->inputs));
    const Tensor *b = g.weights = call->inputs + 2;
    REQUIRE(has_floats(b) && has_shape(b, b->type, SHAPE(g.x->shape[0], -1)), MISFIT_GROUPS);
    int64_t m = g.x->shape[1];
    g.n = b->shape[1], g.tasks_per_group = CEIL_DIV(m, GEMM_ROWS);
    TRY(g.y = call->output(call, 0, FLOAT, SHAPE(g.groups, m, g.n)));
    size_t bytes = factor_bytes(&(Gemm){.m = m});
    TRY(call->parallel(call, g.groups * g.tasks_per_group, outer_of_group, &g, bytes));
    return NULL;
}
