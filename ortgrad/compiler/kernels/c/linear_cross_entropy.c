// The last linear layer with its cross entropy, and their gradients, a chunk of rows at a time.
// gradient_builders/rules/cross_entropy.py defines it. Rows that are ignored cost nothing.
//
// A chunk's logits have a row for each class and a lane for each of its rows, so the weights are a
// first factor, which needs no packing, and the softmax needs no sum across a vector.
#include "matmul.h"

enum {
    BLOCK = 192,  // classes
    MOST_PARTS = 8,  // of the classes; each has its own sum for dx
    FEWEST_ROWS = 256,  // with fewer in a chunk, the weights would be read too often
    CHUNK_BYTES = 1 << 24,  // of logits, unless that is too few rows
};

typedef struct {
    const float *x, *w, *bias, *factors;
    const int64_t *labels;
    float *dx, *dw, *d_bias;
    int64_t size, classes, blocks, parts;
    int is_transposed;  // w is [classes, size], and not [size, classes]

    const int64_t *rows;  // those of this chunk
    int64_t count, width, stride;  // how many; that in whole vectors; the length of a row below
    int is_first;
    float *x_by_row, *x_by_column;  // packed, as [count, size] and as [size, count]
    float *weights;  // [classes, stride]: the exponential of each logit less its block's largest
    float *tops, *totals;  // [blocks, stride]. The totals become what the weights are scaled by
    float *picked;  // the logit of each row's label
    float *sums;  // [parts, size, stride]
} Loss;

static void pack_rows(const void *state, int64_t index, void *scratch) {
    const Loss *l = state;
    int64_t first = index * PANEL, count = MIN(l->count - first, PANEL), size = l->size;
    float *rows = scratch;
    __builtin_memset(rows + count * size, 0, (PANEL - count) * size * 4);
    for (int64_t i = 0; i < count; i++)
        __builtin_memcpy(rows + i * size, l->x + l->rows[first + i] * size, size * 4);
    transpose(PANEL, size, rows, size, l->x_by_column + first * size, PANEL);
    for (int64_t j = 0; l->dw && j < size; j += PANEL)
        copy_rows(count, MIN(size - j, PANEL), rows + j, size, 1,
                  l->x_by_row + j * l->count + first * PANEL, PANEL);
}

// A block's weights, as [classes, size].
static void fetch(const Loss *l, int64_t first, int64_t count, float *w) {
    if (l->is_transposed)
        copy_rows(count, l->size, l->w + first * l->size, l->size, 1, w, staggered(l->size));
    else transpose(l->size, count, l->w + first, l->classes, w, staggered(l->size));
}

