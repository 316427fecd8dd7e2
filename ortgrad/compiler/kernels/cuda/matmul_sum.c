// y = a0 b0 + a1 b1 + ..., in half precision. Each matmul sums in float32, and adds to the result
// of those before it. The inputs are a0, b0, a1, b1 and so on, where each b is a matrix.
// Every a has the same number of rows, and the last gives y its leading axes.
#include "cublas.h"
#include "kernel.h"

struct Arguments {
    int64_t terms, is_transposed[];  // each b
};

static const char MISMATCH[] = "The shapes of its inputs do not fit together.";

EXPORT const char *matmul_sum(Call *call) {
    const Arguments *args = call->arguments;
    int64_t terms = args->terms;
    REQUIRE(terms && call->input_count == 2 * terms, MISMATCH);
    const Tensor *like = &call->inputs[2 * (terms - 1)];
    REQUIRE(like->rank >= 2 && like[1].rank == 2, MISMATCH);
    REQUIRE(like->type == HALF || like->type == BFLOAT, "its factors must be in half precision");
    int64_t shape[MAX_RANK], rows = 1;
    int64_t columns = like[1].shape[!args->is_transposed[terms - 1]];
    for (int axis = 0; axis < like->rank - 1; axis++) rows *= shape[axis] = like->shape[axis];
    shape[like->rank - 1] = columns;
    void *y;
    TRY(y = call->output(call, 0, like->type, like->rank, shape));

    int type = like->type == HALF ? CUDA_R_16F : CUDA_R_16BF;
    CublasGemmEx *gemm = call->helpers[0];
    for (int term = 0; term < terms; term++) {
        const Tensor *a = &call->inputs[2 * term], *b = a + 1;
        int is_transposed = args->is_transposed[term];
        REQUIRE(a->type == like->type && a->rank >= 2, MISMATCH);
        int64_t inner = a->shape[a->rank - 1];
        REQUIRE(has_shape(b, a->type, 2, is_transposed ? (int64_t[]){columns, inner}
                                                       : (int64_t[]){inner, columns}) &&
                    a->size == rows * inner,
                MISMATCH);
        REQUIRE(MAX(rows, MAX(columns, inner)) <= INT32_MAX, "a matrix is too large for cuBLAS");
        // To cuBLAS, each matrix is its own transpose.
        float alpha = 1, beta = term > 0;
        REQUIRE(!rows || !gemm(call->cublas, is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, CUBLAS_OP_N,
                               columns, rows, inner, &alpha, b->data, type, b->shape[1], a->data,
                               type, inner, &beta, y, type, columns, CUBLAS_COMPUTE_32F,
                               CUBLAS_GEMM_DEFAULT),
                "cuBLAS refused a matmul. bf16 needs a GPU of compute capability 8.0");
    }
    return NULL;
}
