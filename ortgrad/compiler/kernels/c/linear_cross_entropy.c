// The last linear layer, a chunk of rows at a time: each label's log-probability, each row's
// arg-max and, from a cotangent for each row, the gradients. Rows that are ignored cost nothing.
// `LastLayer` in gradient_builders/rules/cross_entropy.py defines it.
//
// A chunk's logits have a row for each class and a lane for each of its rows, so the softmax needs
// no sum across a vector. The weights go through the cache a block of classes at a time.
#include "linear_cross_entropy.h"
#include "prefetch.h"

enum {
    BLOCK = 192,  // classes
    FORWARD_PARTS = 32, BACKWARD_PARTS = 8,  // of the blocks, at most; the latter each sum a dx
    FEWEST_ROWS = 256,  // with fewer in a chunk, the weights would be read too often
    MOST_ROWS = 512,
    CHUNK_BYTES = 1 << 24,  // of exponentials, unless that is too few rows
};

// What a term needs of a chunk's x [count, size].
typedef struct {
    void *x, *logits_room, *dw_room;
    Right for_logits;
    union {  // as the weights are transposed or not
        Right for_dw;
        Left for_dw_left;
    };
    float *sums;  // of dx, [parts, count, size]
} TermChunk;

typedef struct {
    const Term *terms;
    TermChunk chunks[MOST_TERMS];
    const float *bias;
    float *d_bias;
    int64_t term_count, classes, blocks, parts;
    float scale, cap;

    const int64_t *rows;  // those of this chunk
    int64_t count, panels;  // of its rows
    int is_first, has_gradients;
    int32_t labels[MOST_ROWS];
    float d_log_p[MOST_ROWS], picked[MOST_ROWS];  // `picked` is the label's logit
    void *exps;  // STORED [blocks, panels, BLOCK, PANEL]: exp(logit - its block's maximum)
    float *block_max, *block_sum;  // [blocks, panels, PANEL]. `normalize` turns sums into scales
    int32_t *block_argmax;
} Layer;

#define CHUNK(t) (l->chunks[(t) - l->terms])
#define EACH_OF_PANEL(v) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)

// Hands out parts of a task's scratch.
static void *take(void **scratch, size_t bytes) {
    return *scratch += bytes, *scratch - bytes;
}

// Each term has two tasks, one for each form of its x.
static void pack_x(const void *state, int64_t index, void *unused) {
    Layer *l = (Layer *)state;
    const Term *t = l->terms + index / 2;
    TermChunk *c = &CHUNK(t);
    Matrix x = {c->x, STORED, t->size};
    if (index % 2) c->for_logits = pack_right(transposed(x), t->size, l->count, c->logits_room);
    else if (t->dw && t->is_transposed) c->for_dw = pack_right(x, l->count, t->size, c->dw_room);
    else if (t->dw) c->for_dw_left = pack_left(transposed(x), t->size, l->count, c->dw_room);
}

static int64_t classes_in(const Layer *l, int64_t block) {
    return MIN(l->classes - block * BLOCK, BLOCK);
}

// A block of a term's weights or of their gradient, as [classes, size].
static Matrix block_of(const Term *t, const void *data, int type, int64_t block) {
    Matrix whole = {data, type, t->is_transposed ? t->size : t->classes, !t->is_transposed};
    return data ? submatrix(whole, block * BLOCK, 0) : whole;
}

static size_t unpacked_bytes(const Term *t) { return t->w ? 0 : BLOCK * staggered(t->size) * 4; }

static Matrix weights(const Layer *l, const Term *t, int64_t block, float *room) {
    if (t->w) return block_of(t, t->w, t->w_type, block);
    unpack_rows(&t->packed, block * BLOCK, classes_in(l, block), room, staggered(t->size));
    return (Matrix){room, FLOAT, staggered(t->size)};
}

static Prefetch weights_ahead(const Layer *l, const Term *t, int64_t block, int64_t tiles) {
    if (block == l->blocks) return (Prefetch){0};
    return prefetch_of(block_of(t, t->w, t->w_type, block), classes_in(l, block), t->size, tiles);
}

