/* Streams and events. Each belongs to the context that was current when it was made. */
#include "runtime.h"

struct CUevent_st {
    struct context *context;
    unsigned flags;
    /* When the stream reaches it; 0 until it is recorded. */
    int64_t time_ns;
    /* The capture in which it was last recorded, or 0. */
    unsigned long long capture_id;
};

cudaError_t resolve_stream(cudaStream_t *stream) {
    if (*stream && *stream != cudaStreamLegacy && *stream != cudaStreamPerThread)
        return check_context((*stream)->context);
    struct context *context;
    TRY(enter(&context));
    *stream = &context->default_stream;
    return cudaSuccess;
}

static cudaError_t check_can_ask(cudaStream_t stream) {
    if (stream->capture) return break_capture(stream->capture, cudaErrorStreamCaptureUnsupported);
    return check_unsafe_call();
}

cudaError_t synchronize_stream(cudaStream_t stream) {
    TRY(resolve_stream(&stream));
    TRY(check_can_ask(stream));
    wait_until(stream->done_ns);
    return check_context(stream->context);
}

cudaError_t synchronize_device(void) {
    struct context *context;
    TRY(enter(&context));
    TRY(check_no_capture(context));
    wait_until(context->done_ns);
    return check_context(context);
}

cudaError_t cudaDeviceSynchronize(void) {
    LOCKED;
    TRY(synchronize_device());
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    LOCKED;
    struct context *context;
    TRY(enter(&context));
    *stream = malloc(sizeof **stream);
    **stream = (struct CUstream_st){.context = context, .priority = priority};
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    LOCKED;
    TRY(check_context(stream->context));
    if (!stream->capture) free(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    LOCKED;
    TRY(resolve_stream(&stream));
    *priority = stream->priority;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    LOCKED;
    TRY(synchronize_stream(stream));
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    LOCKED;
    TRY(resolve_stream(&stream));
    TRY(check_can_ask(stream));
    return now_ns() < stream->done_ns ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    LOCKED;
    TRY(resolve_stream(&stream));
    TRY(check_context(event->context));
    cudaGraph_t graph = find_capture(event->capture_id);
    if (graph)
        join_capture(graph, stream);
    else if (!stream->capture)
        stream->done_ns = MAX(stream->done_ns, event->time_ns);
    stream->context->done_ns = MAX(stream->context->done_ns, stream->done_ns);
    return cudaSuccess;
}

/* There is no thread for callbacks: the caller waits for the stream, and makes the call. */
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    TRY(cudaStreamSynchronize(stream));
    function(data);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    LOCKED;
    struct context *context;
    TRY(enter(&context));
    *event = malloc(sizeof **event);
    **event = (struct CUevent_st){.context = context, .flags = flags};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    LOCKED;
    TRY(check_context(event->context));
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    LOCKED;
    TRY(resolve_stream(&stream));
    if (event->context != stream->context) return fail(cudaErrorInvalidResourceHandle);
    int64_t recorded_ns = now_ns();
    event->time_ns = MAX(recorded_ns, stream->done_ns);
    event->capture_id = stream->capture ? capture_id(stream->capture) : 0;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, 0);
}

static cudaError_t check_readable(cudaEvent_t event) {
    TRY(check_context(event->context));
    cudaGraph_t graph = find_capture(event->capture_id);
    if (graph) return break_capture(graph, cudaErrorCapturedEvent);
    return event->capture_id ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    LOCKED;
    TRY(check_readable(event));
    TRY(check_unsafe_call());
    return now_ns() < event->time_ns ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    LOCKED;
    TRY(check_readable(event));
    TRY(check_unsafe_call());
    struct context *context = event->context;
    (event->flags & cudaEventBlockingSync ? sleep_until : wait_until)(event->time_ns);
    TRY(check_context(context));
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    LOCKED;
    TRY(check_readable(start));
    TRY(check_readable(end));
    bool timed = !((start->flags | end->flags) & cudaEventDisableTiming);
    if (!timed || !start->time_ns || !end->time_ns || start->context != end->context)
        return fail(cudaErrorInvalidResourceHandle);
    if (now_ns() < MAX(start->time_ns, end->time_ns)) return cudaErrorNotReady;
    *ms = (end->time_ns - start->time_ns) / 1e6;
    return cudaSuccess;
}
