// The last linear layer with its cross entropy, and their gradients, a chunk of rows at a time.
// gradient_builders/rules/cross_entropy.py defines it. Rows that are ignored cost nothing.
//
// A chunk's logits have a row for each class and a lane for each of its rows, so the weights are a
// first factor, which needs no packing, and the softmax needs no sum across a vector.
#include "matmul.h"
#include "packed.h"

enum {
    BLOCK = 192,  // classes
    MOST_PARTS = 8,  // of the classes; each has its own sum for dx
    FEWEST_ROWS = 256,  // with fewer in a chunk, the weights would be read too often
    CHUNK_BYTES = 1 << 24,  // of logits, unless that is too few rows
};

// The logits are a sum of these matmuls, such as a layer's and its adapter's.
typedef struct {
    const float *x, *w;  // without `w`, the weights are `packed`
    Packed packed;
    float *dx, *dw;
    int64_t size;
    int is_transposed;  // w is [classes, size], and not [size, classes]

    float *x_by_row, *x_by_column;  // this chunk's, in panels, as [count, size] and [size, count]
    float *sums;  // [parts, size, stride]
} Term;

typedef struct {
    Term *terms, *end;
    const float *bias, *factors;
    const int64_t *labels;
    float *d_bias;
    int64_t classes, blocks, parts;

    const int64_t *rows;  // those of this chunk
    int64_t count, width, stride;  // how many; that in whole vectors; the length of a row below
    int is_first;
    float *weights;  // [classes, stride]: the exponential of each logit less its block's largest
    float *tops, *totals;  // [blocks, stride]. The totals become what the weights are scaled by
    float *picked;  // the logit of each row's label
} Loss;

#define EACH_TERM(t, l) for (Term *t = (l)->terms; t < (l)->end; t++)

static void pack_rows(const void *state, int64_t index, void *scratch) {
    const Loss *l = state;
    int64_t first = index * PANEL, count = MIN(l->count - first, PANEL);
    float *rows = scratch;
    EACH_TERM(t, l) {
        int64_t size = t->size;
        __builtin_memset(rows + count * size, 0, (PANEL - count) * size * 4);
        for (int64_t i = 0; i < count; i++)
            __builtin_memcpy(rows + i * size, t->x + l->rows[first + i] * size, size * 4);
        transpose(PANEL, size, rows, size, t->x_by_column + first * size, PANEL);
        for (int64_t j = 0; t->dw && j < size; j += PANEL)
            copy_rows(count, MIN(size - j, PANEL), rows + j, size, 1,
                      t->x_by_row + j * l->count + first * PANEL, PANEL);
    }
}

// A block's weights, as [classes, size].
static void fetch(const Loss *l, const Term *t, int64_t first, int64_t count, float *w) {
    int64_t size = t->size, row = staggered(size);
    if (!t->w) unpack_rows(&t->packed, first, count, w, row);
    else if (t->is_transposed) copy_rows(count, size, t->w + first * size, size, 1, w, row);
    else transpose(size, count, t->w + first, l->classes, w, row);
}

static void forward(const void *state, int64_t block, void *scratch) {
    const Loss *l = state;
    int64_t first = block * BLOCK, count = MIN(l->classes - first, BLOCK), stride = l->stride;
    float *logits = l->weights + first * stride;
    EACH_TERM(t, l) {
        fetch(l, t, first, count, scratch);
        multiply_packed(count, l->width, t->size, scratch, staggered(t->size), 1, t->x_by_column,
                        logits, stride, t > l->terms);
    }
    for (int64_t i = 0; l->bias && i < count; i++)
        EACH_VECTOR(j, l->width)
            store(logits + i * stride + j, load(logits + i * stride + j) + l->bias[first + i]);
    for (int64_t j = 0; j < l->count; j++) {
        int64_t label = l->labels[l->rows[j]] - first;
        if (label >= 0 && label < count) l->picked[j] = logits[label * stride + j];
    }
    EACH_VECTOR(j, l->width) {
        floats top = splat(-__FLT_MAX__), sum = splat(0);
        for (int64_t i = 0; i < count; i++) {
            floats x = load(logits + i * stride + j);
            top = choose(x > top, x, top);  // a NaN gets through by its weight
        }
        for (int64_t i = 0; i < count; i++) {
            floats weight = exponential(load(logits + i * stride + j) - top);
            store(logits + i * stride + j, weight), sum += weight;
        }
        store(l->tops + block * stride + j, top), store(l->totals + block * stride + j, sum);
    }
}