static void *exps_of(const Layer *l, int64_t block, int64_t panel) {
    return element(STORED, l->exps, (block * l->panels + panel) * BLOCK * PANEL);
}

static Prefetch exps_ahead(const Layer *l, int64_t block, int64_t tiles) {
    if (!l->has_gradients || block == l->blocks) return (Prefetch){0};
    return prefetch_of((Matrix){exps_of(l, block, 0), STORED}, 1, l->panels * BLOCK * PANEL, tiles);
}

static const float NO_BIAS[BLOCK];

// Adds the bias, and applies the scale and the cap.
static void finish_logits(const Layer *l, float *logits, const float *bias, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        EACH_OF_PANEL(v) {
            float *at = logits + i * PANEL + v * LANES;
            floats z = (load(at) + bias[i]) * l->scale;
            store(at, l->cap ? v_tanh(z) * l->cap : z);
        }
}

// The derivative of the cap, from its result. Where an exponential has underflowed, it is 0.
INLINE floats cap_slope(const Layer *l, floats logits) {
    floats tanh = logits * (1 / l->cap);
    return v_max(1 - tanh * tanh, splat(0)) * l->cap;
}

// The softmax within a block, of the matmuls' sum [classes, PANEL].
static void block_softmax(Layer *l, int64_t block, int64_t panel, float *logits) {
    int64_t first = block * BLOCK, count = classes_in(l, block);
    const float *bias = l->bias ? l->bias + first : NO_BIAS;
    if (l->cap || l->scale != 1) finish_logits(l, logits, bias, count), bias = NO_BIAS;
#define LOGITS(i, v) (load(logits + (i) * PANEL + (v) * LANES) + bias[i])
    for (int64_t j = 0; j < MIN(l->count - panel * PANEL, PANEL); j++) {
        int64_t row = panel * PANEL + j, i = l->labels[row] - first;
        if (i >= 0 && i < count) l->picked[row] = logits[i * PANEL + j] + bias[i];
    }
    floats max[TILE_VECTORS];
    ints argmax[TILE_VECTORS];
    EACH_OF_PANEL(v) max[v] = splat(-INFINITY), argmax[v] = splat_int(first);
    for (int64_t i = 0; i < count; i++)
        EACH_OF_PANEL(v) {
            floats x = LOGITS(i, v);
            bools wins = x > max[v];  // the first of equals stays; a NaN still reaches the sum
            max[v] = v_select(wins, x, max[v]);
            argmax[v] = v_select_int(wins, splat_int(first + i), argmax[v]);
        }
    void *exps = exps_of(l, block, panel);
    for (int v = 0; v < TILE_VECTORS && panel * PANEL + v * LANES < l->count; v++) {
        floats sum = splat(0), shift = v_max(max[v], splat(-__FLT_MAX__));  // all may be -infinity
        for (int64_t i = 0; i < count; i++) {
            floats e = v_exp(LOGITS(i, v) - shift);
            if (l->has_gradients) store_as(STORED, exps, i * PANEL + v * LANES, e, LANES);
            sum += e;
        }
        int64_t at = (block * l->panels + panel) * PANEL + v * LANES;
        store(l->block_max + at, max[v]), store(l->block_sum + at, sum);
        store_ints(l->block_argmax + at, argmax[v], LANES);
    }
}

static size_t forward_bytes(const Layer *l) {
    size_t bytes = BLOCK * PANEL * 4;
    EACH_TERM(t, l) bytes += unpacked_bytes(t) + left_bytes(BLOCK, t->size);
    return bytes;
}

