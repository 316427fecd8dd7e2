// cuBLAS, cuDNN and TensorRT, whose headers are not needed for so little.
#include <limits.h>

#include "handle.h"
#include "pretend.h"

enum { CUDNN_BAD_PARAM = 2000, CUDNN_NOT_SUPPORTED = 3000 };

int new_handle(Handle **handle) {
  *handle = calloc(1, sizeof **handle);
  GIVE(&(*handle)->device, current_device);
}

// For every function that computes.
int library_call(const char *name, Handle *handle) {
  if (handle->device != current_device)
    return fail(cudaErrorInvalidResourceHandle, name, "with a handle of another device");
  return launch("library_call", name, handle->stream);
}

int getInferLibVersion(void) { return 101400; }
int cublasSetStream_v2(Handle *handle, cudaStream_t stream) { GIVE(&handle->stream, stream); }
int cudnnSetStream(Handle *handle, cudaStream_t stream) { GIVE(&handle->stream, stream); }
int cudnnGetStream(Handle *handle, cudaStream_t *stream) { GIVE(stream, handle->stream); }
size_t cudnnGetVersion(void) { return 92400; }
size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }

// Tensors.

int refuse(int status, const char *name, const char *reason) {
  fail(status, name, reason);
  cudaGetLastError();  // which is for the runtime's errors only
  return status;
}

int cudnnSetTensorNdDescriptor(Handle *tensor, int type, int rank, const int *sizes, int *strides) {
  if (rank > MOST_AXES) return refuse(CUDNN_NOT_SUPPORTED, __func__, "with more than 8 axes");
  double elements = 1;
  for (int i = 0; i < rank; i++) {
    if (sizes[i] <= 0) return refuse(CUDNN_BAD_PARAM, __func__, "with an empty axis");
    elements *= tensor->sizes[i] = sizes[i];
  }
  if (elements > INT_MAX) return refuse(CUDNN_NOT_SUPPORTED, __func__, "with 2^31 elements");
  tensor->type = type;
  GIVE(&tensor->rank, rank);
}

int cudnnGetTensorNdDescriptor(Handle *tensor, int most, int *type, int *rank, int *sizes,
                               int *strides) {
  for (int i = most - 1, stride = 1; i >= 0; stride *= sizes[i--])
    sizes[i] = i < tensor->rank ? tensor->sizes[i] : 1, strides[i] = stride;
  GIVE(rank, tensor->rank ?: most);
}

// PyTorch avoids cuDNN above this size too.
int cudnnBatchNormalizationForwardInference(Handle *handle, int mode, void *a, void *b, Handle *x) {
  if (x->sizes[0] > MOST_BLOCKS_YZ)
    return refuse(CUDNN_NOT_SUPPORTED, __func__, "of more than 65,535 rows");
  return library_call(__func__, handle);
}

// Nothing needs a workspace, and each weight of a recurrent layer is one element.

int cudnnGetReductionWorkspaceSize(void *handle, void *op, void *x, void *y, size_t *bytes) {
  GIVE(bytes, 0);
}
int cudnnGetReductionIndicesSize(void *handle, void *op, void *x, void *y, size_t *bytes) {
  GIVE(bytes, 0);
}
int cudnnDropoutGetStatesSize(void *handle, size_t *bytes) { GIVE(bytes, 0); }
int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int mode, void *x, size_t *work,
                              size_t *reserve) {
  GIVE(work, *reserve = 0);
}
int cudnnGetRNNWeightParams(void *handle, void *rnn, int layer, size_t bytes, void *weights,
                            int gate, void *matrix, void **matrix_at, void *bias, void **bias_at) {
  GIVE(matrix_at, *bias_at = weights);
}

// The graph API, through which convolutions run. Every graph has one engine, with no options.

enum { INT64 = 3 };
enum {
  HEURISTIC_RESULTS = 202,
  CONFIGURED_ENGINE = 300,
  SHARED_MEMORY_USED = 304,
  WORKSPACE_SIZE = 402,
  ENGINE_COUNT = 802,
  ENGINE_INDEX = 1301,
};

int cudnnBackendCreateDescriptor(int type, Handle **descriptor) { return new_handle(descriptor); }

int cudnnBackendGetAttribute(void *descriptor, int name, int type, long most, long *count,
                             void *values) {
  bool known = name == HEURISTIC_RESULTS || name == CONFIGURED_ENGINE || name == WORKSPACE_SIZE ||
               name == ENGINE_COUNT || name == ENGINE_INDEX;
  if (count) *count = known;
  if (values && known && type == INT64) *(long *)values = name == ENGINE_COUNT;
  if (values && name == SHARED_MEMORY_USED) *(int *)values = 0;
  return 0;
}
