/* cuBLAS and cuBLASLt. Every routine is one kernel. Their workspaces are torch's own.
 *
 * cublas_api.h is not included, so that a routine can be declared by its first argument alone.
 */
#include "runtime.h"

enum status { SUCCESS = 0, NOT_INITIALIZED = 1, ALLOC_FAILED = 3, EXECUTION_FAILED = 13 };

#define HANDLE_BYTES (32 * MIB)

struct blas {
    struct handle handle;
    int math_mode, pointer_mode;
};

enum status cublasCreate_v2(struct blas **blas) {
    LOCKED;
    struct handle handle;
    cudaError_t error = open_handle(&handle, HANDLE_BYTES);
    if (error) return error == cudaErrorMemoryAllocation ? ALLOC_FAILED : NOT_INITIALIZED;
    *blas = malloc(sizeof **blas);
    **blas = (struct blas){.handle = handle};
    return SUCCESS;
}

enum status cublasDestroy_v2(struct blas *blas) {
    LOCKED;
    close_handle(&blas->handle);
    free(blas);
    return SUCCESS;
}

enum status cublasSetStream_v2(struct blas *blas, cudaStream_t stream) {
    blas->handle.stream = stream;
    return SUCCESS;
}

enum status cublasSetMathMode(struct blas *blas, int mode) {
    blas->math_mode = mode;
    return SUCCESS;
}

enum status cublasGetMathMode(struct blas *blas, int *mode) {
    *mode = blas->math_mode;
    return SUCCESS;
}

enum status cublasSetPointerMode_v2(struct blas *blas, int mode) {
    blas->pointer_mode = mode;
    return SUCCESS;
}

enum status cublasGetPointerMode_v2(struct blas *blas, int *mode) {
    *mode = blas->pointer_mode;
    return SUCCESS;
}

IGNORED(cublasSetWorkspace_v2)
IGNORED(cublasSetSmCountTarget)

static enum status run(const struct handle *handle) {
    LOCKED;
    return launch_with(handle, 0) ? EXECUTION_FAILED : SUCCESS;
}

#define ROUTINE(name) \
    enum status cublas##name(struct blas *blas) { return run(&blas->handle); }
#define FOR_EACH_TYPE(name) ROUTINE(S##name) ROUTINE(D##name) ROUTINE(C##name) ROUTINE(Z##name)

FOR_EACH_TYPE(gemm_v2)
FOR_EACH_TYPE(gemmStridedBatched)
FOR_EACH_TYPE(gemv_v2)
FOR_EACH_TYPE(trsm_v2)
FOR_EACH_TYPE(trsmBatched)
FOR_EACH_TYPE(gelsBatched)
FOR_EACH_TYPE(geqrfBatched)
FOR_EACH_TYPE(getrfBatched)
FOR_EACH_TYPE(getrsBatched)
ROUTINE(GemmEx)
ROUTINE(GemmStridedBatchedEx)
ROUTINE(SgemmEx)
ROUTINE(DotEx)
ROUTINE(Sdot_v2)
ROUTINE(Ddot_v2)
ROUTINE(Cdotc_v2)
ROUTINE(Cdotu_v2)
ROUTINE(Zdotc_v2)
ROUTINE(Zdotu_v2)

/* ---- cuBLASLt, to which torch passes its cuBLAS handle ---- */

static char any_descriptor;

#define DESCRIPTOR(name)                                    \
    enum status cublasLt##name##Create(void **descriptor) { \
        *descriptor = &any_descriptor;                      \
        return SUCCESS;                                     \
    }                                                       \
    IGNORED(cublasLt##name##SetAttribute)                   \
    IGNORED(cublasLt##name##Destroy)

DESCRIPTOR(MatmulDesc)
DESCRIPTOR(MatmulPreference)
DESCRIPTOR(MatrixLayout)

/* cublasLtMatmulHeuristicResult_t. All zeros is a usable algorithm. */
struct heuristic {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int status, reserved[5];
};

enum status cublasLtMatmulAlgoGetHeuristic(struct blas *blas, void *operation, void *a, void *b,
                                           void *c, void *d, void *preference, int wanted,
                                           struct heuristic *results, int *found) {
    results[0] = (struct heuristic){0};
    *found = 1;
    return SUCCESS;
}

enum status cublasLtMatmul(struct blas *blas, void *operation, void *alpha, void *a, void *a_layout,
                           void *b, void *b_layout, void *beta, void *c, void *c_layout, void *d,
                           void *d_layout, void *algorithm, void *workspace, size_t workspace_bytes,
                           cudaStream_t stream) {
    return run(&(struct handle){.context = blas->handle.context, .stream = stream});
}