static void forward(const void *state, int64_t part, void *scratch) {
    Layer *l = (Layer *)state;
    float *logits = take(&scratch, BLOCK * PANEL * 4);
    __builtin_memset(logits, 0, BLOCK * PANEL * 4);  // for the lanes that have no row
    int64_t end = (part + 1) * l->blocks / l->parts, tiles = tiles_in(BLOCK, l->count);
    for (int64_t block = part * l->blocks / l->parts; block < end; block++) {
        int64_t count = classes_in(l, block);
        Left w[MOST_TERMS];
        Prefetch ahead[MOST_TERMS][2] = {{{0}, exps_ahead(l, block + 1, tiles)}};
        void *rest = scratch;
        EACH_TERM(t, l) {
            Matrix given = weights(l, t, block, take(&rest, unpacked_bytes(t)));
            void *room = take(&rest, left_bytes(BLOCK, t->size));
            w[t - l->terms] = t->w ? pack_left(given, count, t->size, room)
                                   : as_left(given, count, t->size, room);
            ahead[t - l->terms][0] = weights_ahead(l, t, block + 1, tiles);
        }
        for (int64_t panel = 0, j = 0; panel < l->panels; panel++, j += PANEL) {
            for (int i = 0; i < l->term_count; i++)
                multiply_prefetching(count, MIN(l->count - j, PANEL), l->terms[i].size, w[i],
                                     right_from(l->chunks[i].for_logits, 0, j), logits, PANEL,
                                     i > 0, ahead[i], 2);
            block_softmax(l, block, panel, logits);
        }
    }
}

// Joins the blocks' softmaxes, and writes the results of the chunk's rows.
static void normalize(const Layer *l, const LastLayer *results) {
    int64_t stride = l->panels * PANEL, end = l->blocks * stride;
    EACH_VECTOR(j, l->count) {
        float *block_max = l->block_max + j, *block_sum = l->block_sum + j;
        floats row_max = splat(-INFINITY), sum = splat(0);
        ints argmax = splat_int(0);
        for (int64_t at = 0; at < end; at += stride) {
            bools wins = load(block_max + at) > row_max;
            row_max = v_select(wins, load(block_max + at), row_max);
            argmax = v_select_int(wins, load_ints(l->block_argmax + j + at, LANES), argmax);
        }
        for (int64_t at = 0; at < end; at += stride)
            sum += load(block_sum + at) * v_exp(load(block_max + at) - row_max);
        floats log_p = load(l->picked + j) - row_max - v_log(sum);
        for (int i = 0; i < MIN(l->count - j, LANES); i++)
            results->log_p[l->rows[j + i]] = log_p[i], results->argmax[l->rows[j + i]] = argmax[i];
        floats scale = -load(l->d_log_p + j) / sum;
        for (int64_t at = 0; l->has_gradients && at < end; at += stride)
            store(block_sum + at, v_exp(load(block_max + at) - row_max) * scale);
    }
}

// The gradient of a block's logits, as [classes, count] in the type that the matmuls read.
static Matrix logits_gradient(const Layer *l, int64_t block, void *to) {
    int64_t first = block * BLOCK, count = classes_in(l, block);
    int64_t row = PER_WORD * staggered(words_in(l->count));
    EACH_VECTOR(j, l->count) {
        const void *exps = exps_of(l, block, j / PANEL);
        floats scale = load(l->block_sum + block * l->panels * PANEL + j);
        floats block_max = load(l->block_max + block * l->panels * PANEL + j);
        floats d_log_p = load(l->d_log_p + j);
        if (l->cap) d_log_p *= cap_slope(l, load(l->picked + j));
        ints label = load_ints(l->labels + j, LANES) - (int32_t)first;
        for (int32_t i = 0; i < count; i++) {
            floats e = load_as(STORED, exps, i * PANEL + j % PANEL, LANES), d = e * scale;
            if (l->cap) d *= cap_slope(l, v_log(e) + block_max);
            // Denormal numbers would slow the products down a hundredfold.
            d = v_select(v_abs(d) < 0x1p-100f, splat(0), d);
            d += v_select(label == i, d_log_p, splat(0));
            store_as(WORD_TYPE, to, i * row + j, d, LANES);
        }
    }
    for (int64_t i = 0; l->d_bias && i < count; i++) {
        floats part = splat(0);
        WITH_LANES(j, l->count, part += load_as(WORD_TYPE, to, i * row + j, lanes))
        l->d_bias[first + i] = reduce_add(part) + (l->is_first ? 0 : l->d_bias[first + i]);
    }
    return (Matrix){to, WORD_TYPE, row};
}

typedef struct {
    void *d_logits, *packed_d, *panel;
    float *unpacked;
} Rooms;

