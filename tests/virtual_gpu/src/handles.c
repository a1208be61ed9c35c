/* What cuBLAS, cuDNN and NCCL have in common: a handle with memory of its own, and a stream. */
#include "runtime.h"

cudaError_t open_handle(struct handle *handle, uint64_t bytes) {
    *handle = (struct handle){.bytes = bytes};
    cudaError_t error = enter(&handle->context);
    if (error) return error;
    return take_memory(handle->context->tenant, bytes) ? cudaSuccess : cudaErrorMemoryAllocation;
}

void close_handle(struct handle *handle) {
    if (!check_context(handle->context)) return_memory(handle->context->tenant, handle->bytes);
}

/* Each library has its own copy of the runtime, so its errors are not the caller's last error. */
cudaError_t launch_with(const struct handle *handle, int64_t extra_ns) {
    cudaError_t callers = cudaPeekAtLastError(), error = check_context(handle->context);
    if (!error) error = launch(handle->stream, extra_ns);
    fail(callers);
    return error;
}
