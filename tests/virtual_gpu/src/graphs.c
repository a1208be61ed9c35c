/* Stream capture and CUDA graphs. A graph is the sum of the times of what was captured. */
#include <pthread.h>

#include "runtime.h"

struct CUgraph_st {
    unsigned long long id;
    size_t nodes;
    int64_t work_ns;
    /* The rest matters only during the capture. */
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    bool is_broken;
    cudaStream_t origin, streams;
    struct CUgraph_st *next;
};

struct CUgraphExec_st {
    int64_t work_ns;
};

static cudaGraph_t captures;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

unsigned long long capture_id(cudaGraph_t graph) { return graph->id; }

cudaGraph_t find_capture(unsigned long long id) {
    cudaGraph_t graph = captures;
    while (graph && graph->id != id) graph = graph->next;
    return graph;
}

void join_capture(cudaGraph_t graph, cudaStream_t stream) {
    if (stream->capture) return;
    stream->capture = graph;
    stream->next_captured = graph->streams;
    graph->streams = stream;
}

cudaError_t capture_work(cudaGraph_t graph, int64_t work_ns) {
    if (graph->is_broken) return cudaErrorStreamCaptureInvalidated;
    graph->nodes++;
    graph->work_ns += work_ns;
    return cudaSuccess;
}

cudaError_t break_capture(cudaGraph_t graph, cudaError_t error) {
    graph->is_broken = true;
    return error;
}

/* The rules are in the documentation of cudaThreadExchangeStreamCaptureMode. */
static bool forbids_this_thread(cudaGraph_t graph) {
    if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
    if (pthread_equal(graph->thread, pthread_self()))
        return graph->mode != cudaStreamCaptureModeRelaxed;
    return thread_mode == cudaStreamCaptureModeGlobal && graph->mode == cudaStreamCaptureModeGlobal;
}

cudaError_t check_unsafe_call(void) {
    for (cudaGraph_t graph = captures; graph; graph = graph->next)
        if (forbids_this_thread(graph))
            return break_capture(graph, cudaErrorStreamCaptureUnsupported);
    return cudaSuccess;
}

cudaError_t check_no_capture(const struct context *context) {
    for (cudaGraph_t graph = captures; graph; graph = graph->next)
        if (graph->origin->context == context)
            return break_capture(graph, cudaErrorStreamCaptureUnsupported);
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    LOCKED;
    static unsigned long long last_id;
    TRY(resolve_stream(&stream));
    if (stream == &stream->context->default_stream) return fail(cudaErrorStreamCaptureUnsupported);
    if (stream->capture) return fail(cudaErrorIllegalState);
    cudaGraph_t graph = malloc(sizeof *graph);
    *graph = (struct CUgraph_st){.id = ++last_id, .mode = mode, .thread = pthread_self(),
                                 .origin = stream, .next = captures};
    captures = graph;
    join_capture(graph, stream);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *captured) {
    LOCKED;
    TRY(resolve_stream(&stream));
    cudaGraph_t graph = stream->capture;
    if (!graph) return fail(cudaErrorIllegalState);
    if (graph->origin != stream) return fail(cudaErrorStreamCaptureUnmatched);
    for (cudaStream_t each = graph->streams; each; each = each->next_captured) each->capture = NULL;
    cudaGraph_t *link = &captures;
    while (*link != graph) link = &(*link)->next;
    *link = graph->next;
    *captured = graph->is_broken ? NULL : graph;
    if (*captured) return cudaSuccess;
    free(graph);
    return fail(cudaErrorStreamCaptureInvalidated);
}

static enum cudaStreamCaptureStatus status_of(cudaGraph_t graph) {
    if (!graph) return cudaStreamCaptureStatusNone;
    return graph->is_broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    LOCKED;
    TRY(resolve_stream(&stream));
    *status = status_of(stream->capture);
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *captured,
                                     const cudaGraphNode_t **dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *dependency_count) {
    LOCKED;
    TRY(resolve_stream(&stream));
    cudaGraph_t graph = stream->capture;
    *status = status_of(graph);
    if (id) *id = graph ? graph->id : 0;
    if (captured) *captured = graph;
    if (dependencies) *dependencies = NULL;
#if CUDART_VERSION >= 13000
    if (edges) *edges = NULL;
#endif
    if (dependency_count) *dependency_count = 0;
    return cudaSuccess;
}

/* Nodes can be counted, but not listed. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    if (nodes) return fail(cudaErrorNotSupported);
    *count = graph->nodes;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    free(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
    *executable = malloc(sizeof **executable);
    (*executable)->work_ns = graph->work_ns;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    free(executable);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    LOCKED;
    TRY(resolve_stream(&stream));
    TRY(enqueue(stream, COMPUTE, executable->work_ns));
    return cudaSuccess;
}

/* A graph keeps its user objects, which are data on the host, for ever. */
cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *data, cudaHostFn_t destroy,
                                 unsigned references, unsigned flags) {
    *object = data;
    return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
    return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) { return cudaSuccess; }
