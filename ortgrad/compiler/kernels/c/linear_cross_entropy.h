// The inputs and outputs of the last layer's kernel, on the CPU and on CUDA.
//
// Inputs: labels, ignored, [d_log_p], each term's x and w, [bias].
// Outputs: log_p, the arg-max, and the wanted gradients in the order of the inputs.
#pragma once
#include "packed.h"

typedef struct {
    int64_t is_transposed, wants_dx, wants_dw;
    int64_t classes;  // of w, which on CUDA may be padded
    int64_t weight_inputs;  // more than one are a packed weight
    Quantization quantization;
} TermArguments;

struct Arguments {
    int64_t chunk_rows, allows_tf32;  // on CUDA
    double scale, cap;
    int64_t classes, has_gradients, has_bias, wants_d_bias, term_count;
    TermArguments terms[];
};

enum { MOST_TERMS = 8 };

// The logits are a sum of these matmuls, such as a layer's and its adapter's.
typedef struct {
    const void *x, *w;  // without `w`, the weights are `packed`
    Packed packed;
    float *dx, *dw;
    int64_t size, classes;
    int w_type, is_transposed;  // if so, w is [classes, size], and not [size, classes]
} Term;

typedef struct {
    Term terms[MOST_TERMS];
    int term_count, type;  // the type is that of each x
    int64_t rows, classes;
    float scale, cap;  // the logits are scale * z, or with a cap, cap * tanh(scale * z)
    const int64_t *labels;
    const int8_t *ignored;
    const float *bias, *d_log_p;  // without `d_log_p`, there are no gradients
    float *log_p, *d_bias;
    int64_t *argmax;
} LastLayer;

#define EACH_TERM(t, l) for (const Term *t = (l)->terms; t < (l)->terms + (l)->term_count; t++)

static const char MISFIT[] = "the labels do not fit the logits";

static const char *read_term(Term *t, const Tensor *x, const TermArguments *args,
                             const LastLayer *l) {
    const Tensor *w = x + 1;
    REQUIRE(has_shape(x, l->type, SHAPE(l->rows, -1)), MISFIT);
    *t = (Term){.x = x->data, .size = x->shape[1], .classes = args->classes};
    t->is_transposed = args->is_transposed;
    int fits;
    if (args->weight_inputs > 1) {
        PASS_ON(read_packed(&t->packed, w, args->weight_inputs, args->quantization));
        fits = t->packed.rows == t->classes && t->packed.columns == t->size && !args->wants_dw;
    } else {
        t->w = w->data, t->w_type = w->type;
        REQUIRE(has_floats(w), "the weights of the last layer are not floats");
        fits = t->is_transposed ? has_shape(w, w->type, SHAPE(t->classes, t->size))
                                : has_shape(w, w->type, SHAPE(t->size, t->classes));
    }
    REQUIRE(fits && t->size, "the weights of the last layer do not fit its input");
    return NULL;
}

// Checks the shapes, and makes the outputs. It reads no tensor's elements, and writes none.
static const char *begin_last_layer(Call *call, LastLayer *l) {
    const Tensor *in = call->inputs;
    const Arguments *args = call->arguments;
    int64_t rows = in->size;
    REQUIRE(has_shape(in, INT64, SHAPE(rows)) && has_shape(in + 1, BOOL, SHAPE(rows)), MISFIT);
    REQUIRE(args->term_count <= MOST_TERMS, "the logits are a sum of too many matmuls");
    *l = (LastLayer){.term_count = args->term_count, .rows = rows, .classes = args->classes};
    l->scale = args->scale, l->cap = args->cap;
    l->labels = in++->data, l->ignored = in++->data;
    if (args->has_gradients) {
        REQUIRE(has_shape(in, FLOAT, SHAPE(rows)), MISFIT);
        l->d_log_p = in++->data;
    }
    int outputs = 0;
    TRY(l->log_p = call->output(call, outputs++, FLOAT, SHAPE(rows)));
    TRY(l->argmax = call->output(call, outputs++, INT64, SHAPE(rows)));
    l->type = in->type;
    for (int i = 0; i < l->term_count; i++) {
        const TermArguments *own = args->terms + i;
        Term *t = l->terms + i;
        PASS_ON(read_term(t, in, own, l));
        if (own->wants_dx) TRY(t->dx = call->output(call, outputs++, FLOAT, 2, in[0].shape));
        if (own->wants_dw) TRY(t->dw = call->output(call, outputs++, FLOAT, 2, in[1].shape));
        in += 1 + own->weight_inputs;
    }
    if (args->has_bias) {
        REQUIRE(has_shape(in, FLOAT, SHAPE(l->classes)), "the bias does not fit the logits");
        l->bias = in->data;
        if (args->wants_d_bias) TRY(l->d_bias = call->output(call, outputs++, FLOAT, 1, in->shape));
    }
    return NULL;
}
