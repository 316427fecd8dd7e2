// The last linear layer, a chunk of rows at a time, as in ../c/linear_cross_entropy.c. cuBLAS makes
// a chunk's logits, linear_cross_entropy.cu their gradient, and cuBLAS those of the factors. All
// sums are in float32. The host never learns which rows are ignored, so the matmuls skip none.
#include "linear_cross_entropy.h"

#include "cublas.h"
#include "launch.h"
#include "logits.h"

enum Helpers { CROSS_ENTROPY, CLEAR };  // cublasGemmEx follows them

// cuBLAS's fast kernels need rows of whole 16-byte pieces, which 8 elements of any type are.
enum { ALIGNMENT = 8 };

// A matrix in row-major order, or the transpose of one.
typedef struct {
    const void *data;
    int type;
    int64_t stride;
    int is_transposed;
} Matrix;

static int64_t bytes_in(int type) { return type == FLOAT ? 4 : 2; }
static Matrix turned(Matrix a) { return a.is_transposed ^= 1, a; }

// What lies from this row and column on.
static Matrix from(Matrix a, int64_t row, int64_t column) {
    int64_t skipped = a.is_transposed ? column * a.stride + row : row * a.stride + column;
    return a.data = (const char *)a.data + skipped * bytes_in(a.type), a;
}

// c = a b, or c += a b, where c is [m, n]. To cuBLAS, each matrix is its own transpose.
static const char *product(Call *call, int64_t m, int64_t n, int64_t k, Matrix a, Matrix b,
                           Matrix c, int accumulate) {
    if (c.is_transposed) return product(call, n, m, k, turned(b), turned(a), turned(c), accumulate);
    if (!m || !n || !k) return NULL;
    int type = a.type == HALF ? CUDA_R_16F : a.type == BFLOAT ? CUDA_R_16BF : CUDA_R_32F;
    int uses_tf32 = a.type == FLOAT && call->arguments->allows_tf32;
    float alpha = 1, beta = accumulate;
    CublasGemmEx *gemm = call->helpers[1 + CLEAR + 1];
    REQUIRE(!gemm(call->cublas, b.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                  a.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, k, &alpha, b.data, type,
                  b.stride, a.data, type, a.stride, &beta, (void *)c.data, CUDA_R_32F, c.stride,
                  uses_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                  CUBLAS_GEMM_DEFAULT),
            "cuBLAS refused a matmul. bf16 needs a GPU of compute capability 8.0");
    return NULL;
}

// A term's weights, or their gradient, as [size, classes].
static Matrix weights(const Term *t, const void *data, int type) {
    return (Matrix){data, type, t->is_transposed ? t->size : t->classes, t->is_transposed};
}

// All classes but the last few, and then those, so that an odd vocabulary slows only a tiny matmul.
#define EACH_SPAN(start, span, t)                                                       \
    for (int64_t start = 0, span = t->classes / ALIGNMENT * ALIGNMENT ?: t->classes; \
         start < t->classes; start += span, span = t->classes - start)

static const char *add_logits(Call *call, const LastLayer *l, const Term *t, int64_t first,
                              int64_t count, Matrix logits) {
    Matrix x = from((Matrix){t->x, l->type, t->size}, first, 0), w = weights(t, t->w, l->type);
    EACH_SPAN(start, span, t)
        PASS_ON(product(call, count, span, t->size, x, from(w, 0, start), from(logits, 0, start),
                        t > l->terms));
    return NULL;
}

static const char *add_gradients(Call *call, const Term *t, Matrix x, int64_t first, int64_t count,
                                 Matrix d_logits) {
    Matrix w = weights(t, t->w, x.type), dw = weights(t, t->dw, FLOAT);
    Matrix dx = {t->dx, FLOAT, t->size};
    EACH_SPAN(start, span, t) {
        Matrix d = from(d_logits, 0, start);
        if (t->dx)
            PASS_ON(product(call, count, t->size, span, d, turned(from(w, 0, start)),
                            from(dx, first, 0), start > 0));
        if (t->dw)
            PASS_ON(product(call, t->size, span, count, turned(x), d, from(dw, 0, start),
                            first > 0));
    }
    return NULL;
}

static const char *clear(Call *call, float *gradient, int64_t size) {
    int64_t blocks = gradient ? CEIL_DIV(size, LOGITS_THREADS) : 0;
    return launch(call, CLEAR, blocks, 1, LOGITS_THREADS, &(Zeros){gradient, size});
}

static const char *run_chunks(Call *call, const LastLayer *l) {
    // Chunks of one size, whose rows start at whole pieces of any term's x.
    int64_t chunks = CEIL_DIV(l->rows, call->arguments->chunk_rows);
    int64_t rows = CEIL_DIV(CEIL_DIV(l->rows, chunks), ALIGNMENT) * ALIGNMENT;
    int64_t stride = CEIL_DIV(l->classes, 8 * ALIGNMENT) * 8 * ALIGNMENT;  // whole cache lines
    int64_t logits_bytes = rows * stride * 4;
    int64_t gradient_bytes = l->d_log_p && l->type != FLOAT ? logits_bytes / 2 : 0;
    char *workspace;
    TRY(workspace = call->scratch(call, logits_bytes + gradient_bytes + rows * 4));
    Chunk c = {(float *)workspace, l->bias, .classes = l->classes, .stride = stride};
    c.scale = l->scale, c.cap = l->cap;
    c.d_logits = gradient_bytes ? workspace + logits_bytes : workspace;
    c.ones = workspace + logits_bytes + gradient_bytes;
    Matrix logits = {c.logits, FLOAT, stride}, d_logits = {c.d_logits, l->type, stride};
    // A bias is the weights of an input that is always 1.
    Term bias = {.dw = l->d_bias, .size = 1, .classes = l->classes};

    for (int64_t first = 0; first < l->rows; first += rows) {
        int64_t count = MIN(l->rows - first, rows);
        EACH_TERM(t, l) PASS_ON(add_logits(call, l, t, first, count, logits));
        c.labels = l->labels + first, c.ignored = l->ignored + first;
        c.log_p = l->log_p + first, c.argmax = l->argmax + first;
        c.d_log_p = l->d_log_p ? l->d_log_p + first : NULL;
        PASS_ON(launch(call, CROSS_ENTROPY, count, 1, LOGITS_THREADS, &c));
        EACH_TERM(t, l) {
            Matrix x = from((Matrix){t->x, l->type, t->size}, first, 0);
            PASS_ON(add_gradients(call, t, x, first, count, d_logits));
        }
        PASS_ON(add_gradients(call, &bias, (Matrix){c.ones, l->type, 1}, first, count, d_logits));
    }
    return NULL;
}

EXPORT const char *linear_cross_entropy(Call *call) {
    LastLayer l;
    PASS_ON(begin_last_layer(call, &l));
    EACH_TERM(t, &l) REQUIRE(t->w_type == l.type, "the factors of the last layer differ in type");
    if (l.rows) return run_chunks(call, &l);
    EACH_TERM(t, &l) PASS_ON(clear(call, t->dw, t->size * t->classes));
    return clear(call, l.d_bias, l.classes);
}
