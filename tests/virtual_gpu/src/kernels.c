/* Launches. A kernel takes time, and computes nothing. */
#include "runtime.h"

/* The kernel of torch.cuda._sleep, whose argument is a number of cycles. */
static const void *spin_kernel;

/* The arguments between <<< and >>>, on their way to the launch. */
static __thread struct {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
} configuration;

cudaError_t launch(cudaStream_t stream, int64_t extra_ns) {
    struct context *context;
    TRY(enter(&context));
    TRY(resolve_stream(&stream));
    if (stream->context != context) return fail(cudaErrorInvalidResourceHandle);
    if (context->card->no_kernel_image) return fail(cudaErrorNoKernelImageForDevice);
    TRY(enqueue(stream, COMPUTE, context->card->kernel_us * 1000 + extra_ns));
    return cudaSuccess;
}

static cudaError_t launch_function(const void *function, void **arguments, cudaStream_t stream) {
    LOCKED;
    struct context *context;
    TRY(enter(&context));
    if (!function || function != spin_kernel) return launch(stream, 0);
    int64_t spin_ns = *(int64_t *)arguments[0] * 1000 / context->card->max_sm_clock_mhz;
    return launch(stream, MAX(0, spin_ns - context->card->kernel_us * 1000));
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
    return launch_function(function, arguments, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void *function, dim3 grid, dim3 block,
                                        void **arguments, size_t shared_bytes,
                                        cudaStream_t stream) {
    return launch_function(function, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function,
                                void **arguments) {
    return launch_function(function, arguments, config->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    LOCKED;
    struct context *context;
    TRY(enter(&context));
    if (context->card->no_kernel_image) return fail(cudaErrorNoKernelImageForDevice);
    int version = 10 * context->card->major + context->card->minor;
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute name, int value) {
    return cudaSuccess;
}

/* As for a kernel that only the number of threads limits. */
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *function, int threads, size_t shared_bytes, unsigned flags) {
    LOCKED;
    struct card *card;
    TRY(start_runtime());
    TRY(find_card(current_device, &card));
    int fitting = attribute_of(card, cudaDevAttrMaxThreadsPerMultiProcessor) / MAX(threads, 1);
    *blocks = MIN(fitting, attribute_of(card, cudaDevAttrMaxBlocksPerMultiprocessor));
    return cudaSuccess;
}

/* ---- What nvcc's generated code calls ---- */

void **__cudaRegisterFatBinary(void *binary) { return binary; }
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaUnregisterFatBinary)
IGNORED(__cudaRegisterVar)
IGNORED(__cudaInitModule)

void __cudaRegisterFunction(void **binary, const void *function, const char *name) {
    if (strstr(name, "11spin_kernelE")) spin_kernel = function;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                        cudaStream_t stream) {
    configuration = (typeof(configuration)){grid, block, shared_bytes, stream};
    return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                       cudaStream_t *stream) {
    *grid = configuration.grid;
    *block = configuration.block;
    *shared_bytes = configuration.shared_bytes;
    *stream = configuration.stream;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream) {
    return launch_function(kernel, arguments, stream);
}

/* ---- For tests. Both use the current device's default stream. ---- */

cudaError_t virtual_gpu_launch(int microseconds) {
    LOCKED;
    cudaStream_t stream = NULL;
    TRY(resolve_stream(&stream));
    return enqueue(stream, COMPUTE, microseconds * INT64_C(1000));
}

/* A kernel whose assertion fails. Once the card reaches it, the process is lost to CUDA. */
cudaError_t virtual_gpu_device_assert(void) {
    LOCKED;
    cudaStream_t stream = NULL;
    TRY(resolve_stream(&stream));
    TRY(launch(stream, 0));
    schedule_assert(stream->done_ns);
    return cudaSuccess;
}
