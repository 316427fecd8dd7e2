// cuBLAS, cuDNN and TensorRT, whose headers are not needed for so little.
#include <limits.h>
#include <stdio.h>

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

// The graph API. Every graph has one engine, with no options. tests/cuda/test_plans.py gives the
// graphs of native kernels to the real cuDNN, and tests/compiler/emulation computes them.

enum {
  CUDNN_TYPE_INT64 = 3,
  CUDNN_ATTR_ENGINEHEUR_RESULTS = 202,
  CUDNN_ATTR_ENGINECFG_ENGINE = 300,
  CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED = 304,
  CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE = 402,
  CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION = 405,
  CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT = 802,
  CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS = 1001,
  CUDNN_ATTR_ENGINE_GLOBAL_INDEX = 1301,
};

int cudnnBackendCreateDescriptor(int type, Handle **descriptor) { return new_handle(descriptor); }
int cudnnBackendDestroyDescriptor(Handle *descriptor) { return free(descriptor), 0; }

int cudnnBackendGetAttribute(void *descriptor, int name, int type, long most, long *count,
                             void *values) {
  static const char JSON[] = "{}";
  if (name == CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION) {
    if (values) memcpy(values, JSON, sizeof JSON);
    GIVE(count, sizeof JSON);
  }
  bool counts_engines = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  bool known = counts_engines || name == CUDNN_ATTR_ENGINEHEUR_RESULTS ||
               name == CUDNN_ATTR_ENGINECFG_ENGINE || name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX ||
               name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE;
  if (count) *count = known;
  if (values && known && type == CUDNN_TYPE_INT64) *(long *)values = counts_engines;
  if (values && name == CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED) *(int *)values = 0;
  return 0;
}

int cudnnBackendSetAttribute(void *descriptor, int name, int type, long count, void **values) {
  for (long i = 0; name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS && i < count; i++)
    if (!values[i]) return refuse(CUDNN_BAD_PARAM, __func__, "of a tensor without an address");
  return 0;
}

void cudnnGetLastErrorString(char *message, size_t size) {
  snprintf(message, size, "%s", error_text(CUDNN_BAD_PARAM));
}

int cuCtxGetDevice(int *device) { GIVE(device, current_device); }
int cuStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return cudaStreamIsCapturing(stream, status);
}
