// Running a graph of cuDNN's, with the provider's handle. The including file defines `Problem`: all
// that decides the graph. ../cudnn.py plans each new problem, and from then on no Python runs.
#pragma once
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "launch.h"
#include "around_cudnn.h"

// The wheels of the runtime ship no header, so this declares the little that it uses.
enum {
    CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR = 5,
    CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR = 16,
    CUDNN_ATTR_EXECUTION_PLAN_HANDLE = 400,
    CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION = 405,
    CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS = 1000,
    CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS = 1001,
    CUDNN_ATTR_VARIANT_PACK_WORKSPACE = 1003,
    CUDNN_TYPE_HANDLE = 0,
    CUDNN_TYPE_INT64 = 3,
    CUDNN_TYPE_VOID_PTR = 6,
    CUDNN_TYPE_CHAR = 24,
};

enum { MOST_BINDINGS = 32, MOST_PLANS = 1024, MOST_RESIZE_BLOCKS = 2048 };
enum { OPERAND, WORKSPACE, BY_VALUE };

// Where a tensor of the graph lies: at an operand's place, at an offset, or here in these bits.
typedef struct {
    int64_t value, source, uid, unused;  // 16 bytes divide the size, to keep a value aligned
} Binding;

typedef struct {
    int64_t error, json;  // the addresses of texts, which last until the next plan is made
    int64_t workspace_bytes, engine_offset;  // the engine's own part of the workspace comes last
    int64_t count, unused;
    Binding bindings[MOST_BINDINGS];
} Recipe;

enum Helpers { RESIZE, CLEAR_BLIND_ROWS };
typedef struct {
    void *launch, *device_kernels[2];
    void (*make_recipe)(void *handle, const Problem *, Recipe *);
    int (*cuCtxGetDevice)(int *device);
    int (*cuStreamIsCapturing)(void *stream, int *status);
    int (*cudnnBackendCreateDescriptor)(int type, void **descriptor);
    int (*cudnnBackendSetAttribute)(void *descriptor, int name, int type, int64_t count,
                                    const void *values);
    int (*cudnnBackendFinalize)(void *descriptor);
    int (*cudnnBackendExecute)(void *handle, void *plan, void *variant_pack);
    int (*cudnnBackendDestroyDescriptor)(void *descriptor);
    void (*cudnnGetLastErrorString)(char *message, size_t size);
} Functions;

// A dense tensor, as planes of rows. The graph may see more rows or longer ones, and then works on
// a copy. An input's copy is padded with zeros, or without `data` filled with the int32 `fill`.
typedef struct {
    void *data;
    int64_t planes, rows, row_bytes, padded_rows, padded_row_bytes;
    int is_output, is_cleared, fill;  // cleared: the graph may leave a part of the output unwritten
} Operand;

typedef struct Plan {
    Recipe recipe;
    Problem problem;
    void *descriptor;
    int device, is_recorded;  // a CUDA graph holds its kernels, so it must stay
    struct Plan *next;
} Plan;

static Plan *plans;  // the last used comes first
static pthread_mutex_t plans_lock = PTHREAD_MUTEX_INITIALIZER;  // a plan is for one thread at once

static const char *cudnn_error(const Functions *f) {
    static _Thread_local char message[600] = "cuDNN failed: ";
    size_t start = sizeof "cuDNN failed: " - 1;
    f->cudnnGetLastErrorString(message + start, sizeof message - start);
    return message;
}

static void forget_oldest_plan(const Functions *f) {
    Plan **oldest = NULL;
    int count = 0;
    for (Plan **link = &plans; *link; link = &(*link)->next)
        if (!(*link)->is_recorded) oldest = link, count++;
    if (count < MOST_PLANS) return;
    Plan *plan = *oldest;
    *oldest = plan->next;
    f->cudnnBackendDestroyDescriptor(plan->descriptor), free(plan);
}

static const char *load_plan(Call *call, const Functions *f, Plan *plan) {
    f->make_recipe(call->cudnn, &plan->problem, &plan->recipe);
    const char *json = (const char *)plan->recipe.json, *error = (const char *)plan->recipe.error;
    REQUIRE(json, error ? error : "planning for cuDNN was interrupted");
    REQUIRE(!f->cudnnBackendCreateDescriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
                                             &plan->descriptor),
            cudnn_error(f));
    if (!f->cudnnBackendSetAttribute(plan->descriptor,
                                     CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                     strlen(json) + 1, json) &&
        !f->cudnnBackendSetAttribute(plan->descriptor, CUDNN_ATTR_EXECUTION_PLAN_HANDLE,
                                     CUDNN_TYPE_HANDLE, 1, &call->cudnn) &&
        !f->cudnnBackendFinalize(plan->descriptor))
        return NULL;
    error = cudnn_error(f);
    return f->cudnnBackendDestroyDescriptor(plan->descriptor), error;
}

// Makes the problem's plan the first of `plans`.
static const char *find_plan(Call *call, const Functions *f, const Problem *problem) {
    int device, is_capturing;
    REQUIRE(!f->cuCtxGetDevice(&device) && !f->cuStreamIsCapturing(call->stream, &is_capturing),
            "CUDA refuses further calls, after an earlier fault");
    Plan **link = &plans, *plan;
    while ((plan = *link) &&
           (plan->device != device || memcmp(&plan->problem, problem, sizeof *problem)))
        link = &plan->next;
    if (plan) {
        *link = plan->next;
    } else {
        REQUIRE(plan = calloc(1, sizeof *plan), "out of memory");
        plan->problem = *problem, plan->device = device;
        const char *error = load_plan(call, f, plan);
        if (error) return free(plan), error;
        forget_oldest_plan(f);
    }
    plan->is_recorded |= is_capturing != 0;
    plan->next = plans, plans = plan;
    return NULL;
}

