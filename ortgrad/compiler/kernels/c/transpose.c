// Moves the channels of a batch of images to the end, or back. The runtime does so on one thread.
#include "matmul.h"

enum { BLOCK = 128 };

typedef struct {
    const float *from;
    float *to;
    int64_t rows, columns;  // of each image
} Job;

static void transpose_block(const void *state, int64_t index, void *unused) {
    const Job *job = state;
    int64_t across = CEIL_DIV(job->columns, BLOCK), down = CEIL_DIV(job->rows, BLOCK);
    int64_t j = index % across * BLOCK, i = index / across % down * BLOCK;
    int64_t image = index / across / down * job->rows * job->columns;
    transpose(MIN(job->rows - i, BLOCK), MIN(job->columns - j, BLOCK),
              job->from + image + i * job->columns + j, job->columns,
              job->to + image + j * job->rows + i, job->rows);
}

// Axis 0 stays, `next_axis` comes to follow it, and the axes between the two go to the end.
struct Arguments { int64_t next_axis; };

EXPORT const char *rotate_axes(Call *call) {
    const Tensor *x = call->inputs;
    int64_t next = call->arguments->next_axis, shape[MAX_RANK] = {x->shape[0]};
    REQUIRE(x->type == FLOAT && next < x->rank, "a tensor has too few axes");
    Job job = {x->data, NULL, 1, 1};
    for (int axis = 1; axis < x->rank; axis++) {
        shape[axis] = x->shape[1 + (next + axis - 2) % (x->rank - 1)];
        *(axis < next ? &job.rows : &job.columns) *= x->shape[axis];
    }
    TRY(job.to = call->output(call, 0, FLOAT, x->rank, shape));
    int64_t blocks = CEIL_DIV(job.rows, BLOCK) * CEIL_DIV(job.columns, BLOCK);
    TRY(call->parallel(call, x->shape[0] * blocks, transpose_block, &job, 0));
    return NULL;
}
