/* Copies and fills. The bytes move at once, and the stream is busy for as long as it would be. */
#include "runtime.h"

enum { BUS_BYTES_PER_NS = 25 };

/* Up to this size, the driver stages a copy from pageable memory without waiting. */
enum { STAGED_BYTES = 64 << 10 };

static cudaError_t occupy_as_a_kernel(cudaStream_t stream) {
    return enqueue(stream, COMPUTE, stream->context->card->kernel_us * 1000);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind direction,
                            cudaStream_t stream) {
    LOCKED;
    TRY(resolve_stream(&stream));
    int to_device = -1, from_device = -1;
    enum memory_kind target = kind_of(to, &to_device), source = kind_of(from, &from_device);
    if (target == FREED || source == FREED) return fail(cudaErrorInvalidValue);
    if (!stream->capture && (target != DEVICE || size <= LARGEST_REAL_COPY))
        memmove(to, from, size);
    if (target == DEVICE && to_device == from_device)
        TRY(occupy_as_a_kernel(stream));
    else
        TRY(enqueue(stream, TRANSFER, size / BUS_BYTES_PER_NS));
    if (target == PAGEABLE || (source == PAGEABLE && size > STAGED_BYTES))
        TRY(synchronize_stream(stream));
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind direction) {
    TRY(cudaMemcpyAsync(to, from, size, direction, NULL));
    return direction == cudaMemcpyDeviceToDevice ? cudaSuccess : cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device,
                                size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset,
                               enum cudaMemcpyKind direction) {
    return cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *pointer, int value, size_t size, cudaStream_t stream) {
    LOCKED;
    TRY(resolve_stream(&stream));
    if (kind_of(pointer, NULL) == FREED) return fail(cudaErrorInvalidValue);
    if (!stream->capture && size <= LARGEST_REAL_COPY) memset(pointer, value, size);
    TRY(occupy_as_a_kernel(stream));
    return cudaSuccess;
}

cudaError_t cudaMemset(void *pointer, int value, size_t size) {
    return cudaMemsetAsync(pointer, value, size, NULL);
}
