// Launches that a GPU accepts, but in which the runtime's kernels compute something wrong. The
// kernels are known by their mangled names, and their parameters are those of 1.26 and 1.32.
#include <limits.h>
#include <stdint.h>

#include "pretend.h"

// These have a thread for each element, in a grid that is sized in float32: Resize's before 1.32.
// The number says which parameter counts the elements.
static const struct { const char *name; int count; } ROUNDING_GRIDS[] = {
    {"15TransposeKernelI", 5},      {"13_GatherKernelI", 8},
    {"10_PadKernelI", 10},          {"_PadNCHWInputWithPadding", 11},
    {"11TriluKernelI", 3},          {"5_ClipI", 6},
    {"13_ShrinkKernelI", 4},        {"15_CompressKernelI", 8},
    {"11_OneHotImplI", 7},          {"_OneHotWithZeroOffValue", 5},
    {"19_InstanceNormKernelI", 10}, {"_ScatterNDKernel", 1},
    {"_BidirectionalDataKernel", 8}, {"_ReverseBySequenceKernel", 7},
    {"_ResizeNearestKernelI", 5},   {"_ResizeNearestKernel2D", 8},
    {"_ResizeNearestKernel3D", 11}, {"_ResizeBilinearKernel", 8},
    {"_ResizeBiCubicKernel", 8},    {"_ResizeTrilinearKernel", 11},
};

#define ARGUMENT(type, index) (*(type *)arguments[index])

// How many elements a gather or a scatter must reach, at least. A divisor starts with its value.
static int64_t elements_reached(const char *name, void **arguments) {
  if (strstr(name, "13_GatherKernelI"))
    return ARGUMENT(int64_t, 0) * (ARGUMENT(int, 8) / ARGUMENT(int, 2));
  if (!strstr(name, "_GatherScatterElementsKernel")) return 0;
  int64_t length = ARGUMENT(int64_t, 3), stride = ARGUMENT(int64_t, 4);
  if (!strstr(name, "OffsetCalculatorFor2DILb0")) return length * stride;
  return length * (ARGUMENT(int, 7) / ARGUMENT(int, 5));  // along rows, by their number
}

cudaError_t check_sizes(const char *name, dim3 grid, dim3 block, void **arguments) {
  if (!strstr(name, "onnxruntime")) return cudaSuccess;
  int64_t threads = (int64_t)grid.x * block.x;
  bool overflows = elements_reached(name, arguments) > INT_MAX + 1L;
  // A thread takes four elements, and the last parameter counts them: in an int, or wider.
  if (strstr(name, "aryElementWise") && name[strlen(name) - 1] == 'i')
    overflows |= 4 * threads > INT_MAX + 1L;
  for (size_t i = 0; i < sizeof ROUNDING_GRIDS / sizeof *ROUNDING_GRIDS; i++) {
    if (!strstr(name, ROUNDING_GRIDS[i].name)) continue;
    unsigned count = ARGUMENT(unsigned, ROUNDING_GRIDS[i].count);  // or the low half of a size_t
    if (threads < count) return fail(cudaErrorInvalidValue, name, "skips its last elements");
    overflows |= count > INT_MAX || threads > INT_MAX + 1L;
  }
  if (overflows) return fail(cudaErrorInvalidValue, name, "overflows its 32-bit offsets");
  return cudaSuccess;
}
