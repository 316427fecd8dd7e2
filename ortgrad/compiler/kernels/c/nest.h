// Reading a loop nest's shapes, for the CPU and for CUDA: broadcasting, checks, and the outputs.
// compiler/fusion/nest.py gives the arguments.
#pragma once
#include "kernel.h"

enum { STORE, SUM, MEAN, VARIANCE };  // the last only on CUDA

typedef struct {
    int64_t loop;  // along which the axis varies, or -1 for an axis of one element
    int64_t may_broadcast, start, size;  // the part that an input reads; a size of -1 is all
} Axis;

typedef struct {
    int64_t type, kind, runs_along_row, rank;  // unless the run finds it to be broadcast
    Axis axes[MAX_RANK];
} View;

// What CUDA's kernels were generated for: see compiler/fusion/tiling.py.
typedef struct {
    int64_t width, lanes, keeps_columns;
} Tiling;

struct Arguments {
    int64_t loops, row_loops, has_whole_rows, output_count;  // the last `row_loops` make a row
    Tiling tiling;
    View views[];  // of the inputs, then of the outputs
};

typedef struct {
    char *data;
    int64_t size, stride[MAX_RANK];  // in bytes, along each loop; 0 where it does not vary
    int kind, bytes;
    void *partials;  // copies of a sum, to which tasks add
} Operand;

typedef struct {
    Operand *operands;  // the inputs, then the outputs
    int64_t *steps;  // of each along a row: 1 or 0 elements
    int count, rank;  // of operands, and of loops around the row
    int has_whole_rows;  // since they are reduced
    int64_t extent[MAX_RANK], length, elements;
} Nest;

static const char MISMATCH[] = "The shapes of its inputs do not fit together.";

static int element_bytes(int64_t type) {
    return type == BOOL ? 1 : type == HALF || type == BFLOAT ? 2 : 4;
}

static const char *read_inputs(Call *call, Nest *nest) {
    for (int is_checking = 0; is_checking < 2; is_checking++)  // once the extents are known
        for (int i = 0; i < call->input_count; i++) {
            const Tensor *x = &call->inputs[i];
            const View *view = &call->arguments->views[i];
            REQUIRE(x->type == view->type && x->rank == view->rank, MISMATCH);
            Operand *operand = &nest->operands[i];
            *operand = (Operand){.data = x->data, .bytes = element_bytes(x->type)};
            int64_t stride = operand->bytes;
            for (int axis = x->rank - 1; axis >= 0; stride *= x->shape[axis--]) {
                Axis a = view->axes[axis];
                int64_t size = a.size < 0 ? x->shape[axis] : a.size;
                REQUIRE(a.start + size <= x->shape[axis] && (a.loop >= 0 || size == 1), MISMATCH);
                if (a.start) operand->data += a.start * stride;
                if (a.loop < 0) continue;
                if (size != 1) operand->stride[a.loop] = stride;
                int fits = size == nest->extent[a.loop] || (size == 1 && a.may_broadcast);
                if (is_checking) REQUIRE(fits, MISMATCH);
                else if (size != 1) nest->extent[a.loop] = size;
            }
        }
    return NULL;
}

static const char *make_outputs(Call *call, Nest *nest) {
    for (int i = call->input_count; i < nest->count; i++) {
        const View *view = &call->arguments->views[i];
        Operand *y = &nest->operands[i];
        *y = (Operand){.size = 1, .kind = view->kind, .bytes = element_bytes(view->type)};
        int64_t shape[MAX_RANK];
        for (int axis = view->rank - 1; axis >= 0; y->size *= shape[axis--]) {
            int64_t loop = view->axes[axis].loop;
            shape[axis] = loop < 0 ? 1 : nest->extent[loop];
            if (shape[axis] != 1) y->stride[loop] = y->size * y->bytes;
        }
        TRY(y->data = call->output(call, i - call->input_count, view->type, view->rank, shape));
    }
    return NULL;
}

// Makes one row of the last `row_rank` loops, and as few loops as can be of the rest.
static const char *merge_loops(Nest *nest, int row_rank) {
    int outer = nest->rank - row_rank;
    nest->length = 1;
    for (int loop = nest->rank - 1; loop >= outer; nest->length *= nest->extent[loop--]) {
        if (nest->extent[loop] == 1 || !nest->length) continue;
        for (int i = 0; i < nest->count; i++) {
            const Operand *x = &nest->operands[i];
            if (nest->length == 1) nest->steps[i] = x->stride[loop] != 0;
            REQUIRE(x->stride[loop] == nest->steps[i] * nest->length * x->bytes, MISMATCH);
        }
    }
    nest->rank = 0;
    for (int loop = 0; loop < outer; loop++) {
        if (nest->extent[loop] == 1) continue;
        int64_t extent = nest->extent[loop];
        int joins = nest->rank > 0;
        for (int i = 0; i < nest->count && joins; i++)
            joins =
                nest->operands[i].stride[nest->rank - 1] == nest->operands[i].stride[loop] * extent;
        if (joins) extent *= nest->extent[--nest->rank];
        for (int i = 0; i < nest->count; i++)
            nest->operands[i].stride[nest->rank] = nest->operands[i].stride[loop];
        nest->extent[nest->rank++] = extent;
    }
    return NULL;
}

static int operand_count(const Call *call) {
    return call->input_count + call->arguments->output_count;
}

static const char *read_nest(Call *call, Operand *operands, int64_t *steps, Nest *nest) {
    const Arguments *args = call->arguments;
    *nest = (Nest){operands, steps, operand_count(call), args->loops, args->has_whole_rows};
    for (int i = 0; i < nest->count; i++) steps[i] = 0;
    for (int loop = 0; loop < nest->rank; loop++) nest->extent[loop] = 1;
    PASS_ON(read_inputs(call, nest));
    nest->elements = 1;
    for (int loop = 0; loop < nest->rank; loop++) nest->elements *= nest->extent[loop];
    PASS_ON(make_outputs(call, nest));
    return merge_loops(nest, args->row_loops);
}