// With a base of NULL, the end of the rooms is their size.
static void *lay_out(const Layer *l, void *scratch, Rooms *rooms) {
    size_t unpacked = 0, packed_d = MAX(left_bytes(BLOCK, l->count), left_bytes(l->count, BLOCK));
    EACH_TERM(t, l) unpacked = MAX(unpacked, unpacked_bytes(t));
    rooms->d_logits = take(&scratch, BLOCK * staggered(words_in(l->count)) * 4);
    rooms->packed_d = take(&scratch, MAX(packed_d, right_bytes(l->count, BLOCK)));
    rooms->panel = take(&scratch, right_bytes(BLOCK, PANEL));
    rooms->unpacked = take(&scratch, unpacked);
    return scratch;
}

// sums[count, size] += d_logitsᵀ w.
static void add_dx(const Layer *l, const Term *t, int64_t block, Matrix d_logits, float *sums,
                   int accumulate, const Rooms *rooms) {
    int64_t count = classes_in(l, block), size = t->size, tiles = tiles_in(l->count, size);
    Matrix w = weights(l, t, block, rooms->unpacked);
    Left d = as_left(transposed(d_logits), l->count, count, rooms->packed_d);
    Prefetch ahead = t->dw ? prefetch_of(block_of(t, t->dw, FLOAT, block), count, size, tiles)
                           : weights_ahead(l, t, block + 1, tiles);
    for (int64_t j = 0; j < size; j += PANEL) {
        int64_t width = MIN(size - j, PANEL);
        Right panel = pack_right(submatrix(w, 0, j), count, width, rooms->panel);
        multiply_prefetching(l->count, width, count, d, panel, sums + j, size, accumulate,
                             &ahead, 1);
    }
}

static void add_dw(const Layer *l, const Term *t, int64_t block, Matrix d_logits,
                   const Rooms *rooms) {
    int64_t count = classes_in(l, block), size = t->size, tiles = tiles_in(count, size);
    Matrix dw = block_of(t, t->dw, FLOAT, block);
    Prefetch ahead = t->dx ? weights_ahead(l, t, block + 1, tiles) : (Prefetch){0};
    if (t->is_transposed) {
        Left d = as_left(d_logits, count, l->count, rooms->packed_d);
        multiply_prefetching(count, size, l->count, d, CHUNK(t).for_dw, (float *)dw.data, dw.row,
                             !l->is_first, &ahead, 1);
    } else {
        Right d = pack_right(transposed(d_logits), l->count, count, rooms->packed_d);
        multiply_prefetching(size, count, l->count, CHUNK(t).for_dw_left, d, (float *)dw.data,
                             dw.row, !l->is_first, &ahead, 1);
    }
}

static void backward(const void *state, int64_t part, void *scratch) {
    const Layer *l = state;
    Rooms rooms;
    lay_out(l, scratch, &rooms);
    int64_t first = part * l->blocks / l->parts, end = (part + 1) * l->blocks / l->parts;
    for (int64_t block = first; block < end; block++) {
        Matrix d_logits = logits_gradient(l, block, rooms.d_logits);
        EACH_TERM(t, l) {
            float *sums = CHUNK(t).sums + part * l->count * t->size;
            if (t->dx) add_dx(l, t, block, d_logits, sums, block > first, &rooms);
            if (t->dw) add_dw(l, t, block, d_logits, &rooms);
        }
    }
}

static void sum_parts(const void *state, int64_t index, void *unused) {
    const Layer *l = state;
    EACH_TERM(t, l)
        for (int64_t i = index * PANEL; t->dx && i < MIN((index + 1) * PANEL, l->count); i++)
            WITH_LANES(j, t->size, {
                floats sum = splat(0);
                for (int64_t part = 0; part < l->parts; part++)
                    sum += load_some(CHUNK(t).sums + (part * l->count + i) * t->size + j, lanes);
                store_some(t->dx + l->rows[i] * t->size + j, sum, lanes);
            })
}

