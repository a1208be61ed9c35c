/* cuDNN's handle, and its graph API, through which torch runs convolutions and attention.
 *
 * Tensors make an operation, operations a graph, and a graph with an engine makes a plan. All that
 * matters here is the largest tensor and the engine, so each descriptor inherits those from the
 * descriptors that are set on it.
 */
#include <cudnn_graph.h>

#include "runtime.h"

#define HANDLE_BYTES (8 * MIB)

/* A convolution's engines, in the order in which the heuristics offer them. The figures are
 * invented, but have the real pattern: the fastest needs little, and some slow ones need a lot.
 * Other operations have only the first engine, without a workspace.
 */
static const struct {
    double workspace; /* As a multiple of the largest tensor. */
    int64_t extra_ns;
} ENGINES[] = {{0.25, 0}, {0, 2000000}, {8, 2000000}, {64, 2000000}, {512, 2000000}};

struct descriptor {
    bool is_convolution;
    int64_t elements, element_bytes; /* Of a tensor. */
    int64_t largest_bytes;
    int64_t engine;
};

cudnnStatus_t cudnnCreate(cudnnHandle_t *cudnn) {
    LOCKED;
    struct handle handle;
    cudaError_t error = open_handle(&handle, HANDLE_BYTES);
    if (error == cudaErrorMemoryAllocation)
        return CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
    if (error) return CUDNN_STATUS_NOT_INITIALIZED;
    *cudnn = memcpy(malloc(sizeof handle), &handle, sizeof handle);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t cudnn) {
    LOCKED;
    close_handle((struct handle *)cudnn);
    free(cudnn);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t cudnn, cudaStream_t stream) {
    ((struct handle *)cudnn)->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t cudnn, cudaStream_t *stream) {
    *stream = ((struct handle *)cudnn)->stream;
    return CUDNN_STATUS_SUCCESS;
}

int cudnn_type_bytes(int type) {
    if (type == CUDNN_DATA_DOUBLE) return 8;
    return type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16 ? 2 : 4;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *made) {
    struct descriptor *descriptor = calloc(1, sizeof *descriptor);
    descriptor->is_convolution = type == CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR;
    *made = (cudnnBackendDescriptor_t)descriptor;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    free(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

static void inherit(struct descriptor *heir, const struct descriptor *part) {
    heir->is_convolution |= part->is_convolution;
    heir->largest_bytes = MAX(heir->largest_bytes, part->largest_bytes);
    heir->engine = MAX(heir->engine, part->engine);
}

static int engine_count(const struct descriptor *graph) {
    return graph->is_convolution ? COUNT(ENGINES) : 1;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t target,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    struct descriptor *descriptor = (struct descriptor *)target;
    const int64_t *numbers = values;
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        struct descriptor *const *parts = values;
        for (int n = 0; n < count; n++)
            if (parts[n]) inherit(descriptor, parts[n]);
    } else if (name == CUDNN_ATTR_TENSOR_DIMENSIONS) {
        descriptor->elements = 1;
        for (int n = 0; n < count; n++) descriptor->elements *= numbers[n];
    } else if (name == CUDNN_ATTR_TENSOR_DATA_TYPE) {
        descriptor->element_bytes = cudnn_type_bytes(*(const cudnnDataType_t *)values);
    } else if (name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX) {
        descriptor->engine = numbers[0];
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t target) {
    struct descriptor *descriptor = (struct descriptor *)target;
    if (descriptor->elements)
        descriptor->largest_bytes = descriptor->elements * descriptor->element_bytes;
    bool exists = descriptor->engine < engine_count(descriptor);
    return exists ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
}

static int64_t workspace_bytes(const struct descriptor *plan) {
    return plan->is_convolution ? ENGINES[plan->engine].workspace * plan->largest_bytes : 0;
}

/* What is not listed, such as an engine's knobs and notes, is an empty list. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const source,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *found, void *values) {
    const struct descriptor *descriptor = (struct descriptor *)source;
    struct descriptor **parts = values;
    int64_t *number = values, count = 1;
    switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
        count = room ? MIN(room, engine_count(descriptor)) : engine_count(descriptor);
        for (int n = 0; n < MIN(room, count); n++) {
            inherit(parts[n], descriptor);
            parts[n]->engine = n;
        }
        break;
    case CUDNN_ATTR_ENGINECFG_ENGINE:
    case CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG:
        if (room) inherit(parts[0], descriptor);
        break;
    case CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT: *number = engine_count(descriptor); break;
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX: *number = descriptor->engine; break;
#if CUDNN_VERSION >= 90200
    case CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED: *(int32_t *)values = 0; break;
    case CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE:
#endif
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE: *number = workspace_bytes(descriptor); break;
    default: count = 0;
    }
    if (found) *found = count;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t cudnn, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t data) {
    LOCKED;
    int64_t extra_ns = ENGINES[((struct descriptor *)plan)->engine].extra_ns;
    bool failed = launch_with((struct handle *)cudnn, extra_ns);
    return failed ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}
