// As much of CUDA's driver and runtime as cuDNN and its frontend need to plan. Nothing can be run.
#include <driver_types.h>
#include <string.h>

int architecture;  // of the card in question. The frontend asks the runtime, whatever it is told

int cudaGetDevice(int *device) { return *device = 0; }
const char *cudaGetErrorString(int error) { return "there is no device"; }
int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){.major = architecture / 10, .minor = architecture % 10};
  return cudaSuccess;
}

int cuDriverGetVersion(int *version) { return *version = 13000, cudaSuccess; }
int cuGetExportTable(void) { return cudaErrorNotSupported; }
static int no_device(void) { return cudaErrorNoDevice; }

// The runtime that is linked into cuDNN finds the driver's functions by this.
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *found) {
  *function = !strcmp(name, "cuGetProcAddress")     ? (void *)cuGetProcAddress_v2
              : !strcmp(name, "cuDriverGetVersion") ? (void *)cuDriverGetVersion
                                                    : (void *)no_device;
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// A plan loads what it has compiled.
int cuLibraryLoadData(void **library) { return *library = &architecture, cudaSuccess; }
int cuLibraryGetKernel(void **kernel) { return *kernel = &architecture, cudaSuccess; }

// cuDNN does not load without these.
#define IDLE(name) int cu##name(void) { return cudaSuccess; }
IDLE(Init) IDLE(DeviceGet) IDLE(DeviceGetCount) IDLE(GetErrorName) IDLE(GetErrorString)
IDLE(CtxGetCurrent) IDLE(CtxGetLimit) IDLE(CtxPopCurrent) IDLE(CtxPushCurrent) IDLE(StreamGetCtx)
IDLE(KernelGetAttribute) IDLE(KernelSetAttribute) IDLE(OccupancyMaxPotentialClusterSize)
IDLE(LaunchKernel) IDLE(LaunchKernelEx) IDLE(LaunchCooperativeKernel)
IDLE(LibraryLoadFromFile) IDLE(LibraryUnload)
IDLE(LinkCreate) IDLE(LinkAddData) IDLE(LinkComplete) IDLE(LinkDestroy)
