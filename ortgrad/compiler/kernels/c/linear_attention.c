// Linear attention by the gated delta rule, with one decay for each token and head.
// gradient_builders/rules/linear_attention.py defines it. A task takes one head through its chunks.
//
// With S the state at a chunk's start, and D[i, j] what is left of token j's write at token i:
//
//     residuals  R = V - since_start K S - (K K' D, below the diagonal) U
//     writes     U = beta R
//     outputs    Y = since_start Q S + (Q K' D) U
//     next state   = since_start[last] S + K' (D[last] U)
//
// The queries are stacked on the keys, so that one matmul serves both.
#include "matmul.h"

enum { CHUNK = 32 };
enum { WIDTH = 8 };  // vectors, whose sums do not wait for each other
enum Inputs { Q, K, V, STATE, DECAY, BETA, DY, D_STATE };  // the gradients are in this order too

struct Arguments { int64_t key_size, value_size; };

typedef struct {
    const Tensor *inputs;
    float *outputs[BETA + 1];
    int64_t length, heads, key_size, value_size;
} Layer;

typedef struct {
    const Layer *layer;
    int64_t n, dk, dv;  // its tokens, and the sizes of a key and of a value
    int64_t first;      // its first token's index in [batch, length, heads]
    float beta[CHUNK], since_start[CHUNK], between[CHUNK][CHUNK];
    float scores[2 * CHUNK * CHUNK];  // [2n, n]: Q K' D on K K' D, with zeros where none is seen
    float *qk, *d_qk;                 // [2n, dk]
    float *pair;                      // [2n, dv]
    float *writes, *recalled;         // [n, dv]
    float *packed, *states;
} Chunk;

static size_t scratch_bytes(const Layer *l, int64_t states) {
    int64_t dk = l->key_size, dv = l->value_size, widest = MAX(MAX(dk, dv), CHUNK);
    return 4 * (4 * CHUNK * (dk + dv) + states * dk * dv) + right_bytes(widest, widest);
}

static void carve(Chunk *c, const Layer *l, float *scratch) {
    int64_t dk = c->dk = l->key_size, dv = c->dv = l->value_size, widest = MAX(MAX(dk, dv), CHUNK);
    c->layer = l, c->qk = scratch, c->d_qk = c->qk + 2 * CHUNK * dk;
    c->pair = c->d_qk + 2 * CHUNK * dk, c->writes = c->pair + 2 * CHUNK * dv;
    c->recalled = c->writes + CHUNK * dv, c->packed = c->recalled + CHUNK * dv;
    c->states = c->packed + right_bytes(widest, widest) / 4;
}

INLINE Matrix rows(const float *data, int64_t row) { return (Matrix){data, FLOAT, row}; }
INLINE Matrix columns(const float *data, int64_t row) { return transposed(rows(data, row)); }

// y[m, n] = a[m, k] b[k, n], or with `adds` y += a b.
static void product(const Chunk *c, int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, float *y,
                    int adds) {
    multiply(m, n, k, as_left(a, m, k, NULL), as_right(b, k, n, c->packed), y, n, adds);
}

static void scale(float *y, float factor, const float *x, int64_t size) {
    WITH_LANES(j, size, store_some(y + j, load_some(x + j, lanes) * factor, lanes))
}

static float inner(const float *a, const float *b, int64_t size) {
    floats sum = {0};
    WITH_LANES(j, size, sum = v_fma(load_some(a + j, lanes), load_some(b + j, lanes), sum))
    return reduce_add(sum);
}

INLINE void subtract_vectors(float *y, const float *weights, int64_t step, const float *x,
                             int64_t count, int64_t size, int vectors, int lanes) {
    floats sum[WIDTH];
    UNROLLED for (int j = 0; j < vectors; j++) sum[j] = load_some(y + j * LANES, lanes);
    for (int64_t i = 0; i < count; i++, x += size)
        UNROLLED for (int j = 0; j < vectors; j++)
            sum[j] = v_fma(splat(-weights[i * step]), load_some(x + j * LANES, lanes), sum[j]);
    UNROLLED for (int j = 0; j < vectors; j++) store_some(y + j * LANES, sum[j], lanes);
}