// Joins the blocks' softmaxes, and gives the chunk's loss.
static double normalize(const Loss *l) {
    double loss = 0;
    EACH_VECTOR(j, l->width) {
        floats top = splat(-__FLT_MAX__), sum = splat(0), factor = splat(0);
        float *tops = l->tops + j, *totals = l->totals + j;
        int64_t end = l->blocks * l->stride;
        for (int64_t at = 0; at < end; at += l->stride) top = larger(top, load(tops + at));
        for (int64_t at = 0; at < end; at += l->stride)
            sum += load(totals + at) * exponential(load(tops + at) - top);
        floats log_sum = logarithm(sum);
        for (int i = 0; i < MIN(l->count - j, LANES); i++) {
            factor[i] = l->factors[l->rows[j + i]];
            loss += (double)factor[i] * (l->picked[j + i] - top[i] - log_sum[i]);
        }
        for (int64_t at = 0; at < end; at += l->stride)
            store(totals + at, exponential(load(tops + at) - top) * (-factor / sum));
    }
    return loss;
}

// Turns a block's weights into the gradient of its logits.
static void logits_gradient(const Loss *l, int64_t block) {
    int64_t first = block * BLOCK, count = MIN(l->classes - first, BLOCK), stride = l->stride;
    float *d_logits = l->weights + first * stride;
    for (int64_t i = 0; i < count; i++)
        EACH_VECTOR(j, l->width) {
            floats share = load(d_logits + i * stride + j) * load(l->totals + block * stride + j);
            // Denormal numbers would slow the products down a hundredfold.
            store(d_logits + i * stride + j, choose(magnitude(share) < 0x1p-100f, splat(0), share));
        }
    for (int64_t j = 0; j < l->count; j++) {
        int64_t label = l->labels[l->rows[j]] - first;
        if (label >= 0 && label < count) d_logits[label * stride + j] += l->factors[l->rows[j]];
    }
    for (int64_t i = 0; l->d_bias && i < count; i++) {
        floats part = splat(0);
        EACH_VECTOR(j, l->count)
            part += load_some(d_logits + i * stride + j, MIN(l->count - j, LANES));
        l->d_bias[first + i] = total(part) + (l->is_first ? 0 : l->d_bias[first + i]);
    }
}

static void term_gradients(const Loss *l, const Term *t, int64_t block, int64_t part,
                           int accumulate, float *w) {
    int64_t first = block * BLOCK, count = MIN(l->classes - first, BLOCK);
    int64_t stride = l->stride, size = t->size, row = staggered(size);
    const float *d_logits = l->weights + first * stride;
    if (t->dx) {
        fetch(l, t, first, count, w);
        multiply(size, l->width, count, w, 1, row, d_logits, stride,
                 t->sums + part * size * stride, stride, accumulate);
    }
    if (t->dw && t->is_transposed) {
        multiply_packed(count, size, l->count, d_logits, stride, 1, t->x_by_row,
                        t->dw + first * size, size, !l->is_first);
    } else if (t->dw) {
        if (!l->is_first) transpose(size, count, t->dw + first, l->classes, w, row);
        multiply_packed(count, size, l->count, d_logits, stride, 1, t->x_by_row, w, row,
                        !l->is_first);
        transpose(count, size, w, row, t->dw + first, l->classes);
    }
}

