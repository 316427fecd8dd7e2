// Two pretend GPUs. Their memory is the host's and their kernels do nothing, but they refuse what
// the driver refuses. Only calls that have a result or a rule are written: build.py adds the rest.
#pragma once
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 2, HOST = -1, MOST_THREADS = 1024, MOST_BLOCKS_YZ = 65535 };
#define DEVICE_BYTES (80UL << 30)

// Returns success, after storing a result.
#define GIVE(target, value) return *(target) = (value), cudaSuccess
// Returns a failure.
#define TRY(call) for (cudaError_t error = (call); error;) return error

// Opaque in CUDA's headers.
struct CUstream_st { int device; };

// device.c
extern _Thread_local int current_device;
cudaError_t record(const char *kind, const char *name, size_t bytes, int device, cudaStream_t);
cudaError_t fail(cudaError_t error, const char *name, const char *reason);
const char *error_text(unsigned error);

// streams.c. The driver's stand-ins are called from several threads, and share one lock.
void lock(void);
void unlock(int *unused);
#define LOCKED __attribute__((cleanup(unlock))) int locked = (lock(), 0)
int device_of(cudaStream_t stream);
cudaError_t check_no_fault(void);
cudaError_t check_not_capturing(const char *name);
cudaError_t check_stream(const char *name, cudaStream_t stream);
cudaError_t launch(const char *kind, const char *name, cudaStream_t stream);
cudaError_t copy_on(cudaStream_t stream, void *to, const void *from, size_t bytes, bool from_host);

// large_tensors.c
cudaError_t check_sizes(const char *name, dim3 grid, dim3 block, void **arguments);

// memory.c
int owner(const void *memory, size_t bytes);
bool is_pinned(const void *memory, size_t bytes);

// races.c. A `Clock` tells how much of each stream's work has finished at some point.
enum { MOST_WATCHED_STREAMS = 32 };
typedef struct { unsigned ticks[MOST_WATCHED_STREAMS]; } Clock;
Clock clock_of(cudaStream_t stream);
Clock clock_of_device(void);
void stream_waits(cudaStream_t stream, Clock until);
void host_waits(Clock until);
void note_kernel(cudaStream_t stream);
void note_copy(cudaStream_t stream, void *to, const void *from, size_t bytes);
void note_host_function(cudaStream_t stream);
