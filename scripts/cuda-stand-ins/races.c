// Finds work that could overlap on a GPU and must not, whichever order it happened to take here.
// Each stream has a vector clock, and the host has one for all of its threads.
//
// It is off until a test turns it on. What a kernel touches is not known, so the test also names
// the memory that every kernel is taken to write.
#include "pretend.h"

enum { MOST_REGIONS = 64, NAN_BYTE = 0xff };

static bool is_on;
static cudaStream_t streams[MOST_WATCHED_STREAMS];  // the first is the default stream
static int stream_count, region_count;
static Clock clocks[MOST_WATCHED_STREAMS], host;
static struct { char *start; size_t bytes; } regions[MOST_REGIONS];

// The accesses that the host does not know to have finished.
static struct access {
  char *start;
  size_t bytes;
  bool writes;
  int stream;
  unsigned tick;
  char *contents;  // for pinned memory: what an upload read, or what a download will deliver
  struct access *next;
} *unfinished;

static int index_of(cudaStream_t stream) {
  if ((size_t)stream <= (size_t)cudaStreamPerThread) return 0;
  for (int i = 1; i < stream_count; i++)
    if (streams[i] == stream) return i;
  if (stream_count == MOST_WATCHED_STREAMS) abort();
  streams[stream_count] = stream;
  return stream_count++;
}

static void join(Clock *clock, Clock other) {
  for (int i = 0; i < MOST_WATCHED_STREAMS; i++)
    if (clock->ticks[i] < other.ticks[i]) clock->ticks[i] = other.ticks[i];
}

static void finish(struct access *a) {
  if (!a->contents) return;
  if (a->writes) memcpy(a->start, a->contents, a->bytes);
  else if (memcmp(a->start, a->contents, a->bytes))
    fail(cudaErrorIllegalState, "A race:", "pinned memory changed during its upload");
  free(a->contents);
  a->contents = NULL;
}

Clock clock_of(cudaStream_t stream) {
  LOCKED;
  return is_on ? clocks[index_of(stream)] : host;
}

Clock clock_of_device(void) {
  LOCKED;
  Clock all = host;
  for (int i = 0; i < stream_count; i++) join(&all, clocks[i]);
  return all;
}

void stream_waits(cudaStream_t stream, Clock until) {
  LOCKED;
  if (is_on) join(&clocks[index_of(stream)], until);
}

void host_waits(Clock until) {
  LOCKED;
  join(&host, until);
  for (struct access **link = &unfinished, *a; (a = *link);) {
    if (a->tick > host.ticks[a->stream]) link = &a->next;
    else finish(a), *link = a->next, free(a);
  }
}

// Starts a piece of work, which follows all that the host has waited for.
static int advance(cudaStream_t stream) {
  int i = index_of(stream);
  join(&clocks[i], host);
  clocks[i].ticks[i]++;
  return i;
}

static struct access *touch(int stream, char *start, size_t bytes, bool writes) {
  struct access *same = NULL;
  for (struct access *a = unfinished; a; a = a->next) {
    if (a->start >= start + bytes || start >= a->start + a->bytes) continue;
    if ((writes || a->writes) && a->tick > clocks[stream].ticks[a->stream])
      fail(cudaErrorIllegalState, "A race:", "two streams use the same memory in no fixed order");
    if (a->stream == stream && a->start == start && a->bytes == bytes && a->writes == writes)
      same = a->contents ? same : a;
  }
  if (!same) {
    *(same = malloc(sizeof *same)) = (struct access){start, bytes, writes, stream, .next = unfinished};
    unfinished = same;
  }
  same->tick = clocks[stream].ticks[stream];
  return same;
}

void note_kernel(cudaStream_t stream) {
  LOCKED;
  if (!is_on) return;
  int i = advance(stream);
  for (int r = 0; r < region_count; r++) touch(i, regions[r].start, regions[r].bytes, true);
}

static void note_end(int stream, char *start, size_t bytes, bool writes) {
  if (owner(start, bytes) != HOST) touch(stream, start, bytes, writes);
  if (!is_pinned(start, bytes)) return;  // a copy is done with pageable memory when it returns
  touch(stream, start, bytes, writes)->contents = memcpy(malloc(bytes), start, bytes);
  if (writes) memset(start, NAN_BYTE, bytes);  // for whoever reads it too early
}

// After the bytes have been moved. A fill has no source.
void note_copy(cudaStream_t stream, void *to, const void *from, size_t bytes) {
  LOCKED;
  if (!is_on) return;
  int i = advance(stream);
  if (from) note_end(i, (char *)from, bytes, false);
  note_end(i, to, bytes, true);
}

// It runs after the stream's copies, and the runtime frees their pinned memory in one.
void note_host_function(cudaStream_t stream) {
  LOCKED;
  for (struct access *a = unfinished; a; a = a->next)
    if (a->stream == index_of(stream)) finish(a);
}

// For tests.

void stand_in_find_races(bool on) {
  LOCKED;
  host_waits(clock_of_device());
  is_on = on, stream_count = 1, region_count = 0;
}

void stand_in_kernels_write(char *start, size_t bytes) {
  LOCKED;
  if (region_count == MOST_REGIONS) abort();
  regions[region_count].start = start, regions[region_count++].bytes = bytes;
}

int stand_in_unfinished_accesses(void) {
  LOCKED;
  int count = 0;
  for (struct access *a = unfinished; a; a = a->next) count++;
  return count;
}