static int64_t padded_bytes(const Operand *x) {
    return x->planes * x->padded_rows * x->padded_row_bytes;
}

// cuDNN takes only addresses that 16 divides, which a view or a user's tensor may lack.
static int needs_copy(const Operand *x) {
    return padded_bytes(x) && (!x->data || (uintptr_t)x->data % 16 || x->rows != x->padded_rows ||
                               x->row_bytes != x->padded_row_bytes);
}

static Resize resize_of(const void *from, int64_t from_rows, int64_t from_bytes, void *to,
                        int64_t to_rows, int64_t to_bytes, int64_t planes, int fill) {
    int is_wide = !(((uintptr_t)from | (uintptr_t)to | from_bytes | to_bytes) % 16);
    return (Resize){from, to, planes, from_rows, from_bytes / 2, to_rows, to_bytes / 2, fill,
                    is_wide};
}

static const char *resize_all(Call *call, Resizes *all, int count) {
    int64_t rows = 0;
    for (int i = 0; i < count; i++) rows = MAX(rows, all->of[i].planes * all->of[i].to_rows);
    int64_t blocks = MIN(CEIL_DIV(rows, THREADS / 32), MOST_RESIZE_BLOCKS);
    return launch(call, RESIZE, blocks, count, THREADS, all);
}

// For a problem with an empty axis, which cuDNN refuses.
static const char *clear_outputs(Call *call, const Operand *operands, int count) {
    Resizes all = {0};
    int cleared = 0;
    for (const Operand *y = operands; y < operands + count; y++)
        if (y->is_output)
            all.of[cleared++] = resize_of(NULL, 0, 0, y->data, y->rows, y->row_bytes, y->planes, 0);
    return resize_all(call, &all, cleared);
}

static const char *execute_plan(Call *call, const Functions *f, Plan *plan, void **places,
                                char *workspace) {
    Recipe *recipe = &plan->recipe;
    int64_t uids[MOST_BINDINGS];
    void *pointers[MOST_BINDINGS], *own = workspace + recipe->engine_offset, *pack;
    for (int i = 0; i < recipe->count; i++) {
        Binding *b = recipe->bindings + i;
        uids[i] = b->uid;
        pointers[i] = b->source == OPERAND     ? places[b->value]
                      : b->source == WORKSPACE ? workspace + b->value
                                               : (void *)&b->value;
    }
    REQUIRE(!f->cudnnBackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack),
            cudnn_error(f));
    int fails = f->cudnnBackendSetAttribute(pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS,
                                            CUDNN_TYPE_INT64, recipe->count, uids) ||
                f->cudnnBackendSetAttribute(pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                                            CUDNN_TYPE_VOID_PTR, recipe->count, pointers) ||
                f->cudnnBackendSetAttribute(pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                                            CUDNN_TYPE_VOID_PTR, 1, &own) ||
                f->cudnnBackendFinalize(pack) ||
                f->cudnnBackendExecute(call->cudnn, plan->descriptor, pack);
    const char *error = fails ? cudnn_error(f) : NULL;
    return f->cudnnBackendDestroyDescriptor(pack), error;
}

// The workspace holds the copies, and then what the plan asks for.
static const char *run_locked(Call *call, const Problem *problem, const Operand *operands,
                              int count) {
    const Functions *f = (const Functions *)call->helpers;
    PASS_ON(find_plan(call, f, problem));
    int64_t offsets[MOST_OPERANDS], bytes = 0;
    for (int i = 0; i < count; i++)
        if (needs_copy(operands + i))
            offsets[i] = bytes, bytes += CEIL_DIV(padded_bytes(operands + i), 256) * 256;
    char *workspace;
    TRY(workspace = call->scratch(call, bytes + plans->recipe.workspace_bytes));

    Resizes before = {0}, after = {0};
    int padded = 0, cropped = 0;
    void *places[MOST_OPERANDS];
    for (int i = 0; i < count; i++) {
        const Operand *x = operands + i;
        int is_copied = needs_copy(x), is_read = x->data && !x->is_output;
        places[i] = is_copied ? workspace + offsets[i] : x->data;
        if (x->is_output ? x->is_cleared : is_copied)
            before.of[padded++] =
                resize_of(is_read ? x->data : NULL, is_read ? x->rows : 0, x->row_bytes, places[i],
                          x->padded_rows, x->padded_row_bytes, x->planes, x->fill);
        if (x->is_output && is_copied)
            after.of[cropped++] = resize_of(places[i], x->padded_rows, x->padded_row_bytes, x->data,
                                            x->rows, x->row_bytes, x->planes, 0);
    }
    PASS_ON(resize_all(call, &before, padded));
    PASS_ON(execute_plan(call, f, plans, places, workspace + bytes));
    return resize_all(call, &after, cropped);
}

// `operands` are in the order of the including file's `enum Operands`. Those left out are zeros.
static const char *run_graph(Call *call, const Problem *problem, const Operand *operands,
                             int count) {
    pthread_mutex_lock(&plans_lock);
    const char *error = run_locked(call, problem, operands, count);
    return pthread_mutex_unlock(&plans_lock), error;
}
