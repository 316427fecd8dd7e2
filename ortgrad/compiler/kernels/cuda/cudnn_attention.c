// Attention on tensor cores, by cuDNN. A plan is for one shape and takes a while to compile, so
// lengths are rounded up to a few, and cuDNN is told the real ones.
#include "kernel.h"

// Query i sees the keys from i - behind to i + ahead, where -1 is no limit. `scale` and `dropout`
// are the bits of a float64.
struct Arguments { int64_t scale, dropout, behind, ahead, has_bias, wants_d_bias; };

typedef struct {
    Arguments layer;
    int64_t is_backward, type, batch, heads, key_heads, queries, keys, size, value_size;
    int64_t has_lengths, bias[4];
} Problem;

#include "cudnn.h"

enum Operands {
    Q, K, V, BIAS, SEED, OFFSET, QUERY_LENGTHS, KEY_LENGTHS, Y, STATISTICS, DY, DQ, DK, DV, D_BIAS,
};

// 64, 128, 192, 256, 384, 512, 768 and so on. cuDNN skips the tiles that hold only padding.
static int64_t rounded_up(int64_t length) {
    int64_t step = 64;
    while (length > 4 * step) step *= 2;
    return CEIL_DIV(length, step) * step;
}

// Of [batch, length, heads, size].
static Operand of_tokens(void *data, const int64_t *shape, int is_output) {
    int64_t bytes = 2 * shape[2] * shape[3];
    return (Operand){data, shape[0], shape[1], bytes, rounded_up(shape[1]), bytes, is_output};
}

// Of [batch, heads, queries, keys].
static Operand of_scores(void *data, const int64_t *shape, const Problem *p, int is_output) {
    return (Operand){data, shape[0] * shape[1], shape[2], 2 * shape[3], p->bias[2], 2 * p->keys,
                     is_output, is_output};
}

static Operand of_statistics(void *data, const Problem *p, int64_t queries, int is_output) {
    return (Operand){data, p->batch * p->heads, 1, 4 * queries, 1, 4 * p->queries, is_output};
}

static Operand filled(int64_t bytes, int value) {
    return (Operand){.planes = 1, .padded_rows = 1, .padded_row_bytes = CEIL_DIV(bytes, 16) * 16,
                     .fill = value};
}

// The inputs are q, k, v, [bias], [seed], and then `more`.
static const char *read_attention(Call *call, int more, Problem *p, Operand *operands) {
    const Tensor *q = call->inputs, *k = q + 1, *v = q + 2, *x = q + 3;
    const Arguments *a = call->arguments;
    int type = q->type;
    REQUIRE(call->input_count == 3 + a->has_bias + !!a->dropout + more, "wrong number of inputs");
    REQUIRE((type == HALF || type == BFLOAT) && q->rank == 4 &&
                has_shape(k, type, SHAPE(q->shape[0], -1, -1, q->shape[3])) &&
                has_shape(v, type, SHAPE(q->shape[0], k->shape[1], k->shape[2], -1)) &&
                k->shape[2] && q->shape[2] % k->shape[2] == 0,
            "the queries, keys and values of an attention do not fit each other" IF_BROADCAST);
    int64_t queries = q->shape[1], keys = k->shape[1];
    *p = (Problem){*a, more > 0, type, q->shape[0], q->shape[2], k->shape[2], rounded_up(queries),
                   rounded_up(keys), q->shape[3], v->shape[3]};
    for (int i = Q; i <= V; i++) operands[i] = of_tokens(q[i].data, q[i].shape, 0);
    // Before cuDNN 9.16, the backward pass needs them unless 128 divides the number of keys.
    if ((p->has_lengths = queries != p->queries || keys != p->keys || keys % 128))
        operands[QUERY_LENGTHS] = filled(4 * p->batch, queries),
        operands[KEY_LENGTHS] = filled(4 * p->batch, keys);
    if (a->has_bias) {
        int64_t sizes[] = {p->batch, p->heads, queries};
        int fits = has_shape(x, type, SHAPE(-1, -1, -1, keys));
        for (int axis = 0; fits && axis < 3; axis++) {
            p->bias[axis] = x->shape[axis];
            fits = x->shape[axis] == sizes[axis] || (x->shape[axis] == 1 && !a->wants_d_bias);
        }
        REQUIRE(fits, "the mask of an attention does not fit its scores" IF_BROADCAST);
        p->bias[2] = x->shape[2] == 1 && !a->wants_d_bias ? 1 : p->queries, p->bias[3] = p->keys;
        operands[BIAS] = of_scores(x->data, x->shape, p, 0), x++;
    }
    if (!a->dropout) return NULL;
    // The first two of the columns' seeds make cuDNN's one. They are new in each layer and step.
    REQUIRE(x->type == INT32, "the dropout of an attention does not fit its scores");
    operands[SEED] = (Operand){x->data, 1, 1, 4 * MIN(x->size, 2), 1, 8};
    operands[OFFSET] = filled(8, 0);
    return NULL;
}

