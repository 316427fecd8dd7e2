// Launching max_pool.cu: a block for each row of the images that are written.
#include "launch.h"
#include "pool.h"

enum Helpers { POOL, UNPOOL };

typedef struct {
    int64_t kernel[2], strides[2], dilations[2], before[2], after[2];
} Window;

struct Arguments { Window window; };

// Completes `pool` for the shape of x, and gives that of y.
static const char *read_pool(Call *call, const int64_t *x, int64_t *y, Pool *pool) {
    const Window *w = &call->arguments->window;
    y[0] = x[0], y[3] = pool->channels = x[3];
    for (int i = 0; i < 2; i++) {
        int64_t last =
            x[1 + i] + w->before[i] + w->after[i] - (w->kernel[i] - 1) * w->dilations[i] - 1;
        REQUIRE(last >= 0, "the input is smaller than the window of a convolution or a pool");
        pool->x_sizes[i] = x[1 + i], pool->y_sizes[i] = y[1 + i] = last / w->strides[i] + 1;
        REQUIRE(MAX(x[1 + i], y[1 + i]) * x[3] <= INT32_MAX / 2, "an image is too large for a pool");
    }
    return NULL;
}

static const char *over_rows(Call *call, int kernel, int64_t rows, Pool *pool) {
    int64_t bytes = pool->channels * (call->inputs->type == FLOAT ? 4 : 2);
    uintptr_t addresses = (uintptr_t)pool->x | (uintptr_t)pool->y | (uintptr_t)pool->choices;
    pool->is_wide = !((addresses | bytes) % 16);
    return launch(call, kernel, rows, 1, THREADS, pool);
}

// From x: y and the choices.
EXPORT const char *max_pool(Call *call) {
    const Tensor *x = call->inputs;
    REQUIRE(x->rank == 4, "the input of a pool is no batch of images");
    Pool pool = {x->data};
    int64_t shape[4];
    PASS_ON(read_pool(call, x->shape, shape, &pool));
    TRY(pool.y = call->output(call, 0, x->type, 4, shape));
    TRY(pool.choices = call->output(call, 1, UINT8, 4, shape));
    return over_rows(call, POOL, shape[0] * shape[1], &pool);
}

// From dy, the choices, and a tensor without elements that has the input's height and width.
EXPORT const char *max_pool_gradient(Call *call) {
    static const char MISFIT[] = "the gradient of a pool does not fit its result";
    const Tensor *dy = call->inputs, *choices = dy + 1, *sizes = dy + 2;
    REQUIRE(dy->rank == 4 && sizes->rank == 4, MISFIT);
    Pool pool = {NULL, dy->data, choices->data};
    int64_t shape[] = {dy->shape[0], sizes->shape[1], sizes->shape[2], dy->shape[3]}, pooled[4];
    PASS_ON(read_pool(call, shape, pooled, &pool));
    REQUIRE(has_shape(dy, dy->type, 4, pooled) && has_shape(choices, UINT8, 4, pooled), MISFIT);
    TRY(pool.x = call->output(call, 0, dy->type, 4, shape));
    return over_rows(call, UNPOOL, shape[0] * shape[1], &pool);
}
