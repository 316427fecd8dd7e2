// Allocations and copies. Memory starts as zeros, so that results which no kernel wrote are the
// same on every run.
#include "pretend.h"

enum { ALIGNMENT = 256 };

static struct block {
  char *start, *allocated;
  size_t bytes;
  int device;  // HOST for pinned memory
  struct block *next;
} *blocks;

static struct block *find_block(const char *memory, size_t bytes) {
  LOCKED;
  for (struct block *b = blocks; b; b = b->next)
    if (b->start <= memory && memory + bytes <= b->start + b->bytes) return b;
  return NULL;
}

// The device that holds all of these bytes, or HOST.
int owner(const void *memory, size_t bytes) {
  LOCKED;
  struct block *block = find_block(memory, bytes);
  return block ? block->device : HOST;
}

bool is_pinned(const void *memory, size_t bytes) {
  LOCKED;
  struct block *block = find_block(memory, bytes);
  return block && block->device == HOST;
}

size_t stand_in_most_pinned_bytes = -1;  // of one block

static size_t unused_bytes(int device) {
  LOCKED;
  size_t bytes = DEVICE_BYTES;
  for (struct block *b = blocks; b; b = b->next) bytes -= b->device == device ? b->bytes : 0;
  return bytes;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
  *total = DEVICE_BYTES;
  GIVE(unused, unused_bytes(current_device));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *memory) {
  LOCKED;
  struct block *block = find_block(memory, 1);
  *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  if (!block) return cudaSuccess;
  found->type = block->device == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  GIVE(&found->device, block->device == HOST ? current_device : block->device);
}

static cudaError_t allocate(const char *name, void **memory, size_t bytes, int device) {
  LOCKED;
  TRY(check_not_capturing(name));
  TRY(check_no_fault());
  size_t room = device == HOST ? stand_in_most_pinned_bytes : unused_bytes(device);
  char *allocated = bytes <= room ? calloc(bytes + ALIGNMENT, 1) : NULL;
  if (!allocated) return cudaErrorMemoryAllocation;
  *memory = allocated + -(size_t)allocated % ALIGNMENT;
  struct block *block = malloc(sizeof *block);
  *block = (struct block){*memory, allocated, bytes, device, blocks};
  blocks = block;
  return record(device == HOST ? "pin" : "allocate", name, bytes, current_device, NULL);
}

static cudaError_t release(const char *name, void *memory) {
  LOCKED;
  if (!memory) return cudaSuccess;
  TRY(check_not_capturing(name));
  struct block **link = &blocks;
  while (*link && (*link)->start != memory) link = &(*link)->next;
  struct block *block = *link;
  if (!block) return fail(cudaErrorInvalidValue, name, "of memory that is not allocated");
  host_waits(clock_of_device());
  *link = block->next;
  bool pinned = block->device == HOST;
  record(pinned ? "unpin" : "free", name, block->bytes, pinned ? current_device : block->device, 0);
  free(block->allocated);
  free(block);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
  return allocate(__func__, memory, bytes, current_device);
}
cudaError_t cudaMallocHost(void **memory, size_t bytes) {
  return allocate(__func__, memory, bytes, HOST);
}
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags) {
  return allocate(__func__, memory, bytes, HOST);
}
cudaError_t cudaFree(void *memory) { return release(__func__, memory); }
cudaError_t cudaFreeHost(void *memory) { return release(__func__, memory); }

static cudaError_t copy(const char *name, void *to, const void *from, size_t bytes,
                        enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (!bytes) return cudaSuccess;
  bool reads_device = owner(from, bytes) != HOST, writes_device = owner(to, bytes) != HOST;
  enum cudaMemcpyKind actual = 2 * reads_device + writes_device;
  // A device addresses pinned memory too, and the runtime's Loop relies on that.
  if (kind == cudaMemcpyDeviceToDevice && writes_device && find_block(from, bytes)) kind = actual;
  if (kind != cudaMemcpyDefault && kind != actual)
    return fail(cudaErrorInvalidValue, name, "of memory that is not where the call says");
  TRY(check_stream(name, stream));
  const char *kinds[] = {"other_copy", "upload", "download", "copy"};
  record(kinds[actual], name, bytes, device_of(stream), stream);
  return copy_on(stream, to, from, bytes, !reads_device);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  TRY(copy(__func__, to, from, bytes, kind, NULL));
  // An upload of pageable memory, or a copy within a device, may still be under way.
  if (owner(to, bytes) == HOST || is_pinned(from, bytes)) host_waits(clock_of(NULL));
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return copy(__func__, to, from, bytes, kind, stream);
}

static cudaError_t fill(const char *name, void *memory, int byte, size_t bytes,
                        cudaStream_t stream) {
  if (!bytes) return cudaSuccess;
  if (!find_block(memory, bytes)) return fail(cudaErrorInvalidValue, name, "outside the device");
  TRY(check_stream(name, stream));
  memset(memory, byte, bytes);
  note_copy(stream, memory, NULL, bytes);
  return record("fill", name, bytes, device_of(stream), stream);
}

cudaError_t cudaMemset(void *memory, int byte, size_t bytes) {
  return fill(__func__, memory, byte, bytes, NULL);
}
cudaError_t cudaMemsetAsync(void *memory, int byte, size_t bytes, cudaStream_t stream) {
  return fill(__func__, memory, byte, bytes, stream);
}