// y -= the sum of `count` rows of x, times weights that lie `step` apart.
static void subtract_rows(float *y, const float *weights, int64_t step, const float *x,
                          int64_t count, int64_t size) {
    int64_t done = 0;
    for (; done + WIDTH * LANES <= size; done += WIDTH * LANES)
        subtract_vectors(y + done, weights, step, x + done, count, size, WIDTH, LANES);
    WITH_LANES(j, size - done,
               subtract_vectors(y + done + j, weights, step, x + done + j, count, size, 1, lanes))
}

// The chunk's token i in a tensor of [batch, length, heads, size].
INLINE float *token(const Chunk *c, const void *data, int64_t i, int64_t size) {
    return (float *)data + (c->first + i * c->layer->heads) * size;
}

static void read_tokens(const Chunk *c, const void *from, float *to, int64_t size) {
    for (int64_t i = 0; i < c->n; i++) scale(to + i * size, 1, token(c, from, i, size), size);
}

static void write_tokens(const Chunk *c, const float *from, float *to, int64_t size) {
    for (int64_t i = 0; i < c->n; i++) scale(token(c, to, i, size), 1, from + i * size, size);
}

// What has all but decayed counts as zero, since processors are slow on denormal numbers.
INLINE float flushed(float x) { return x < 0x1p-60f ? 0 : x; }

// Multiplies a matrix in the layout of the scores by D.
static void decay_scores(const Chunk *c, float *scores) {
    for (int64_t i = 0, n = c->n; i < n; i++)
        for (int64_t j = 0; j < n; j++) {
            float *of_query = scores + i * n + j, *of_key = of_query + n * n;
            *of_query = j <= i ? *of_query * c->between[i][j] : 0;
            *of_key = j < i ? *of_key * c->between[i][j] : 0;
        }
}

// Finds all that does not depend on the state, for the tokens from `start` on.
static void open_chunk(Chunk *c, int64_t task, int64_t start) {
    const Layer *l = c->layer;
    int64_t n = c->n = MIN(l->length - start, CHUNK), dk = c->dk;
    c->first = (task / l->heads * l->length + start) * l->heads + task % l->heads;
    for (int64_t i = 0; i < n; i++) {
        float kept = v_exp(splat(*token(c, l->inputs[DECAY].data, i, 1)))[0];
        c->beta[i] = *token(c, l->inputs[BETA].data, i, 1);
        c->since_start[i] = flushed(i ? c->since_start[i - 1] * kept : kept);
        for (int64_t j = 0; j < i; j++) c->between[i][j] = flushed(c->between[i - 1][j] * kept);
        c->between[i][i] = 1;
    }
    read_tokens(c, l->inputs[Q].data, c->qk, dk);
    read_tokens(c, l->inputs[K].data, c->qk + n * dk, dk);
    product(c, 2 * n, n, dk, rows(c->qk, dk), columns(c->qk + n * dk, dk), c->scores, 0);
    decay_scores(c, c->scores);
}

static void decay_writes_until_end(Chunk *c) {
    for (int64_t i = 0, dv = c->dv; i < c->n; i++)
        scale(c->writes + i * dv, c->between[c->n - 1][i], c->writes + i * dv, dv);
}

