// A convolution and its two gradients, by cuDNN. Images and filters have their channels last.
#include "kernel.h"

enum { MOST_AXES = 3, MOST_RANK = 5 };
enum Operands { X, W, Y };

// The result is one of the three, and the inputs are the other two.
struct Arguments {
    int64_t result, allows_tf32, groups, axes;
    int64_t kernel[MOST_AXES], strides[MOST_AXES], dilations[MOST_AXES], pads[MOST_AXES];
};

typedef struct {
    Arguments layer;
    int64_t type, x[MOST_RANK], w[MOST_RANK], y[MOST_RANK];
} Problem;

#include "cudnn.h"

static const int INPUTS[3][2] = {[Y] = {X, W}, [X] = {Y, W}, [W] = {X, Y}};

// For the input's gradient, a third input without elements has the input's sizes.
static const char *read_shapes(Call *call, int64_t *shapes[3]) {
    static const char MISFIT[] = "the input, filter and output of a convolution do not fit";
    const Arguments *a = call->arguments;
    const Tensor *in = call->inputs;
    REQUIRE(call->input_count == 2 + (a->result == X) && in[1].type == in->type, MISFIT);
    for (int i = 0; i < call->input_count; i++) {
        REQUIRE(in[i].rank == a->axes + 2, MISFIT);
        memcpy(shapes[i < 2 ? INPUTS[a->result][i] : X], in[i].shape, in[i].rank * sizeof(int64_t));
    }
    int64_t *x = shapes[X], *w = shapes[W], *y = shapes[Y], channels = a->axes + 1;
    if (a->result == Y) y[0] = x[0], y[channels] = w[0];
    if (a->result == X) x[0] = y[0], x[channels] = w[channels] * a->groups;
    if (a->result == W) w[0] = y[channels], w[channels] = x[channels] / a->groups;
    REQUIRE(x[0] == y[0] && w[0] == y[channels] && x[channels] == w[channels] * a->groups, MISFIT);
    for (int i = 0; i < a->axes; i++) {
        int64_t last = x[1 + i] + 2 * a->pads[i] - (a->kernel[i] - 1) * a->dilations[i] - 1;
        int64_t count = last / a->strides[i] + 1;
        if (a->result == Y) y[1 + i] = count;
        if (a->result == W) w[1 + i] = a->kernel[i];
        REQUIRE(last >= 0 && w[1 + i] == a->kernel[i] && y[1 + i] == count, MISFIT);
    }
    return NULL;
}

EXPORT const char *convolution(Call *call) {
    const Arguments *a = call->arguments;
    Problem problem = {*a, call->inputs->type};
    int64_t *shapes[] = {problem.x, problem.w, problem.y}, rank = a->axes + 2, is_empty = 0;
    PASS_ON(read_shapes(call, shapes));
    Operand operands[3];
    for (int role = X; role <= Y; role++) {
        int64_t rows = 1, bytes = shapes[role][rank - 1] * (problem.type == FLOAT ? 4 : 2);
        for (int axis = 0; axis < rank - 1; axis++) rows *= shapes[role][axis];
        operands[role] = (Operand){NULL, 1, rows, bytes, rows, bytes, role == a->result};
        is_empty |= !rows || !bytes;
    }
    for (int i = 0; i < 2; i++) operands[INPUTS[a->result][i]].data = call->inputs[i].data;
    TRY(operands[a->result].data = call->output(call, 0, problem.type, rank, shapes[a->result]));
    return is_empty ? clear_outputs(call, operands, 3) : run_graph(call, &problem, operands, 3);
}
