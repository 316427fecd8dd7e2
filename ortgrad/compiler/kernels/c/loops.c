// The loops around a generated row function: broadcasting, checks, threads and partial sums.
// compiler/fusion/nest.py writes the arguments, and render.py the row function.
#include <string.h>

#include "kernel.h"

// For each operand: its first element, the bytes from row to row, and 1 or 0 elements along a row.
typedef void Rows(char *const *at, const int64_t *stride, const int64_t *step, int64_t rows,
                  int64_t length);

enum {
    PIECE = 4096,        // elements of a long row that are taken at once
    TASK_SIZE = 32768,   // elements; fewer do not repay a thread
    MOST_TASKS = 256,
    MOST_PARTIALS = 32,  // copies of a sum to which several tasks add
};
enum { STORE, SUM, MEAN };

typedef struct {
    char *data;
    int64_t size, stride[MAX_RANK];  // in bytes, along each loop; 0 where it does not vary
    int kind, bytes;
    float *partials;  // of every task but the first
} Operand;

typedef struct {
    Rows *function;
    Operand *operands;
    int64_t *steps;
    int count, rank;  // of operands, and of loops around the row
    int64_t extent[MAX_RANK], length, pieces;
    int64_t units, grain, tasks;  // a unit is a piece of a row; a task takes whole grains of them
} Nest;

static const char MISMATCH[] = "The shapes of its inputs do not fit together.";

static int element_bytes(int64_t type) { return type == BOOL ? 1 : 4; }

static void run_task(const void *state, int64_t task, void *unused) {
    const Nest *nest = state;
    char *base[nest->count], *at[nest->count];
    int64_t stride[nest->count], last = nest->rank - 1;
    for (int i = 0; i < nest->count; i++) {
        const Operand *x = &nest->operands[i];
        base[i] = x->data;
        if (x->partials && task) base[i] = memset(x->partials + (task - 1) * x->size, 0, 4 * x->size);
        stride[i] = nest->rank ? x->stride[last] : 0;
    }
    int64_t grains = nest->units / nest->grain;
    int64_t unit = grains * task / nest->tasks * nest->grain;
    int64_t end = grains * (task + 1) / nest->tasks * nest->grain;
    while (unit < end) {
        int64_t row = unit / nest->pieces, start = unit % nest->pieces * PIECE;
        int64_t length = nest->length, rows = 1;
        if (nest->pieces > 1) length = MIN(PIECE, length - start);
        else if (nest->rank) rows = MIN(end - unit, nest->extent[last] - row % nest->extent[last]);
        for (int i = 0; i < nest->count; i++)
            at[i] = base[i] + start * nest->steps[i] * nest->operands[i].bytes;
        for (int axis = last; axis >= 0; row /= nest->extent[axis--]) {
            int64_t index = row % nest->extent[axis];
            for (int i = 0; i < nest->count; i++) at[i] += index * nest->operands[i].stride[axis];
        }
        nest->function(at, stride, nest->steps, rows, length);
        unit += rows;
    }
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
                int64_t loop = part[0], start = part[2], size = part[3] < 0 ? x->shape[axis] : part[3];
                REQUIRE(start + size <= x->shape[axis] && (loop >= 0 || size == 1), MISMATCH);
                if (start) operand->data += start * stride;
                if (loop < 0) continue;
                if (size != 1) operand->stride[loop] = stride;
                if (is_checking) REQUIRE(size == nest->extent[loop] || (size == 1 && part[1]), MISMATCH);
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
        if (y->kind != STORE) memset(y->data, 0, 4 * y->size);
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
            joins = nest->operands[i].stride[nest->rank - 1] == nest->operands[i].stride[loop] * extent;
        if (joins) extent *= nest->extent[--nest->rank];
        for (int i = 0; i < nest->count; i++)
            nest->operands[i].stride[nest->rank] = nest->operands[i].stride[loop];
        nest->extent[nest->rank++] = extent;
    }
    return NULL;
}

// The division depends on the shapes alone, so sums are the same on any number of threads.
static const char *divide_work(Call *call, Nest *nest, int whole_rows) {
    int64_t rows = 1, summed = 0, owned = 1;  // tasks can own parts of the leading loops' sums
    int is_owned = 1;
    for (int loop = 0; loop < nest->rank; loop++) {
        for (int i = call->input_count; i < nest->count; i++)
            is_owned &= nest->operands[i].stride[loop] != 0;
        rows *= nest->extent[loop];
        if (is_owned) owned = rows;
    }
    for (int i = call->input_count; i < nest->count; i++)
        if (nest->operands[i].kind != STORE) summed += nest->operands[i].size;
    int64_t size = rows * nest->length;
    nest->pieces = whole_rows ? 1 : CEIL_DIV(nest->length, PIECE);
    nest->units = rows * nest->pieces;
    nest->grain = summed && owned >= 8 && nest->units ? nest->units / owned : 1;
    nest->tasks = MIN(MIN(MAX(size / TASK_SIZE, 1), MOST_TASKS), nest->units / nest->grain);
    if (!summed || owned >= 8 || nest->tasks < 2) return NULL;

    nest->tasks = MIN(nest->tasks, MIN(MAX(size / (16 * summed), 1), MOST_PARTIALS));
    float *partials = call->scratch(call, 4 * summed * (nest->tasks - 1));
    TRY(partials);
    for (int i = call->input_count; i < nest->count; i++)
        if (nest->operands[i].kind != STORE) {
            nest->operands[i].partials = partials;
            partials += nest->operands[i].size * (nest->tasks - 1);
        }
    return NULL;
}

static void finish_sum(const Operand *y, int64_t tasks, int64_t elements) {
    float *sum = (float *)y->data;
    for (int64_t task = 1; y->partials && task < tasks; task++)
        for (int64_t i = 0; i < y->size; i++) sum[i] += y->partials[(task - 1) * y->size + i];
    if (y->kind == MEAN && elements)
        for (int64_t i = 0; i < y->size; i++) sum[i] /= (float)(elements / y->size);
}

// The arguments: how many loops, how many of them make a row, whether rows are reduced and so must
// stay whole, and how many outputs. Then the inputs, then the outputs.
EXPORT const char *loops(Call *call) {
    const int64_t *a = call->arguments, *cursor = a + 4;
    int count = call->input_count + (int)a[3];
    Operand operands[count];
    int64_t steps[count], elements = 1;
    Nest nest = {.function = call->helper, operands, steps, count, .rank = (int)a[0]};
    memset(steps, 0, sizeof steps);
    for (int loop = 0; loop < nest.rank; loop++) nest.extent[loop] = 1;

    const char *problem = read_inputs(call, &nest, &cursor);
    for (int loop = 0; loop < nest.rank; loop++) elements *= nest.extent[loop];
    if (!problem) problem = make_outputs(call, &nest, cursor);
    if (!problem) problem = merge_loops(&nest, (int)a[1]);
    if (!problem) problem = divide_work(call, &nest, (int)a[2]);
    if (problem) return problem;
    TRY(call->parallel(call, nest.tasks, run_task, &nest, 0));
    for (int i = call->input_count; i < count; i++)
        if (operands[i].kind != STORE) finish_sum(&operands[i], nest.tasks, elements);
    return NULL;
}
