// Tells another thread that a run has come this far, by a byte in a pipe. On CUDA the work has only
// been queued, so that thread then waits for the event that is recorded here.
#include <errno.h>
#include <unistd.h>

#include "kernel.h"

// The inputs are not read: they only have to be complete first. The output is only for others to
// wait for in turn.
struct Arguments { int64_t pipe, event; };

typedef int EventRecord(void *event, void *stream);

EXPORT const char *send_signal(Call *call) {
    TRY(call->output(call, 0, FLOAT, SHAPE(1)));
    if (call->arguments->event) {
        EventRecord *record = call->helpers[0];
        REQUIRE(!record((void *)call->arguments->event, call->stream), "cudaEventRecord failed");
    }
    while (write(call->arguments->pipe, "", 1) != 1)
        REQUIRE(errno == EINTR, "the thread that waits for the gradients cannot be reached");
    return NULL;
}
