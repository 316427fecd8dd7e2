// A pretend GPU: its memory is the host's, and its kernels do nothing.
// These are the calls whose results ONNX Runtime reads. build.py makes all others report success.
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAJOR = 8, MULTIPROCESSORS = 108, WARP = 32, BLOCK = 1024, SHARED_BYTES = 48 << 10 };
static const size_t MEMORY = 16UL << 30;
static enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;

// Appends "event bytes" to the file that CUDA_STAND_INS_TRACE names at this moment.
static cudaError_t record(const char *event, size_t bytes) {
  const char *path = getenv("CUDA_STAND_INS_TRACE");
  FILE *file = path ? fopen(path, "a") : NULL;
  if (file) {
    fprintf(file, "%s %zu\n", event, bytes);
    fclose(file);
  }
  return cudaSuccess;
}

// Returns success, after storing a result.
#define GIVE(target, value) return *(target) = (value), cudaSuccess

// For build.py's constructors of streams, events, handles and descriptors, which need only differ.
int new_handle(void **handle) { GIVE(handle, malloc(1)); }
const char *error_text(void) { return "an error of the CUDA stand-ins"; }

// The device.

int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { GIVE(count, 1); }
cudaError_t cudaGetDeviceCount(int *count) { GIVE(count, 1); }
cudaError_t cudaGetDevice(int *index) { GIVE(index, 0); }
cudaError_t cudaRuntimeGetVersion(int *version) { GIVE(version, CUDART_VERSION); }
cudaError_t cudaDriverGetVersion(int *version) { GIVE(version, CUDART_VERSION); }
cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) { GIVE(unused, *total = MEMORY); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
  struct cudaDeviceProp pretended = {
      .name = "No GPU",
      .major = MAJOR,
      .totalGlobalMem = MEMORY,
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = WARP,
      .maxThreadsPerBlock = BLOCK,
      .maxThreadsPerMultiProcessor = 2 * BLOCK,
      .maxThreadsDim = {BLOCK, BLOCK, 64},
      .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
      .regsPerBlock = 1 << 16,
      .sharedMemPerBlock = SHARED_BYTES,
      .sharedMemPerBlockOptin = 3 * SHARED_BYTES,
      .sharedMemPerMultiprocessor = 3 * SHARED_BYTES,
  };
  GIVE(properties, pretended);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int index) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: GIVE(value, MAJOR);
    case cudaDevAttrComputeCapabilityMinor: GIVE(value, 0);
    case cudaDevAttrMultiProcessorCount: GIVE(value, MULTIPROCESSORS);
    case cudaDevAttrWarpSize: GIVE(value, WARP);
    default: GIVE(value, BLOCK);
  }
}

// Memory. It starts as zeros, so that results which no kernel wrote are the same on every run.

static cudaError_t allocate(const char *event, void **memory, size_t bytes) {
  enum { ALIGNMENT = 256 };
  char *block = calloc(bytes + ALIGNMENT, 1);
  if (!block) return cudaErrorMemoryAllocation;
  *memory = block + ALIGNMENT - (size_t)block % ALIGNMENT;
  ((void **)*memory)[-1] = block;
  return record(event, bytes);
}

cudaError_t cudaMalloc(void **memory, size_t bytes) { return allocate("allocate", memory, bytes); }
cudaError_t cudaMallocHost(void **memory, size_t bytes) { return allocate("pin", memory, bytes); }
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags) {
  return cudaMallocHost(memory, bytes);
}

cudaError_t cudaFree(void *memory) {
  if (memory) free(((void **)memory)[-1]);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void *memory) { return cudaFree(memory); }

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  memmove(to, from, bytes);
  switch (kind) {
    case cudaMemcpyHostToDevice: return record("upload", bytes);
    case cudaMemcpyDeviceToHost: return record("download", bytes);
    case cudaMemcpyDeviceToDevice: return record("copy", bytes);
    default: return record("other_copy", bytes);
  }
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemset(void *memory, int byte, size_t bytes) {
  memset(memory, byte, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemsetAsync(void *memory, int byte, size_t bytes, cudaStream_t stream) {
  return cudaMemset(memory, byte, bytes);
}

// Kernels. The compiler's own entry points have no public header; their arguments are not read.

void *__cudaRegisterFatBinary(void) { return calloc(1, sizeof(void *)); }
int __cudaGetKernel(const void **kernel, const void *function) { GIVE(kernel, function); }
int __cudaLaunchKernel(void) { return record("launch", 0); }
cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
  return record("launch", 0);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *function, int threads, size_t shared, unsigned flags) {
  GIVE(blocks, 1);
}

// CUDA graphs.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  capture = cudaStreamCaptureStatusActive;
  return record("capture", 0);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  capture = cudaStreamCaptureStatusNone;
  return new_handle((void **)graph);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  GIVE(status, capture);
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph,
                                 unsigned long long flags) {
  return new_handle((void **)ready);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  return record("replay", 0);
}

// TensorRT and cuDNN, whose headers are not needed for so little.

int getInferLibVersion(void) { return 101400; }
size_t cudnnGetVersion(void) { return 92400; }
size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }
int cudnnBackendCreateDescriptor(int type, void **descriptor) { return new_handle(descriptor); }
int cudnnGetReductionWorkspaceSize(void *handle, void *op, void *x, void *y, size_t *bytes) {
  GIVE(bytes, 0);
}
int cudnnGetReductionIndicesSize(void *handle, void *op, void *x, void *y, size_t *bytes) {
  GIVE(bytes, 0);
}