static void backward(const void *state, int64_t part, void *scratch) {
    const Loss *l = state;
    int64_t first = part * l->blocks / l->parts, end = (part + 1) * l->blocks / l->parts;
    for (int64_t block = first; block < end; block++) {
        logits_gradient(l, block);
        EACH_TERM(t, l) term_gradients(l, t, block, part, block > first, scratch);
    }
}

static void sum_parts(const void *state, int64_t index, void *scratch) {
    const Loss *l = state;
    EACH_TERM(t, l) {
        if (!t->dx) continue;
        int64_t size = t->size;
        float *sum = t->sums + index * LANES, *rows = scratch;
        for (int64_t i = 0; i < size; i++)
            for (int64_t part = 1; part < l->parts; part++)
                store(sum + i * l->stride,
                      load(sum + i * l->stride) + load(sum + (part * size + i) * l->stride));
        transpose(size, LANES, sum, l->stride, rows, size);
        for (int64_t i = 0; i < MIN(l->count - index * LANES, LANES); i++)
            __builtin_memcpy(t->dx + l->rows[index * LANES + i] * size, rows + i * size, size * 4);
    }
}

// The arguments: these, and then for each term the next.
enum { CLASSES, TERMS, HAS_BIAS, WANTS_D_BIAS, ARGUMENTS };
enum {
    WEIGHT_INPUTS,  // more than one are a packed weight
    IS_TRANSPOSED,
    WANTS_DX,
    WANTS_DW,
    PACKING,
    TERM_ARGUMENTS = PACKING + PACKED_ARGUMENTS
};

static const char *read_term(Term *t, const Tensor *x, const int64_t *given, int64_t all,
                             int64_t classes) {
    const Tensor *w = x + 1;
    REQUIRE(has_shape(x, FLOAT, SHAPE(all, -1)), "the labels do not fit the logits");
    *t = (Term){.x = x->data, .size = x->shape[1], .is_transposed = !!given[IS_TRANSPOSED]};
    int fits;
    if (given[WEIGHT_INPUTS] > 1) {
        PASS_ON(read_packed(&t->packed, w, given[WEIGHT_INPUTS], given + PACKING));
        fits = t->packed.rows == classes && t->packed.columns == t->size && !given[WANTS_DW];
    } else {
        t->w = w->data;
        fits = t->is_transposed ? has_shape(w, FLOAT, SHAPE(classes, t->size))
                                : has_shape(w, FLOAT, SHAPE(t->size, classes));
    }
    REQUIRE(fits && t->size, "the weights of the last layer do not fit its input");
    return NULL;
}

// An output that is zero unless all of it `is_written`.
static float *gradient_for(Call *call, int index, const Tensor *x, int is_written) {
    float *gradient = call->output(call, index, FLOAT, x->rank, x->shape);
    if (gradient && !is_written) __builtin_memset(gradient, 0, x->size * 4);
    return gradient;
}

