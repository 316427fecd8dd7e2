// Matmuls in which each group of rows has a matrix of its own. A quantized matrix is unpacked in
// parts that stay in the cache. The definitions are in gradient_builders/rules/grouped_matmul.py.
#include "experts.h"
#include "gemm.h"

struct Arguments {
    int64_t transpose, has_bias;
    Quantization quantization;  // of one group's matrix, with 0 bits for floats
};

enum {
    TASK_COLUMNS = 512, MOST_ROWS = 192,  // of the part of a group's result that is made at a time
    FEW_ROWS = 2,
};

typedef struct {
    const Tensor *x, *bias, *other;  // the last is the second factor of `grouped_outer`
    const int64_t *offsets;
    Experts experts;
    int64_t groups, n, k, transpose, tasks_per_group;
    float *y;
} Grouped;

// From the first two inputs: the rows, and where each group of them begins.
static const char *read_groups(Grouped *g, const Tensor *x) {
    const Tensor *offsets = x + 1;
    REQUIRE(has_floats(x) && x->rank == 2, MISFIT_EXPERTS);
    REQUIRE(has_shape(offsets, INT64, SHAPE(-1)) && offsets->size, MISFIT_EXPERTS);
    *g = (Grouped){.x = x, .offsets = offsets->data, .groups = offsets->size - 1};
    REQUIRE(g->offsets[0] == 0 && g->offsets[g->groups] == x->shape[0], MISFIT_EXPERTS);
    for (int64_t i = 0; i < g->groups; i++)
        REQUIRE(g->offsets[i] <= g->offsets[i + 1], MISFIT_EXPERTS);
    return NULL;
}

// Where a group's second factor has its part from [k, column] on.
INLINE PackedPart part_at(const Grouped *g, int64_t group, int64_t k, int64_t column) {
    int64_t depth = MAX(MIN(g->k - k, DEPTH), 0), width = MIN(g->n - column, STRIP);
    int64_t top = group * g->experts.q.N;
    return g->transpose ? (PackedPart){top + column, width, k, depth}
                        : (PackedPart){top + k, depth, column, width};
}

typedef struct {
    word left[MOST_ROWS * (DEPTH + 16)], right[DEPTH * STRIP];
    Unpacked unpacked;
} Scratch;

static void widen(const Tensor *x, int64_t first, int64_t count, float *to) {
    WITH_LANES(i, count, {
        store_some(to + i, load_as(x->type, x->data, first + i, lanes), lanes);
    })
}

// For a token or two, as in generation, packing the weights would cost more than it saves.
static void multiply_few_rows(const Grouped *g, int64_t group, Block at, float *x) {
    float *y = g->y + at.top * g->n, *room = x + at.rows * g->k;
    widen(g->x, at.top * g->k, at.rows * g->k, x);
    for (int64_t j = at.left; j < at.right; j++)
        for (int64_t i = 0; i < at.rows; i++) {
            float sum = dot_with_row(&g->experts, group * g->n + j, x + i * g->k, room);
            y[i * g->n + j] = g->bias ? y[i * g->n + j] + sum : sum;
        }
}

static void multiply_rows(const Grouped *g, int64_t group, Block at, Scratch *s) {
    float *y = g->y + at.top * g->n;
    for (int64_t k = 0; k < g->k; k += DEPTH) {
        int64_t depth = MIN(g->k - k, DEPTH);
        Left a = pack_left(submatrix(rows_of(g->x, at.top), 0, k), at.rows, depth, s->left);
        for (int64_t column = at.left; column < at.right; column += STRIP) {
            int64_t width = MIN(at.right - column, STRIP);
            PackedPart part = part_at(g, group, k, column);
            PackedPart next = column + STRIP < at.right ? part_at(g, group, k, column + STRIP)
                                                        : part_at(g, group, k + DEPTH, at.left);
            Matrix w = read_part(&g->experts, part, g->transpose, &s->unpacked);
            Right b = g->experts.q.bits ? as_right(w, depth, width, s->right)
                                        : pack_right(w, depth, width, s->right);
            Prefetch ahead[2];
            int count = prefetch_weights(&g->experts, next, tiles_in(at.rows - 3, width), ahead);
            multiply_prefetching(at.rows, width, depth, a, b, y + column, g->n, k || g->bias,
                                 ahead, count);
            for (int i = 0; i < count; i++)  // few rows make no whole tile, and leave it all
                ahead[i].pace = INT32_MAX, prefetch_more(ahead + i);
        }
    }
}