// Moves `state` to the chunk's end. The residuals stay in the second half of `pair`.
static void advance(Chunk *c, float *state, float *y_or_null) {
    int64_t n = c->n, dk = c->dk, dv = c->dv, from = y_or_null ? 0 : n;
    product(c, 2 * n - from, dv, dk, rows(c->qk + from * dk, dk), rows(state, dv),
            c->pair + from * dv, 0);
    for (int64_t i = 0; i < n; i++) {
        const float *v = token(c, c->layer->inputs[V].data, i, dv);
        float *r = c->pair + (n + i) * dv, kept = c->since_start[i];
        WITH_LANES(j, dv, {
            store_some(r + j, load_some(v + j, lanes) - load_some(r + j, lanes) * kept, lanes);
        })
        subtract_rows(r, c->scores + (n + i) * n, 1, c->writes, i, dv);
        scale(c->writes + i * dv, c->beta[i], r, dv);
        if (y_or_null) scale(c->pair + i * dv, kept, c->pair + i * dv, dv);
    }
    if (y_or_null) {
        product(c, n, dv, n, rows(c->scores, n), rows(c->writes, dv), c->pair, 1);
        write_tokens(c, c->pair, y_or_null, dv);
    }
    decay_writes_until_end(c);
    scale(state, c->since_start[n - 1], state, dk * dv);
    product(c, dk, dv, n, columns(c->qk + n * dk, dk), rows(c->writes, dv), state, 1);
}

static void forward(const void *layer, int64_t task, void *scratch) {
    const Layer *l = layer;
    Chunk c;
    carve(&c, l, scratch);
    int64_t size = c.dk * c.dv;
    float *state = l->outputs[1] + task * size;
    scale(state, 1, (const float *)l->inputs[STATE].data + task * size, size);
    for (int64_t start = 0; start < l->length; start += CHUNK)
        open_chunk(&c, task, start), advance(&c, state, l->outputs[0]);
}

// Moves `d_state` to the chunk's start, where the state was `state`, and writes the tokens'
// gradients. That of the values holds the residuals until then.
static void retreat(Chunk *c, const float *state, float *d_state) {
    const Layer *l = c->layer;
    int64_t n = c->n, dk = c->dk, dv = c->dv;
    float *keys = c->qk + n * dk, *d_keys = c->d_qk + n * dk, *d_residuals = c->pair + n * dv;
    float d_scores[2 * CHUNK * CHUNK], d_decay[CHUNK], kept = c->since_start[n - 1];

    // `pair` becomes dY on -dR. Each product of decays gives its gradient to all of its factors.
    read_tokens(c, l->inputs[DY].data, c->pair, dv);
    product(c, n, dv, dk, rows(keys, dk), rows(d_state, dv), c->recalled, 0);
    float through_end = kept * inner(state, d_state, dk * dv);
    for (int64_t i = 0; i < n; i++) {
        float *d_write = c->recalled + i * dv;
        scale(c->writes + i * dv, c->beta[i], token(c, l->outputs[V], i, dv), dv);
        scale(d_write, c->between[n - 1][i], d_write, dv);
        d_decay[i] = through_end, through_end += inner(c->writes + i * dv, d_write, dv);
    }
    product(c, n, dv, n, columns(c->scores, n), rows(c->pair, dv), c->recalled, 1);
    for (int64_t i = n - 1; i >= 0; i--) {
        float *negated = d_residuals + i * dv, *d_value = token(c, l->outputs[V], i, dv);
        scale(negated, -1, c->recalled + i * dv, dv);
        subtract_rows(negated, c->scores + (n + i + 1) * n + i, n, negated + dv, n - 1 - i, dv);
        *token(c, l->outputs[BETA], i, 1) = -inner(negated, d_value, dv);
        scale(negated, c->beta[i], negated, dv), scale(d_value, -1, negated, dv);
    }

    product(c, 2 * n, n, dv, rows(c->pair, dv), columns(c->writes, dv), d_scores, 0);
    for (int64_t i = 0; i < 2 * n; i++)
        scale(c->pair + i * dv, c->since_start[i % n], c->pair + i * dv, dv);
    product(c, 2 * n, dk, dv, rows(c->pair, dv), columns(state, dv), c->d_qk, 0);
    for (int64_t i = 0; i < 2 * n; i++) {
        float sum = inner(c->qk + i * dk, c->d_qk + i * dk, dk);
        for (int64_t j = 0, last = i % n; j <= last; j++)
            d_decay[j] += sum, sum += d_scores[i * n + j] * c->scores[i * n + j];
    }
    write_tokens(c, d_decay, l->outputs[DECAY], 1);

    decay_scores(c, d_scores), decay_writes_until_end(c);
    product(c, 2 * n, dk, n, rows(d_scores, n), rows(keys, dk), c->d_qk, 1);
    product(c, n, dk, 2 * n, columns(d_scores, n), rows(c->qk, dk), d_keys, 1);
    product(c, n, dk, dv, rows(c->writes, dv), columns(d_state, dv), d_keys, 1);
    write_tokens(c, c->d_qk, l->outputs[Q], dk), write_tokens(c, d_keys, l->outputs[K], dk);
    scale(d_state, kept, d_state, dk * dv);
    product(c, dk, dv, 2 * n, columns(c->qk, dk), rows(c->pair, dv), d_state, 1);
}

