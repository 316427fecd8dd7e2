// The devices, the trace, errors, and kernel launches.
#include <elf.h>
#include <stdio.h>

#include "pretend.h"

enum { MAJOR = 8, MULTIPROCESSORS = 108, WARP = 32, SHARED_BYTES = 48 << 10 };
#define NAME "No GPU"

_Thread_local int current_device;
static _Thread_local bool has_context;

// Appends a line to the file that CUDA_STAND_INS_TRACE names at this moment.
cudaError_t record(const char *kind, const char *name, size_t bytes, int device,
                   cudaStream_t stream) {
  const char *path = getenv("CUDA_STAND_INS_TRACE");
  FILE *file = path ? fopen(path, "a") : NULL;
  if (file) {
    fprintf(file, "%s %zu %d %zu %.300s\n", kind, bytes, device, (size_t)stream, name);
    fclose(file);
  }
  return cudaSuccess;
}

// Errors. The runtime ignores some, so they are also printed and counted.

enum { MOST_ERRORS = 4000 };  // cuDNN's too
int stand_in_faults;
static _Thread_local cudaError_t last_error;
static char reasons[MOST_ERRORS][300];  // the latest for each code

cudaError_t fail(cudaError_t error, const char *name, const char *reason) {
  snprintf(reasons[error], sizeof *reasons, "%.150s %s", name, reason);
  fprintf(stderr, "CUDA stand-ins: %s\n", reasons[error]);
  record("fault", reasons[error], 0, current_device, NULL);
  stand_in_faults++;
  return last_error = error;
}

const char *error_text(unsigned error) {
  return error < MOST_ERRORS && *reasons[error] ? reasons[error] : "an error on the stand-ins";
}
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// The devices.

int cuInit(unsigned flags) { return 0; }
int cuCtxGetCurrent(void **context) { GIVE(context, has_context ? &current_device : NULL); }
int cuDeviceGetCount(int *count) { GIVE(count, DEVICES); }
int cuDeviceGet(int *device, int index) { GIVE(device, index); }
int cuDeviceGetName(char *name, int bytes, int device) { return snprintf(name, bytes, NAME), 0; }
cudaError_t cudaGetDeviceCount(int *count) { GIVE(count, DEVICES); }
cudaError_t cudaGetDevice(int *index) { GIVE(index, current_device); }
cudaError_t cudaRuntimeGetVersion(int *version) { GIVE(version, CUDART_VERSION); }
cudaError_t cudaDriverGetVersion(int *version) { GIVE(version, CUDART_VERSION); }

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= DEVICES) return fail(cudaErrorInvalidDevice, __func__, "of no device");
  current_device = index, has_context = true;
  return record("set_device", __func__, 0, index, NULL);  // which makes a context there
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
  struct cudaDeviceProp pretended = {
      .name = NAME,
      .major = MAJOR,
      .totalGlobalMem = DEVICE_BYTES,
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = WARP,
      .maxThreadsPerBlock = MOST_THREADS,
      .maxThreadsPerMultiProcessor = 2 * MOST_THREADS,
      .maxThreadsDim = {MOST_THREADS, MOST_THREADS, 64},
      .maxGridSize = {0x7fffffff, MOST_BLOCKS_YZ, MOST_BLOCKS_YZ},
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
    case cudaDevAttrMaxGridDimX: GIVE(value, 0x7fffffff);
    case cudaDevAttrMaxSharedMemoryPerBlock: GIVE(value, SHARED_BYTES);
    default: GIVE(value, MOST_THREADS);
  }
}

// Kernels. The compiler's own entry points have no public header.

enum { MOST_KERNELS = 1 << 17 };
static struct kernel { const void *function; const char *name; } kernels[MOST_KERNELS];
static _Thread_local cudaLaunchConfig_t pushed;

static struct kernel *find_kernel(const void *function) {
  size_t i = (size_t)function / 16 % MOST_KERNELS;
  while (kernels[i].function && kernels[i].function != function) i = (i + 1) % MOST_KERNELS;
  return &kernels[i];
}

