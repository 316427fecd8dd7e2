// Reading a loop nest's shapes, for the CPU and for CUDA: broadcasting, checks, and the outputs.
// compiler/fusion/nest.py writes the arguments.
#pragma once
#include "kernel.h"

enum { STORE, SUM, MEAN };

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

// An input is its type and rank, then for each axis: its loop or -1, whether it may be broadcast,
// and the start and length of the part that is read. A length of -1 is the whole axis.
static const char *read_inputs(Call *call, Nest *nest, const int64_t **cursor) {
    for (int is_checking = 0; is_checking < 2; is_checking++) {  // once the extents are known
        const int64_t *a = *cursor;
        for (int i = 0; i < call->input_count; i++) {
            const Tensor *x = &call->inputs[i];
            REQUIRE(x->type == a[0] && x->rank == a[1], MISMATCH);
            Operand *operand = &nest->operands[i];
            *operand = (Operand){.data = x->data, .bytes = element_bytes(x->type)};
            int64_t stride = operand->bytes;
            for (int axis = x->rank - 1; axis >= 0; stride *= x->shape[axis--]) {
                const int64_t *part = a + 2 + 4 * axis;
                int64_t loop = part[0], start = part[2],
                        size = part[3] < 0 ? x->shape[axis] : part[3];
                REQUIRE(start + size <= x->shape[axis] && (loop >= 0 || size == 1), MISMATCH);
                if (start) operand->data += start * stride;
                if (loop < 0) continue;
                if (size != 1) operand->stride[loop] = stride;
                if (is_checking)
                    REQUIRE(size == nest->extent[loop] || (size == 1 && part[1]), MISMATCH);
                else if (size != 1) nest->extent[loop] = size;
            }
            a += 2 + 4 * x->rank;
        }
        if (is_checking) *cursor = a;
    }
    return NULL;
}

// An output is its type, its kind, and two masks of loops: those along which it varies, and those
// that are axes of its shape.
static const char *make_outputs(Call *call, Nest *nest, const int64_t *a) {
    for (int i = call->input_count; i < nest->count; i++, a += 4) {
        Operand *y = &nest->operands[i];
        *y = (Operand){.size = 1, .kind = a[1], .bytes = element_bytes(a[0])};
        int64_t shape[MAX_RANK];
        int rank = 0;
        for (int loop = 0; loop < nest->rank; loop++)
            if (a[3] >> loop & 1) shape[rank++] = a[2] >> loop & 1 ? nest->extent[loop] : 1;
        for (int loop = nest->rank - 1; loop >= 0; loop--)
            if (a[2] >> loop & 1 && nest->extent[loop] != 1) {
                y->stride[loop] = y->size * y->bytes;
                y->size *= nest->extent[loop];
            }
        TRY(y->data = call->output(call, i - call->input_count, a[0], rank, shape));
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

// The arguments: how many loops, how many of them make a row, whether rows are reduced and so must
// stay whole, and how many outputs. Then the inputs, then the outputs.
static int operand_count(const Call *call) { return call->input_count + (int)call->arguments[3]; }

static const char *read_nest(Call *call, Operand *operands, int64_t *steps, Nest *nest) {
    const int64_t *a = call->arguments, *cursor = a + 4;
    *nest = (Nest){operands, steps, operand_count(call), (int)a[0], (int)a[2], .elements = 1};
    for (int i = 0; i < nest->count; i++) steps[i] = 0;
    for (int loop = 0; loop < nest->rank; loop++) nest->extent[loop] = 1;
    PASS_ON(read_inputs(call, nest, &cursor));
    for (int loop = 0; loop < nest->rank; loop++) nest->elements *= nest->extent[loop];
    PASS_ON(make_outputs(call, nest, cursor));
    return merge_loops(nest, (int)a[1]);
}
