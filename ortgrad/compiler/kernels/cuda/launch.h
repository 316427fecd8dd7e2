// Queueing a kernel from the host. The helpers are the driver's cuLaunchKernel, and then the device
// functions that the including file's `enum Helpers` names, in lower case.
#pragma once
#include "kernel.h"

typedef int LaunchKernel(void *kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                         unsigned shared_bytes, void *stream, void **parameters, void **extra);

// Each kernel takes one structure. A grid without blocks is no work.
static const char *launch(Call *call, int kernel, int64_t across, int64_t down, int threads,
                          void *parameter) {
    if (!across || !down) return NULL;
    REQUIRE(across <= INT32_MAX && down <= 65535, "a tensor is too large for a CUDA kernel");
    LaunchKernel *queue = call->helpers[0];
    REQUIRE(!queue(call->helpers[1 + kernel], across, down, 1, threads, 1, 1, 0, call->stream,
                   &parameter, NULL),
            "a CUDA kernel could not be launched");
    return NULL;
}