static const char *run_chunks(Call *call, Loss *l, const int64_t *rows, int64_t counted,
                              int has_gradients, float *loss) {
    int64_t most =
        MAX(FEWEST_ROWS, MIN(CHUNK_BYTES / 4 / l->classes, 2 * FEWEST_ROWS) / PANEL * PANEL);
    int64_t chunk = CEIL_DIV(CEIL_DIV(counted, CEIL_DIV(counted, most)), PANEL) * PANEL, size = 0;
    l->blocks = CEIL_DIV(l->classes, BLOCK), l->parts = MIN(l->blocks, MOST_PARTS);
    l->stride = staggered(chunk);
    EACH_TERM(t, l) {
        TRY(t->x_by_row = call->scratch(call, packed_size(chunk, t->size) * 4));
        TRY(t->x_by_column = call->scratch(call, packed_size(t->size, chunk) * 4));
        TRY(t->sums = call->scratch(call, l->parts * t->size * l->stride * 4));
        size = MAX(size, t->size);
    }
    TRY(l->weights = call->scratch(call, l->classes * l->stride * 4));
    TRY(l->tops = call->scratch(call, (2 * l->blocks + 1) * l->stride * 4));
    l->totals = l->tops + l->blocks * l->stride, l->picked = l->totals + l->blocks * l->stride;

    double sum = 0;
    size_t block_bytes = BLOCK * staggered(size) * 4;
    for (int64_t first = 0; first < counted; first += chunk) {
        l->rows = rows + first, l->count = MIN(counted - first, chunk), l->is_first = !first;
        l->width = CEIL_DIV(l->count, LANES) * LANES;
        TRY(call->parallel(call, CEIL_DIV(l->count, PANEL), pack_rows, l, PANEL * size * 4));
        TRY(call->parallel(call, l->blocks, forward, l, block_bytes));
        sum += normalize(l);
        if (!has_gradients) continue;
        TRY(call->parallel(call, l->parts, backward, l, block_bytes));
        TRY(call->parallel(call, l->width / LANES, sum_parts, l, LANES * size * 4));
    }
    *loss = sum;
    return NULL;
}

// From labels, ignored, factors, each term's x and w, and perhaps a bias: the loss, and the wanted
// gradients in that order.
EXPORT const char *linear_cross_entropy(Call *call) {
    const Tensor *in = call->inputs;
    const int64_t *given = call->arguments;
    REQUIRE(call->argument_count > ARGUMENTS &&
                call->argument_count == ARGUMENTS + given[TERMS] * TERM_ARGUMENTS,
            "wrong arguments");
    int64_t inputs = 3 + !!given[HAS_BIAS];
    for (int64_t i = 0; i < given[TERMS]; i++)
        inputs += 1 + given[ARGUMENTS + i * TERM_ARGUMENTS + WEIGHT_INPUTS];
    REQUIRE(call->input_count == inputs, "wrong arguments");
    int64_t all = in->size, counted = 0, *rows;
    REQUIRE(has_shape(in, INT64, SHAPE(all)) && has_shape(in + 1, BOOL, SHAPE(all)) &&
                has_shape(in + 2, FLOAT, SHAPE(all)),
            "the labels do not fit the logits");
    Loss l = {.labels = in->data, .factors = in[2].data, .classes = given[CLASSES]};
    TRY(rows = call->scratch(call, all * sizeof *rows));
    for (int64_t i = 0; i < all; i++) {
        REQUIRE(l.labels[i] >= 0 && l.labels[i] < l.classes, "a label is not one of the classes");
        if (!((const char *)in[1].data)[i]) rows[counted++] = i;
    }
    float *loss;
    int outputs = 0;
    TRY(loss = call->output(call, outputs++, FLOAT, 0, NULL));
    TRY(l.terms = call->scratch(call, given[TERMS] * sizeof(Term)));
    l.end = l.terms + given[TERMS], in += 3;
    EACH_TERM(t, &l) {
        const int64_t *own = given + ARGUMENTS + (t - l.terms) * TERM_ARGUMENTS;
        PASS_ON(read_term(t, in, own, all, l.classes));
        if (own[WANTS_DX]) TRY(t->dx = gradient_for(call, outputs++, in, counted == all));
        if (own[WANTS_DW]) TRY(t->dw = gradient_for(call, outputs++, in + 1, counted > 0));
        in += 1 + own[WEIGHT_INPUTS];
    }
    if (given[HAS_BIAS]) {
        REQUIRE(has_shape(in, FLOAT, SHAPE(l.classes)), "the bias does not fit the logits");
        l.bias = in->data;
        if (given[WANTS_D_BIAS]) TRY(l.d_bias = gradient_for(call, outputs++, in, counted > 0));
    }
    *loss = 0;
    return counted ? run_chunks(call, &l, rows, counted, outputs > 1, loss) : NULL;
}
