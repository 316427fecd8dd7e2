// Blocks, threads and barriers on the host. Each thread is a coroutine that runs until its next
// barrier. Their order is reversed from block to block, so that a missing barrier shows.
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <setjmp.h>
#include <ucontext.h>

#include "device.h"

Index threadIdx, blockIdx, blockDim, gridDim;

enum { MOST_THREADS = 512, STACK_BYTES = 1 << 16, INVALID_VALUE = 1, BARRIER_MISSED = 719 };

static jmp_buf scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static float values[2][MOST_THREADS];
static unsigned turn, finished, created;
static void (*kernel)(void *), *parameter;

static __attribute__((noinline)) void wait_for_turn() {
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static __attribute__((noinline)) void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(threads[thread], 1);
}

const float *exchange(float value) {
    float *all = values[turn % 2];
    all[threadIdx.x] = value;
    return wait_for_turn(), all;
}

static void serve() {
    for (;; finished++) wait_for_turn(), kernel(parameter);
}

static __attribute__((noinline)) void create(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, serve, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

extern "C" int cuLaunchKernel(void (*function)(void *), unsigned x, unsigned y, unsigned z,
                              unsigned count, unsigned count_y, unsigned count_z, unsigned shared,
                              void *, void **parameters, void **) {
    if (!x || !y || z * count_y * count_z != 1 || shared || count % 32 || count > MOST_THREADS)
        return INVALID_VALUE;
    while (created < count) create(created++);
    kernel = function, parameter = *parameters, gridDim = {x, y}, blockDim = {count, 1};
    for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) {
            for (finished = 0; !finished; turn++)
                for (unsigned i = 0; i < count; i++) resume(blockIdx.x % 2 ? count - 1 - i : i);
            if (finished != count) return created = 0, BARRIER_MISSED;
        }
    return 0;
}
