// The stand-ins' convolutions, made to compute, and the little else that they need.
#define COMPUTES
#include "convolutions.c"

int library_call(const char *name, Handle *handle) { return 0; }
int refuse(int status, const char *name, const char *reason) { return status; }
int cudnnSetConvolutionMathType(Handle *convolution, int type) { return 0; }

int cudnnSetTensorNdDescriptor(Handle *x, int type, int rank, const int *sizes,
                               const int *strides) {
  cudnnSetFilterNdDescriptor(x, type, 0, rank, sizes);
  for (int axis = 0; axis < rank; axis++)
    if (strides[axis] != volume(x, axis + 1)) return BAD_PARAM;
  return 0;
}

#define KIND(name)                                                                       \
  int cudnnCreate##name##Descriptor(Handle **h) { return !(*h = calloc(1, sizeof **h)); } \
  int cudnnDestroy##name##Descriptor(Handle *h) { return free(h), 0; }
KIND(Tensor)
KIND(Filter)
KIND(Convolution)