static void multiply_group(const void *state, int64_t task, void *scratch) {
    const Grouped *g = state;
    int64_t group = task / g->tasks_per_group, left = task % g->tasks_per_group * TASK_COLUMNS;
    int64_t first = g->offsets[group], rows = g->offsets[group + 1] - first;
    for (int64_t i = 0, count = CEIL_DIV(rows, MOST_ROWS); i < count; i++) {
        int64_t top = rows * i / count, end = rows * (i + 1) / count;
        Block at = {first + top, end - top, left, MIN(left + TASK_COLUMNS, g->n)};
        for (int64_t row = at.top; g->bias && row < at.top + at.rows; row++)
            widen(g->bias, group * g->n + left, at.right - left, g->y + row * g->n + left);
        if (g->transpose && rows <= FEW_ROWS) multiply_few_rows(g, group, at, scratch);
        else multiply_rows(g, group, at, scratch);
    }
}

// From the rows, the offsets, perhaps the biases, and then the tensors of `read_experts`.
EXPORT const char *grouped_matmul(Call *call) {
    const Arguments *args = call->arguments;
    int first = 2 + args->has_bias;
    Grouped g;
    PASS_ON(read_groups(&g, call->inputs));
    PASS_ON(read_experts(&g.experts, call->inputs + first, call->input_count - first, g.groups,
                         args->quantization));
    const Quantization q = g.experts.q;
    g.transpose = args->transpose, g.bias = args->has_bias ? call->inputs + 2 : NULL;
    g.n = g.transpose ? q.N : q.K, g.k = g.transpose ? q.K : q.N;
    REQUIRE(g.k && g.x->shape[1] == g.k, MISFIT_EXPERTS);
    REQUIRE(!g.bias || (has_floats(g.bias) && g.bias->size == g.groups * g.n), MISFIT_EXPERTS);
    TRY(g.y = call->output(call, 0, FLOAT, SHAPE(g.x->shape[0], g.n)));
    g.tasks_per_group = CEIL_DIV(g.n, TASK_COLUMNS);
    size_t bytes = MAX(sizeof(Scratch), 4 * (size_t)(FEW_ROWS + 1) * g.k);
    TRY(call->parallel(call, g.groups * g.tasks_per_group, multiply_group, &g, bytes));
    return NULL;
}

static void outer_of_group(const void *state, int64_t task, void *scratch) {
    const Grouped *g = state;
    int64_t group = task / g->tasks_per_group, first = g->offsets[group], m = g->x->shape[1];
    Gemm product = {m, g->n, g->offsets[group + 1] - first};
    product.a = transposed(rows_of(g->x, first)), product.b = rows_of(g->other, first);
    product.c = (Result){g->y + group * m * g->n, FLOAT, g->n};
    product.down = g->tasks_per_group, product.across = 1;
    if (product.k) return gemm_block(&product, task % g->tasks_per_group, scratch);
    Block at = block_of(&product, task % g->tasks_per_group);
    __builtin_memset((float *)product.c.data + at.top * g->n, 0, 4 * at.rows * g->n);
}

// The transpose of a times b for each group, from a, the offsets and b.
EXPORT const char *grouped_outer(Call *call) {
    Grouped g;
    PASS_ON(read_groups(&g, call->inputs));
    const Tensor *b = g.other = call->inputs + 2;
    REQUIRE(has_floats(b) && has_shape(b, b->type, SHAPE(g.x->shape[0], -1)), MISFIT_EXPERTS);
    int64_t m = g.x->shape[1];
    g.n = b->shape[1], g.tasks_per_group = CEIL_DIV(m, GEMM_ROWS);
    TRY(g.y = call->output(call, 0, FLOAT, SHAPE(g.groups, m, g.n)));
    size_t bytes = factor_bytes(&(Gemm){.m = m});
    TRY(call->parallel(call, g.groups * g.tasks_per_group, outer_of_group, &g, bytes));
    return NULL;
}
