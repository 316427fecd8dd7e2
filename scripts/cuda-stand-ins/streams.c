// Streams, events and CUDA graphs. All work is done at once, and races.c tells if a wait is missing.
#define _GNU_SOURCE
#include <pthread.h>
#include <unistd.h>

#include "pretend.h"

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
void lock(void) { pthread_mutex_lock(&mutex); }
void unlock(int *unused) { pthread_mutex_unlock(&mutex); }

struct CUevent_st { int device; bool captured; Clock clock; };

// A graph keeps its copies, since they alone have an effect.
struct CUgraph_st {
  size_t count;
  struct copy {
    void *to;
    const void *from;
    size_t bytes;
    void *original;  // what a source on the host held
  } *copies;
};

static struct {
  cudaStream_t stream;  // NULL between captures
  pthread_t thread;
  enum cudaStreamCaptureMode mode;
  cudaGraph_t graph;
  bool broken;
} capture;

static bool is_default(cudaStream_t stream) {
  return (size_t)stream <= (size_t)cudaStreamPerThread;
}
static bool is_captured(cudaStream_t stream) { return stream && stream == capture.stream; }
static bool capturing_here(void) {
  return capture.stream && pthread_equal(capture.thread, pthread_self());
}
int device_of(cudaStream_t stream) { return is_default(stream) ? current_device : stream->device; }

static cudaError_t break_capture(cudaError_t error, const char *name, const char *reason) {
  capture.broken = true;
  return fail(error, name, reason);
}

// A test sets this to make a kernel fault. As on a GPU, the launch succeeds and later calls fail.
int stand_in_launches_until_fault = -1;

cudaError_t check_no_fault(void) {
  if (stand_in_launches_until_fault) return cudaSuccess;
  return fail(cudaErrorIllegalAddress, "an illegal memory access", "was encountered");
}

// For calls that allocate or wait. A global capture forbids them to every thread.
cudaError_t check_not_capturing(const char *name) {
  LOCKED;
  if (!capturing_here() && !(capture.stream && capture.mode == cudaStreamCaptureModeGlobal))
    return cudaSuccess;
  return break_capture(cudaErrorStreamCaptureUnsupported, name, "during a capture");
}

// The driver may let this pass, and then the work is missing from every replay.
cudaError_t check_stream(const char *name, cudaStream_t stream) {
  LOCKED;
  TRY(check_no_fault());
  if (!capturing_here() || is_captured(stream)) return cudaSuccess;
  return break_capture(cudaErrorStreamCaptureImplicit, name, "is not on the captured stream");
}

cudaError_t launch(const char *kind, const char *name, cudaStream_t stream) {
  if (device_of(stream) != current_device)
    return fail(cudaErrorInvalidResourceHandle, name, "on a stream of another device");
  TRY(check_stream(name, stream));
  LOCKED;
  if (stand_in_launches_until_fault > 0) stand_in_launches_until_fault--;
  if (!is_captured(stream)) note_kernel(stream);
  return record(kind, name, 0, current_device, stream);
}

cudaError_t copy_on(cudaStream_t stream, void *to, const void *from, size_t bytes, bool from_host) {
  LOCKED;
  if (!is_captured(stream)) {
    memmove(to, from, bytes);
    return note_copy(stream, to, from, bytes), cudaSuccess;
  }
  if (owner(to, bytes) == HOST)  // the driver allows it, and the host goes on with an old value
    return break_capture(cudaErrorStreamCaptureUnsupported, "A download", "during a capture");
  cudaGraph_t graph = capture.graph;
  void *original = from_host ? memcpy(malloc(bytes), from, bytes) : NULL;
  graph->copies = realloc(graph->copies, (graph->count + 1) * sizeof *graph->copies);
  GIVE(&graph->copies[graph->count++], ((struct copy){to, from, bytes, original}));
}

// Streams.

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  *stream = malloc(sizeof **stream);
  GIVE(&(*stream)->device, current_device);
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return cudaStreamCreate(stream);
}

static cudaError_t wait_for(const char *name, int device, cudaStream_t stream, Clock until) {
  TRY(check_not_capturing(name));
  TRY(check_no_fault());
  host_waits(until);
  return record("wait", name, 0, device, stream);
}
cudaError_t cudaDeviceSynchronize(void) {
  return wait_for(__func__, current_device, NULL, clock_of_device());
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait_for(__func__, device_of(stream), stream, clock_of(stream));
}
cudaError_t cudaStreamQuery(cudaStream_t stream) { return check_not_capturing(__func__); }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
  if (!is_captured(stream)) note_host_function(stream), function(argument);
  return cudaSuccess;
}

// Events.

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  *event = calloc(1, sizeof **event);
  GIVE(&(*event)->device, current_device);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->device != device_of(stream))
    return fail(cudaErrorInvalidResourceHandle, __func__, "on a stream of another device");
  event->clock = clock_of(stream);
  record("event", __func__, 0, event->device, stream);
  GIVE(&event->captured, is_captured(stream));
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->captured)
    return break_capture(cudaErrorCapturedEvent, "A wait", "for a captured event");
  return check_not_capturing(__func__);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  TRY(cudaEventQuery(event));
  return wait_for(__func__, event->device, NULL, event->clock);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (is_captured(stream) && !event->captured)
    return break_capture(cudaErrorStreamCaptureIsolation, __func__, "for work outside the capture");
  stream_waits(stream, event->clock);
  return record("stream_wait", __func__, 0, device_of(stream), stream);
}

// CUDA graphs.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  LOCKED;
  if (is_default(stream) || capture.stream)
    return fail(cudaErrorIllegalState, __func__, "on the default stream, or during a capture");
  capture.stream = stream, capture.thread = pthread_self(), capture.mode = mode;
  capture.graph = calloc(1, sizeof *capture.graph), capture.broken = false;
  return record("capture", __func__, 0, stream->device, stream);
}

// A test sets this to give other threads the time to break a capture.
int stand_in_capture_microseconds;

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  usleep(stand_in_capture_microseconds);
  LOCKED;
  if (!is_captured(stream)) return fail(cudaErrorIllegalState, __func__, "without a capture");
  capture.stream = NULL;
  *graph = capture.broken ? NULL : capture.graph;
  if (!*graph) return fail(cudaErrorStreamCaptureInvalidated, __func__, "after a forbidden call");
  return record("end_capture", __func__, 0, stream->device, stream);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  GIVE(status, is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph,
                                 unsigned long long flags) {
  GIVE(ready, (cudaGraphExec_t)graph);
}

// A GPU would go on with whatever lies at the recorded addresses. Here that is a failure.
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  cudaGraph_t graph = (cudaGraph_t)ready;
  for (struct copy *c = graph->copies; c < graph->copies + graph->count; c++) {
    if (owner(c->to, c->bytes) == HOST || (!c->original && owner(c->from, c->bytes) == HOST))
      return fail(cudaErrorIllegalAddress, __func__, "copies memory that has been freed");
    if (c->original && memcmp(c->original, c->from, c->bytes))
      return fail(cudaErrorIllegalAddress, __func__, "uploads host memory that has been reused");
    memmove(c->to, c->from, c->bytes);
  }
  return launch("replay", __func__, stream);
}
