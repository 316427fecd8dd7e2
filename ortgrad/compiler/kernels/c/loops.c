// The loops around a generated row function, on the CPU: threads and partial sums.
// compiler/fusion/cpu.py writes the row function.
#include <string.h>

#include "nest.h"

// For each operand: its first element, the bytes from row to row, and 1 or 0 elements along a row.
// A sum is in float64 until `finish_sum`.
typedef void RowFunction(char *const *at, const int64_t *stride, const int64_t *step, int64_t rows,
                  int64_t length);

enum {
    PIECE = 4096,        // elements of a long row that are taken at once
    TASK_SIZE = 32768,   // elements; fewer do not repay a thread
    MOST_TASKS = 256,
    MOST_PARTIALS = 32,  // copies of a sum to which several tasks add
    FEW_SUMS = 1024,     // elements that lie on the stack; an allocation would slow small models
};

typedef struct {
    Nest nest;
    RowFunction *function;
    int64_t pieces, units, grain, tasks;  // a unit is a piece of a row; a task takes whole grains
    int64_t summed, copies;  // the elements of all sums; one copy for all tasks, or one for each
} Work;

static void run_task(const void *state, int64_t task, void *unused) {
    const Work *work = state;
    const Nest *nest = &work->nest;
    char *base[nest->count], *at[nest->count];
    int64_t stride[nest->count], last = nest->rank - 1;
    for (int i = 0; i < nest->count; i++) {
        const Operand *x = &nest->operands[i];
        base[i] = x->data;
        if (x->kind != STORE) base[i] = x->partials;
        if (x->kind != STORE && task && work->copies > 1)
            base[i] = memset(base[i] + 8 * task * x->size, 0, 8 * x->size);
        stride[i] = nest->rank ? x->stride[last] : 0;
    }
    int64_t grains = work->units / work->grain;
    int64_t unit = grains * task / work->tasks * work->grain;
    int64_t end = grains * (task + 1) / work->tasks * work->grain;
    while (unit < end) {
        int64_t row = unit / work->pieces, start = unit % work->pieces * PIECE;
        int64_t length = nest->length, rows = 1;
        if (work->pieces > 1) length = MIN(PIECE, length - start);
        else if (nest->rank) rows = MIN(end - unit, nest->extent[last] - row % nest->extent[last]);
        for (int i = 0; i < nest->count; i++)
            at[i] = base[i] + start * nest->steps[i] * nest->operands[i].bytes;
        for (int axis = last; axis >= 0; row /= nest->extent[axis--]) {
            int64_t index = row % nest->extent[axis];
            for (int i = 0; i < nest->count; i++) at[i] += index * nest->operands[i].stride[axis];
        }
        work->function(at, stride, nest->steps, rows, length);
        unit += rows;
    }
}

// The division depends on the shapes alone, so sums are the same on any number of threads.
static void divide_work(Call *call, Work *work) {
    Nest *nest = &work->nest;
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
    work->pieces = nest->has_whole_rows ? 1 : CEIL_DIV(nest->length, PIECE);
    work->units = rows * work->pieces;
    work->grain = summed && owned >= 8 && work->units ? work->units / owned : 1;
    work->tasks = MIN(MIN(MAX(size / TASK_SIZE, 1), MOST_TASKS), work->units / work->grain);
    work->summed = summed, work->copies = 1;
    if (summed && owned < 8 && work->tasks > 1)
        work->copies = work->tasks =
            MIN(work->tasks, MIN(MAX(size / (32 * summed), 1), MOST_PARTIALS));
}

static int start_sums(Call *call, Work *work, double few[FEW_SUMS]) {
    Nest *nest = &work->nest;
    int64_t size = work->summed * work->copies;
    double *next = size <= FEW_SUMS ? few : call->scratch(call, 8 * size);
    if (!next) return 0;
    for (Operand *y = nest->operands; y < nest->operands + nest->count; y++) {
        if (y->kind == STORE) continue;
        y->partials = memset(next, 0, 8 * y->size), y->bytes = 8;
        for (int loop = 0; loop < nest->rank; loop++) y->stride[loop] *= 2;
        next += y->size * work->copies;
    }
    return 1;
}

static void finish_sum(const Work *work, const Operand *y) {
    double *sum = y->partials;
    int64_t size = y->size, elements = work->nest.elements;
    for (int64_t copy = 1; copy < work->copies; copy++)
        for (int64_t i = 0; i < size; i++) sum[i] += sum[copy * size + i];
    double scale = y->kind == MEAN && elements ? (double)size / elements : 1;
    for (int64_t i = 0; i < size; i++) ((float *)y->data)[i] = sum[i] * scale;
}

EXPORT const char *loops(Call *call) {
    int count = operand_count(call);
    Operand operands[count];
    int64_t steps[count];
    Work work = {.function = call->helpers[0]};
    PASS_ON(read_nest(call, operands, steps, &work.nest));
    divide_work(call, &work);
    _Alignas(64) double few[FEW_SUMS];
    TRY(start_sums(call, &work, few));
    TRY(call->parallel(call, work.tasks, run_task, &work, 0));
    for (const Operand *y = operands; y < operands + count; y++)
        if (y->kind != STORE) finish_sum(&work, y);
    return NULL;
}