// Computes the state at each chunk's start again, and then goes back.
static void backward(const void *layer, int64_t task, void *scratch) {
    const Layer *l = layer;
    Chunk c;
    carve(&c, l, scratch);
    int64_t size = c.dk * c.dv, chunks = CEIL_DIV(l->length, CHUNK);
    float *d_state = l->outputs[STATE] + task * size;
    scale(c.states, 1, (const float *)l->inputs[STATE].data + task * size, size);
    for (int64_t i = 0; i < chunks; i++) {
        float *next = c.states + (i + 1) * size;
        scale(next, 1, next - size, size);
        open_chunk(&c, task, i * CHUNK), advance(&c, next, NULL);
        write_tokens(&c, c.pair + c.n * c.dv, l->outputs[V], c.dv);
    }
    scale(d_state, 1, (const float *)l->inputs[D_STATE].data + task * size, size);
    for (int64_t i = chunks - 1; i >= 0; i--)
        open_chunk(&c, task, i * CHUNK), retreat(&c, c.states + i * size, d_state);
}

// Each output has the shape of the input that `like` names.
static const char *run(Call *call, int inputs, int outputs, const enum Inputs *like, Task *task) {
    static const char MISFIT[] = "the inputs of a linear attention do not fit each other";
    REQUIRE(call->input_count == inputs, "wrong number of inputs");
    const Tensor *x = call->inputs;
    int64_t dk = call->arguments->key_size, dv = call->arguments->value_size;
    REQUIRE(x->rank == 4 && dk > 0 && dv > 0, MISFIT);
    int64_t batch = x->shape[0];
    Layer l = {x, .length = x->shape[1], .heads = x->shape[2], .key_size = dk, .value_size = dv};
    int64_t sizes[] = {[Q] = dk, [K] = dk, [V] = dv, [DECAY] = 1, [BETA] = 1, [DY] = dv};
    for (int i = 0; i < inputs; i++)
        REQUIRE(i == STATE || i == D_STATE
                    ? has_shape(x + i, FLOAT, SHAPE(batch, l.heads, dk, dv))
                    : has_shape(x + i, FLOAT, SHAPE(batch, l.length, l.heads, sizes[i])),
                MISFIT);
    for (int i = 0; i < outputs; i++)
        TRY(l.outputs[i] = call->output(call, i, FLOAT, 4, x[like[i]].shape));
    int64_t states = task == backward ? CEIL_DIV(l.length, CHUNK) + 1 : 0;
    if (batch && l.heads)
        TRY(call->parallel(call, batch * l.heads, task, &l, scratch_bytes(&l, states)));
    return NULL;
}

EXPORT const char *linear_attention(Call *call) {
    return run(call, BETA + 1, 2, (enum Inputs[]){V, STATE}, forward);
}

EXPORT const char *linear_attention_gradient(Call *call) {
    return run(call, D_STATE + 1, 6, (enum Inputs[]){Q, K, V, STATE, DECAY, BETA}, backward);
}
