// The little that kernels use of cuBLAS, under its own names. The wheels ship no header, and
// tests/cuda/test_headers.py holds this one to NVIDIA's.
#pragma once

enum {
    CUBLAS_OP_N = 0,
    CUBLAS_OP_T = 1,
    CUBLAS_GEMM_DEFAULT = -1,
    CUBLAS_COMPUTE_32F = 68,
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
    CUDA_R_32F = 0,
    CUDA_R_16F = 2,
    CUDA_R_16BF = 14,
};

// Matrices are in column-major order.
typedef int CublasGemmEx(void *handle, int transa, int transb, int m, int n, int k,
                         const void *alpha, const void *A, int Atype, int lda, const void *B,
                         int Btype, int ldb, const void *beta, void *C, int Ctype, int ldc,
                         int computeType, int algo);