static void forward(const void *state, int64_t block, void *scratch) {
    const Loss *l = state;
    int64_t first = block * BLOCK, count = MIN(l->classes - first, BLOCK), stride = l->stride;
    float *logits = l->weights + first * stride;
    fetch(l, first, count, scratch);
    multiply_packed(count, l->width, l->size, scratch, staggered(l->size), 1, l->x_by_column,
                    logits, stride, 0);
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

static void backward_block(const Loss *l, int64_t block, float *sum, int accumulate, float *w) {
    int64_t first = block * BLOCK, count = MIN(l->classes - first, BLOCK);
    int64_t stride = l->stride, size = l->size, row = staggered(size);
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
    if (l->dx) {
        fetch(l, first, count, w);
        multiply(size, l->width, count, w, 1, row, d_logits, stride, sum, stride, accumulate);
    }
    if (l->dw && l->is_transposed) {
        multiply_packed(count, size, l->count, d_logits, stride, 1, l->x_by_row,
                        l->dw + first * size, size, !l->is_first);
    } else if (l->dw) {
        if (!l->is_first) transpose(size, count, l->dw + first, l->classes, w, row);
        multiply_packed(count, size, l->count, d_logits, stride, 1, l->x_by_row, w, row,
                        !l->is_first);
        transpose(count, size, w, row, l->dw + first, l->classes);
    }
}

static void backward(const void *state, int64_t part, void *scratch) {
    const Loss *l = state;
    int64_t first = part * l->blocks / l->parts, end = (part + 1) * l->blocks / l->parts;
    for (int64_t block = first; block < end; block++)
        backward_block(l, block, l->sums + part * l->size * l->stride, block > first, scratch);
}

static void sum_parts(const void *state, int64_t index, void *scratch) {
    const Loss *l = state;
    float *sum = l->sums + index * LANES, *rows = scratch;
    for (int64_t i = 0; i < l->size; i++)
        for (int64_t part = 1; part < l->parts; part++)
            store(sum + i * l->stride,
                  load(sum + i * l->stride) + load(sum + (part * l->size + i) * l->stride));
    transpose(l->size, LANES, sum, l->stride, rows, l->size);
    for (int64_t i = 0; i < MIN(l->count - index * LANES, LANES); i++)
        __builtin_memcpy(l->dx + l->rows[index * LANES + i] * l->size, rows + i * l->size,
                         l->size * 4);
}

enum { IS_TRANSPOSED, WANTS_DX, WANTS_DW, WANTS_D_BIAS, ARGUMENTS };

// From x, w, labels, ignored, factors and perhaps a bias: the loss, and the wanted gradients.
EXPORT const char *linear_cross_entropy(Call *call) {
    const Tensor *in = call->inputs, *x = in, *w = in + 1;
    const int64_t *wants = call->arguments;
    REQUIRE(call->argument_count == ARGUMENTS && (call->input_count == 5 || call->input_count == 6),
            "wrong arguments");
    int is_transposed = !!wants[IS_TRANSPOSED], has_bias = call->input_count == 6;
    REQUIRE(has_shape(x, FLOAT, SHAPE(-1, -1)) && has_shape(w, FLOAT, SHAPE(-1, -1)) && w->size &&
                w->shape[is_transposed] == x->shape[1],
            "the weights of the last layer do not fit its input");
    int64_t all = x->shape[0], size = x->shape[1], classes = w->shape[!is_transposed];
    REQUIRE(has_shape(in + 2, INT64, SHAPE(all)) && has_shape(in + 3, BOOL, SHAPE(all)) &&
                has_shape(in + 4, FLOAT, SHAPE(all)),
            "the labels do not fit the logits");
    REQUIRE(!has_bias || has_shape(in + 5, FLOAT, SHAPE(classes)),
            "the bias does not fit the logits");

    Loss l = {x->data, w->data, has_bias ? in[5].data : NULL, in[4].data, in[2].data};
    l.size = size, l.classes = classes, l.is_transposed = is_transposed;
    l.blocks = CEIL_DIV(classes, BLOCK), l.parts = MIN(l.blocks, MOST_PARTS);
    int64_t *rows, counted = 0;
    TRY(rows = call->scratch(call, all * sizeof *rows));
    for (int64_t i = 0; i < all; i++) {
        REQUIRE(l.labels[i] >= 0 && l.labels[i] < classes, "a label is not one of the classes");
        if (!((const char *)in[3].data)[i]) rows[counted++] = i;
    }
    float *loss;
    int outputs = 0;
    TRY(loss = call->output(call, outputs++, FLOAT, 0, NULL));
    if (wants[WANTS_DX]) TRY(l.dx = call->output(call, outputs++, FLOAT, 2, x->shape));
    if (wants[WANTS_DW]) TRY(l.dw = call->output(call, outputs++, FLOAT, 2, w->shape));
    if (wants[WANTS_D_BIAS]) TRY(l.d_bias = call->output(call, outputs++, FLOAT, SHAPE(classes)));
    if (l.dx && counted < all) __builtin_memset(l.dx, 0, x->size * 4);
    if (l.dw && !counted) __builtin_memset(l.dw, 0, w->size * 4);
    if (l.d_bias && !counted) __builtin_memset(l.d_bias, 0, classes * 4);
    *loss = 0;
    if (!counted) return NULL;

    int64_t most =
        MAX(FEWEST_ROWS, MIN(CHUNK_BYTES / 4 / classes, 2 * FEWEST_ROWS) / PANEL * PANEL);
    int64_t chunk = CEIL_DIV(CEIL_DIV(counted, CEIL_DIV(counted, most)), PANEL) * PANEL;
    l.stride = staggered(chunk);
    TRY(l.x_by_row = call->scratch(call, packed_size(chunk, size) * 4));
    TRY(l.x_by_column = call->scratch(call, packed_size(size, chunk) * 4));
    TRY(l.weights = call->scratch(call, classes * l.stride * 4));
    TRY(l.tops = call->scratch(call, (2 * l.blocks + 1) * l.stride * 4));
    TRY(l.sums = call->scratch(call, l.parts * size * l.stride * 4));
    l.totals = l.tops + l.blocks * l.stride, l.picked = l.totals + l.blocks * l.stride;

    double sum = 0;
    size_t block_bytes = BLOCK * staggered(size) * 4;
    for (int64_t first = 0; first < counted; first += chunk) {
        l.rows = rows + first, l.count = MIN(counted - first, chunk), l.is_first = !first;
        l.width = CEIL_DIV(l.count, LANES) * LANES;
        TRY(call->parallel(call, CEIL_DIV(l.count, PANEL), pack_rows, &l, PANEL * size * 4));
        TRY(call->parallel(call, l.blocks, forward, &l, block_bytes));
        sum += normalize(&l);
        if (outputs > 1) TRY(call->parallel(call, l.parts, backward, &l, block_bytes));
        if (l.dx) TRY(call->parallel(call, l.width / LANES, sum_parts, &l, LANES * size * 4));
    }
    *loss = sum;
    return NULL;
}
