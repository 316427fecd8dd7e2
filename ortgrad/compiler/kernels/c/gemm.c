// Gemm, and MatMul with a matrix. Either factor is transposed while it is packed, at no extra cost.
#include "gemm.h"

struct Arguments { int64_t transpose_a, transpose_b, threads; };

// From a, b and perhaps a bias. Unless it is transposed, `a` may have any leading axes.
EXPORT const char *matmul(Call *call) {
    static const char MISFIT[] = "the factors of a matmul do not fit each other";
    const Tensor *a = call->inputs, *b = a + 1;
    int trans_a = call->arguments->transpose_a, trans_b = call->arguments->transpose_b;
    int last = a->rank - 1;
    REQUIRE(a->type == FLOAT && (trans_a ? last == 1 : last >= 1), MISFIT);
    REQUIRE(has_shape(b, FLOAT, SHAPE(-1, -1)), MISFIT);
    Gemm g = {.m = 1, .n = b->shape[!trans_b], .k = b->shape[trans_b]};
    g.a = (Factor){a->data, a->shape[last], trans_a};
    g.b = (Factor){b->data, b->shape[1], trans_b};
    REQUIRE(a->shape[trans_a ? 0 : last] == g.k, MISFIT);
    int64_t shape[MAX_RANK];
    for (int axis = 0; axis < last; axis++) g.m *= shape[axis] = a->shape[axis + trans_a];
    shape[last] = g.n;
    if (call->input_count > 2) {
        REQUIRE(has_shape(a + 2, FLOAT, SHAPE(g.n)), MISFIT);
        g.bias = a[2].data;
    }
    TRY(g.c = call->output(call, 0, FLOAT, a->rank, shape));
    return gemm(call, g, call->arguments->threads);
}
