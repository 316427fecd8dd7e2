// One type serves for every handle and descriptor of cuBLAS and cuDNN.
#pragma once

enum { MOST_AXES = 8 };

typedef struct {
  int device, type, rank, sizes[MOST_AXES];
  void *stream;
} Handle;

int library_call(const char *name, Handle *handle);
int refuse(int status, const char *name, const char *reason);