static int is_empty(const Problem *p) { return !p->batch || !p->heads || !p->queries || !p->keys; }

// Gives y, and for each query the log of its sum of exponentials.
EXPORT const char *cudnn_attention(Call *call) {
    Problem p;
    Operand operands[STATISTICS + 1] = {0};
    PASS_ON(read_attention(call, 0, &p, operands));
    int64_t queries = call->inputs->shape[1], shape[] = {p.batch, queries, p.heads, p.value_size};
    BlindRows rows = {.batch = p.batch, .heads = p.heads, .queries = queries, .size = p.value_size};
    TRY(rows.y = call->output(call, 0, p.type, 4, shape));
    TRY(rows.statistics = call->output(call, 1, FLOAT, SHAPE(2, p.batch, p.heads, queries)));
    operands[Y] = of_tokens(rows.y, shape, 1);
    operands[STATISTICS] = of_statistics(rows.statistics, &p, queries, 1);
    if (is_empty(&p)) return clear_outputs(call, operands, STATISTICS + 1);
    PASS_ON(run_graph(call, &p, operands, STATISTICS + 1));
    int64_t blocks = p.layer.has_bias * CEIL_DIV(p.batch * p.heads * queries, THREADS);
    return launch(call, CLEAR_BLIND_ROWS, blocks, 1, THREADS, &rows);
}

// Also takes y, the statistics and dy.
EXPORT const char *cudnn_attention_gradient(Call *call) {
    Problem p;
    Operand operands[D_BIAS + 1] = {0};
    PASS_ON(read_attention(call, 3, &p, operands));
    const Tensor *in = call->inputs, *y = in + call->input_count - 3, *dy = y + 2;
    int64_t queries = in->shape[1];
    REQUIRE(has_shape(y, p.type, SHAPE(p.batch, queries, p.heads, p.value_size)) &&
                has_shape(y + 1, FLOAT, SHAPE(2, p.batch, p.heads, queries)) &&
                has_shape(dy, p.type, y->rank, y->shape),
            "the gradient of an attention does not fit its result");
    operands[Y] = of_tokens(y->data, y->shape, 0), operands[DY] = of_tokens(dy->data, y->shape, 0);
    operands[STATISTICS] = of_statistics(y[1].data, &p, queries, 0);
    for (int i = Q; i < BIAS + p.layer.wants_d_bias; i++) {
        void *gradient;
        TRY(gradient = call->output(call, i, p.type, 4, in[i].shape));
        operands[DQ + i] = i == BIAS ? of_scores(gradient, in[i].shape, &p, 1)
                                     : of_tokens(gradient, in[i].shape, 1);
    }
    return is_empty(&p) ? clear_outputs(call, operands, D_BIAS + 1)
                        : run_graph(call, &p, operands, D_BIAS + 1);
}
