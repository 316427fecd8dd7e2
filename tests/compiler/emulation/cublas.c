// cublasGemmEx on the host, from the arguments alone. It is built with the kernels' declarations,
// which tests/cuda/test_headers.py holds to NVIDIA's header.
#include <stdint.h>
#include <string.h>

#include "cublas.h"

enum { INVALID_VALUE = 7, NOT_SUPPORTED = 15 };

// Multiplications so far: all, and those that miss cuBLAS's conditions for its fast kernels.
int64_t products, slow_products;

static float element(const void *matrix, int type, int64_t index, int is_tf32) {
  if (type == CUDA_R_16F) return ((const _Float16 *)matrix)[index];
  uint32_t bits = type == CUDA_R_16BF ? (uint32_t)((const uint16_t *)matrix)[index] << 16
                                      : ((const uint32_t *)matrix)[index];
  if (is_tf32) bits = (bits + 0x1000) & ~0x1fff;
  float x;
  return memcpy(&x, &bits, sizeof x), x;
}

static void store(void *matrix, int type, int64_t index, float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof x);
  if (type == CUDA_R_32F) ((float *)matrix)[index] = x;
  else if (type == CUDA_R_16F) ((_Float16 *)matrix)[index] = x;
  else ((uint16_t *)matrix)[index] = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static int is_aligned(const void *matrix, int type, int64_t rows, int64_t stride) {
  int bytes = type == CUDA_R_32F ? 4 : 2;
  return !(((uintptr_t)matrix | rows * bytes | stride * bytes) % 16);
}

CublasGemmEx cublasGemmEx;
int cublasGemmEx(void *handle, int transa, int transb, int m, int n, int k, const void *alpha,
                 const void *A, int Atype, int lda, const void *B, int Btype, int ldb,
                 const void *beta, void *C, int Ctype, int ldc, int computeType, int algo) {
  int a_is_plain = transa == CUBLAS_OP_N, b_is_plain = transb == CUBLAS_OP_N;
  int a_rows = a_is_plain ? m : k, b_rows = b_is_plain ? k : n;
  if (m < 1 || n < 1 || k < 1 || lda < a_rows || ldb < b_rows || ldc < m) return INVALID_VALUE;
  int is_tf32 = computeType == CUBLAS_COMPUTE_32F_FAST_TF32;
  if (Atype != Btype || (Ctype != CUDA_R_32F && Ctype != Atype) || algo != CUBLAS_GEMM_DEFAULT ||
      (is_tf32 ? Atype != CUDA_R_32F : computeType != CUBLAS_COMPUTE_32F))
    return NOT_SUPPORTED;
  products += (int64_t)m * n * k;
  if (!is_aligned(A, Atype, a_rows, lda) || !is_aligned(B, Btype, b_rows, ldb) ||
      !is_aligned(C, Ctype, m, ldc))
    slow_products += (int64_t)m * n * k;
  float scale = *(const float *)alpha, kept = *(const float *)beta;
  for (int64_t j = 0; j < n; j++)
    for (int64_t i = 0; i < m; i++) {
      double sum = 0;
      for (int64_t p = 0; p < k; p++)
        sum += (double)element(A, Atype, a_is_plain ? p * lda + i : i * lda + p, is_tf32) *
               element(B, Btype, b_is_plain ? j * ldb + p : p * ldb + j, is_tf32);
      float before = kept ? element(C, Ctype, j * ldc + i, 0) : 0;  // a beta of 0 reads no C
      store(C, Ctype, j * ldc + i, scale * sum + kept * before);
    }
  return 0;
}
