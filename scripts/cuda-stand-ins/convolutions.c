// cuDNN's convolutions by descriptors, which are checked against each other as its manual asks.
//
// With COMPUTES they also give their results, in the plainest way: tests/compiler/emulation uses
// that.
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "handle.h"

enum { BAD_PARAM = 2000, FLOAT = 0, CROSS_CORRELATION = 1, WORKSPACE = 1000, GOOD_ALGORITHM = 1 };

typedef struct {
  int algorithm, status;
  float time;
  size_t memory;
  int determinism, math, reserved[3];
} Performance;

int cudnnSetFilterNdDescriptor(Handle *w, int type, int format, int rank, const int *sizes) {
  if (format || rank < 3 || rank > MOST_AXES) return refuse(BAD_PARAM, __func__, "of no NCHW filter");
  w->type = type, w->rank = rank, memcpy(w->sizes, sizes, rank * sizeof *sizes);
  return 0;
}

int cudnnSetConvolutionNdDescriptor(Handle *c, int axes, const int *pads, const int *strides,
                                    const int *dilations, int mode, int type) {
  if (axes < 2 || axes > 3 || mode != CROSS_CORRELATION)
    return refuse(BAD_PARAM, __func__, "of another kind");
  c->rank = axes, c->type = type, c->groups = 1;
  for (int i = 0; i < axes; i++) {
    if (pads[i] < 0 || strides[i] < 1 || dilations[i] < 1)
      return refuse(BAD_PARAM, __func__, "with a bad window");
    c->pads[i] = pads[i], c->strides[i] = strides[i], c->dilations[i] = dilations[i];
  }
  return 0;
}

int cudnnSetConvolutionGroupCount(Handle *c, int groups) { return c->groups = groups, 0; }

static bool fit(const Handle *x, const Handle *w, const Handle *c, const Handle *y) {
  bool fits = x->rank == c->rank + 2 && w->rank == x->rank && y->rank == x->rank;
  fits &= x->type == w->type && x->type == y->type && x->sizes[0] == y->sizes[0];
  fits &= x->sizes[1] == w->sizes[1] * c->groups && y->sizes[1] == w->sizes[0];
  for (int i = 0; fits && i < c->rank; i++) {
    int reach = (w->sizes[2 + i] - 1) * c->dilations[i] + 1;
    fits = y->sizes[2 + i] == 1 + (x->sizes[2 + i] + 2 * c->pads[i] - reach) / c->strides[i];
  }
  return fits;
}

static long volume(const Handle *t, int from) {
  return from == t->rank ? 1 : t->sizes[from] * volume(t, from + 1);
}

// Calls for every product: result[x, w or y] += the other two.
static void compute(const Handle *x, const Handle *w, const Handle *c, const Handle *y,
                    float *xs, float *ws, float *ys, float *result) {
#ifdef COMPUTES
  memset(result, 0, 4 * volume(result == xs ? x : result == ws ? w : y, 0));
  for (long j = 0; j < volume(y, 0); j++) {
    long image = j / volume(y, 1), output = j / volume(y, 2) % y->sizes[1];
    for (long k = output * volume(w, 1); k < (output + 1) * volume(w, 1); k++) {
      long channel =
          output / (y->sizes[1] / c->groups) * w->sizes[1] + k / volume(w, 2) % w->sizes[1];
      long i = image * x->sizes[1] + channel;
      for (int axis = 2; i >= 0 && axis < x->rank; axis++) {
        long at = j / volume(y, axis + 1) % y->sizes[axis] * c->strides[axis - 2] -
                  c->pads[axis - 2] +
                  k / volume(w, axis + 1) % w->sizes[axis] * c->dilations[axis - 2];
        i = at >= 0 && at < x->sizes[axis] ? i * x->sizes[axis] + at : -1;
      }
      if (i < 0) continue;
      if (result == ys) ys[j] += xs[i] * ws[k];
      else if (result == xs) xs[i] += ys[j] * ws[k];
      else ws[k] += xs[i] * ys[j];
    }
  }
#endif
}

// The heuristics' first choice fails, as some do. a and b are the operands, and c the result.
#define PASS(name, x, w, y)                                                                        \
  int cudnnGetConvolution##name##Algorithm_v7(void *handle, Handle *a, Handle *b, Handle *window,  \
                                              Handle *c, int most, int *count,                     \
                                              Performance *ranked) {                               \
    if (!fit(x, w, window, y) || most < 2) return refuse(BAD_PARAM, __func__, "of misfits");       \
    ranked[0] = (Performance){0, .status = 3000};                                                  \
    ranked[1] = (Performance){GOOD_ALGORITHM, .memory = WORKSPACE};                                \
    return *count = 2, 0;                                                                          \
  }                                                                                                \
  int cudnnGetConvolution##name##WorkspaceSize(void *handle, Handle *a, Handle *b, Handle *window, \
                                               Handle *c, int algorithm, size_t *bytes) {          \
    return *bytes = WORKSPACE, 0;                                                                  \
  }                                                                                                \
  int cudnnConvolution##name(void *handle, float *alpha, Handle *a, float *as, Handle *b,          \
                             float *bs, Handle *window, int algorithm, void *workspace,            \
                             size_t bytes, float *beta, Handle *c, float *cs) {                    \
    if (!fit(x, w, window, y) || window->type != FLOAT)                                            \
      return refuse(BAD_PARAM, __func__, "of misfits");                                            \
    if (algorithm != GOOD_ALGORITHM || !workspace || bytes < WORKSPACE || *alpha != 1 || *beta)    \
      return refuse(BAD_PARAM, __func__, "with a bad algorithm, workspace or factor");             \
    compute(x, w, window, y, x##s, w##s, y##s, cs);                                                \
    return library_call(__func__, handle);                                                         \
  }
PASS(Forward, a, b, c)
PASS(BackwardData, c, a, b)
PASS(BackwardFilter, a, c, b)