void *__cudaRegisterFatBinary(void) { return calloc(1, sizeof(void *)); }
void __cudaRegisterFunction(void *binary, const void *function, char *unused, const char *name) {
  *find_kernel(function) = (struct kernel){function, name};
}
int __cudaGetKernel(const void **kernel, const void *function) { GIVE(kernel, function); }

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  GIVE(&pushed, ((cudaLaunchConfig_t){grid, block, shared, stream}));
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes;
  GIVE(stream, pushed.stream);
}

static bool within(dim3 size, unsigned x, unsigned y, unsigned z) {
  return size.x && size.y && size.z && size.x <= x && size.y <= y && size.z <= z;
}

static cudaError_t launch_grid(const void *function, dim3 grid, dim3 block, size_t shared,
                               cudaStream_t stream) {
  const char *name = find_kernel(function)->name ?: "a kernel";
  if (!within(grid, 0x7fffffff, MOST_BLOCKS_YZ, MOST_BLOCKS_YZ) ||
      !within(block, MOST_THREADS, MOST_THREADS, 64) ||
      block.x * block.y * block.z > MOST_THREADS || shared > 3 * SHARED_BYTES) {
    char reason[140];
    snprintf(reason, sizeof reason,
             "has a bad grid: %ux%ux%u blocks of %ux%ux%u, sharing %zu bytes", grid.x, grid.y,
             grid.z, block.x, block.y, block.z, shared);
    return fail(cudaErrorInvalidConfiguration, name, reason);
  }
  return launch("launch", name, stream);
}

bool stand_in_lacks_code;  // a test sets it, for a card that the wheel was not built for

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
  TRY(check_sizes(find_kernel(function)->name ?: "", grid, block, arguments));
  if (!stand_in_lacks_code) return launch_grid(function, grid, block, shared, stream);
  return fail(cudaErrorNoKernelImageForDevice, "no kernel image",
              "is available for execution on the device");
}
__typeof__(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));
__typeof__(cudaLaunchKernel) cudaLaunchCooperativeKernel __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *function, void **args) {
  return cudaLaunchKernel(function, how->gridDim, how->blockDim, args, how->dynamicSmemBytes,
                          how->stream);
}

// CUB chooses its kernels by this.
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *function) {
  *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = MOST_THREADS};
  GIVE(&found->ptxVersion, found->binaryVersion = 10 * MAJOR);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *function, int threads, size_t shared, unsigned flags) {
  GIVE(blocks, 1);
}

// The driver's calls for code that NVRTC has compiled.

int cuLibraryLoadData(const void **library, const char *code, ...) {
  if (memcmp(code, "\177ELF", 4)) return fail(cudaErrorInvalidKernelImage, __func__, "of no cubin");
  GIVE(library, code);
}

int cuLibraryGetKernel(void **kernel, const char *library, const char *name) {
  const Elf64_Ehdr *file = (const Elf64_Ehdr *)library;
  const Elf64_Shdr *sections = (const Elf64_Shdr *)(library + file->e_shoff);
  const char *names = library + sections[file->e_shstrndx].sh_offset;
  for (int i = 0; i < file->e_shnum; i++) {
    const char *section = names + sections[i].sh_name;
    if (strncmp(section, ".text.", 6) || strcmp(section + 6, name)) continue;
    LOCKED;
    *kernel = malloc(16);
    GIVE(find_kernel(*kernel), ((struct kernel){*kernel, strdup(name)}));
  }
  return fail(cudaErrorSymbolNotFound, __func__, "of a kernel that the code lacks");
}

bool stand_in_provider_has_no_stream;  // as with an external allocator

int cuLaunchKernel(void *kernel, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared, cudaStream_t stream,
                   void **arguments, void **extra) {
  if (!find_kernel(kernel)->name) return fail(cudaErrorInvalidValue, __func__, "of no kernel");
  if (!stream && !stand_in_provider_has_no_stream)
    return fail(cudaErrorInvalidValue, __func__, "off the provider's stream");
  dim3 grid = {x, y, z}, block = {threads_x, threads_y, threads_z};
  return launch_grid(kernel, grid, block, shared, stream);
}

// NVRTC asks for the driver's cache, and does without.
int cuGetExportTable(const void **table, const void *which) { return cudaErrorNotSupported; }