static const char *run_chunk(Call *call, Layer *l, const LastLayer *a) {
    l->panels = CEIL_DIV(l->count, PANEL);
    for (int64_t i = 0; i < l->count; i++) {
        int64_t row = l->rows[i];
        l->labels[i] = a->labels[row];
        l->d_log_p[i] = a->d_log_p ? a->d_log_p[row] * l->scale : 0;
        EACH_TERM(t, l)
            __builtin_memcpy(element(STORED, CHUNK(t).x, i * t->size),
                             element(STORED, t->x, row * t->size), t->size * size_of(STORED));
    }
    TRY(call->parallel(call, 2 * l->term_count, pack_x, l, 0));
    l->parts = MIN(l->blocks, FORWARD_PARTS);
    TRY(call->parallel(call, l->parts, forward, l, forward_bytes(l)));
    normalize(l, a);
    if (!l->has_gradients) return NULL;
    l->parts = MIN(l->blocks, BACKWARD_PARTS);
    TRY(call->parallel(call, l->parts, backward, l, (size_t)lay_out(l, NULL, &(Rooms){0})));
    TRY(call->parallel(call, l->panels, sum_parts, l, 0));
    return NULL;
}

static const char *run_chunks(Call *call, const LastLayer *a, const int64_t *rows,
                              int64_t counted) {
    Layer layer = {a->terms, .bias = a->bias, a->d_bias, a->term_count, a->classes}, *l = &layer;
    l->blocks = CEIL_DIV(l->classes, BLOCK), l->has_gradients = a->d_log_p != NULL;
    l->scale = a->scale, l->cap = a->cap;
    int64_t fitting = l->has_gradients ? CHUNK_BYTES / size_of(STORED) / l->classes : MOST_ROWS;
    int64_t most = MAX(FEWEST_ROWS, MIN(fitting, MOST_ROWS) / PANEL * PANEL);
    int64_t chunk = CEIL_DIV(CEIL_DIV(counted, CEIL_DIV(counted, most)), PANEL) * PANEL;
    EACH_TERM(t, l) {
        size_t x = chunk * t->size * size_of(STORED), logits = right_bytes(t->size, chunk);
        size_t dw = t->dw ? MAX(right_bytes(chunk, t->size), left_bytes(t->size, chunk)) : 0;
        size_t sums = t->dx ? MIN(l->blocks, BACKWARD_PARTS) * chunk * t->size * 4 : 0;
        void *rest;
        TRY(rest = call->scratch(call, x + logits + dw + sums));
        CHUNK(t).x = take(&rest, x), CHUNK(t).logits_room = take(&rest, logits);
        CHUNK(t).dw_room = take(&rest, dw), CHUNK(t).sums = rest;
    }
    int64_t each = l->blocks * chunk;
    TRY(l->exps = call->scratch(call, l->has_gradients ? each * BLOCK * size_of(STORED) : 0));
    TRY(l->block_max = call->scratch(call, 2 * each * 4));
    TRY(l->block_argmax = call->scratch(call, each * 4));
    l->block_sum = l->block_max + each;
    for (int64_t first = 0; first < counted; first += chunk) {
        l->rows = rows + first, l->count = MIN(counted - first, chunk), l->is_first = !first;
        PASS_ON(run_chunk(call, l, a));
    }
    return NULL;
}

static void clear(float *gradient, int64_t size) {
    if (gradient) __builtin_memset(gradient, 0, size * 4);
}

EXPORT const char *linear_cross_entropy(Call *call) {
    LastLayer a;
    PASS_ON(begin_last_layer(call, &a));
    REQUIRE(a.type == STORED, MISFIT);
    int64_t counted = 0, *rows;
    TRY(rows = call->scratch(call, a.rows * sizeof *rows));
    for (int64_t i = 0; i < a.rows; i++) {
        REQUIRE(a.labels[i] >= 0 && a.labels[i] < a.classes, "a label is not one of the classes");
        if (a.ignored[i]) a.log_p[i] = 0, a.argmax[i] = -1;
        else rows[counted++] = i;
    }
    EACH_TERM(t, &a) {
        if (counted < a.rows) clear(t->dx, a.rows * t->size);
        if (!counted) clear(t->dw, a.classes * t->size);
    }
    if (!counted) return clear(a.d_bias, a.classes), NULL;
    return run_chunks(call, &a, rows, counted);
}
