/* The driver's API: contexts, expandable segments, and the kernels of Triton and NVRTC.
 *
 * Its error codes have the numbers of the runtime's, and its handles are the runtime's too.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>

#include "runtime.h"

/* Like TRY, but the driver leaves the runtime's last error alone. */
#define CHECK(call)                          \
    do {                                     \
        cudaError_t error_ = (call);         \
        if (error_) return (CUresult)error_; \
    } while (0)

/* cuda.h renames some calls to their second version. ctypes can ask for either name. */
#define ALSO_UNVERSIONED(name) \
    extern typeof(name) name##_unversioned __asm__(#name) __attribute__((alias(#name "_v2")));

static CUresult not_supported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (!*function) *function = not_supported;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}
#endif

/* NVIDIA's own libraries ask for the driver's private tables. NVRTC can do without them. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    *table = NULL;
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* The real runtime has the texts, if the process has loaded it. */
static CUresult describe(const char *runtime_call, CUresult error, const char **text) {
    const char *(*ask)(CUresult) = dlsym(RTLD_DEFAULT, runtime_call);
    *text = ask ? ask(error) : "an error of the virtual GPU";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    return describe("cudaGetErrorString", error, text);
}

CUresult cuGetErrorName(CUresult error, const char **text) {
    return describe("cudaGetErrorName", error, text);
}

/* ---- Devices ---- */

CUresult cuInit(unsigned flags) {
    LOCKED;
    return (CUresult)start_driver();
}

CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }

CUresult cuDeviceGetCount(int *count) {
    LOCKED;
    return (CUresult)count_cards(count);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    LOCKED;
    struct card *card;
    CHECK(find_card(ordinal, &card));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    LOCKED;
    struct card *card;
    CHECK(find_card(device, &card));
    snprintf(name, size, "%s", card->name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    LOCKED;
    struct card *card;
    CHECK(find_card(device, &card));
    parse_uuid(card, uuid->bytes);
    return CUDA_SUCCESS;
}
ALSO_UNVERSIONED(cuDeviceGetUuid)

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    LOCKED;
    struct card *card;
    CHECK(find_card(device, &card));
    *value = attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
                 ? true
                 : attribute_of(card, attribute);
    return CUDA_SUCCESS;
}

/* ---- Contexts ---- */

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    LOCKED;
    struct card *card;
    CHECK(find_card(device, &card));
    *flags = 0;
    *active = existing_context(device) != NULL;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    LOCKED;
    return (CUresult)open_context(device, (struct context **)context);
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
    LOCKED;
    struct card *card;
    CHECK(find_card(device, &card));
    close_context(device);
    return CUDA_SUCCESS;
}
ALSO_UNVERSIONED(cuDevicePrimaryCtxReset)

CUresult cuCtxGetCurrent(CUcontext *context) {
    LOCKED;
    *context = (CUcontext)existing_context(current_device);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    if (context) current_device = ((struct context *)context)->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    LOCKED;
    *device = current_device;
    return existing_context(current_device) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSynchronize(void) { return (CUresult)cudaDeviceSynchronize(); }

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
    *value = 8 * MIB;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_SUCCESS; }

/* ---- Expandable segments: addresses and memory are had separately ---- */

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    *bytes = PAGE_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    LOCKED;
    struct context *context;
    CHECK(enter(&context));
    *pointer = (CUdeviceptr)reserve_addresses(context, size);
    return *pointer ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) {
    LOCKED;
    return release_addresses((void *)pointer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *allocation, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    LOCKED;
    struct context *context;
    CHECK(open_context(properties->location.id, &context));
    if (!take_memory(context->tenant, size)) return CUDA_ERROR_OUT_OF_MEMORY;
    struct handle *handle = malloc(sizeof *handle);
    *handle = (struct handle){.context = context, .bytes = size};
    *allocation = (CUmemGenericAllocationHandle)handle;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle allocation) {
    LOCKED;
    close_handle((struct handle *)allocation);
    free((void *)allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr pointer, size_t size, size_t offset,
                  CUmemGenericAllocationHandle allocation, unsigned long long flags) {
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size) { return CUDA_SUCCESS; }

CUresult cuMemSetAccess(CUdeviceptr pointer, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    LOCKED;
    enum memory_kind kind = kind_of((void *)pointer, NULL);
    if (kind != DEVICE && kind != PINNED) return CUDA_ERROR_INVALID_VALUE;
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

/* ---- Kernels that are compiled at run time. Their code is never read. ---- */

static char any_code;

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)&any_code;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return cuModuleLoadData(module, NULL); }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)&any_code;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
             : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                  : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    LOCKED;
    return (CUresult)launch(stream, 0);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
    LOCKED;
    return (CUresult)launch(config->hStream, 0);
}
