/* What the parts of the CUDA library share within one process.
 *
 * One lock guards all of it. An exported function takes it with LOCKED, and everything declared
 * here expects it to be held.
 */
#pragma once
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

/* ---- Calls (contexts.c) ---- */

int lock(void);
void unlock(int *unused);

/* Holds the lock until the end of the block. */
#define LOCKED __attribute__((cleanup(unlock))) int locked_ = lock()

/* Keeps an error for cudaGetLastError, and returns it. */
cudaError_t fail(cudaError_t error);

/* Returns from the function if the call fails. */
#define TRY(call)                        \
    do {                                 \
        cudaError_t error_ = (call);     \
        if (error_) return fail(error_); \
    } while (0)

/* Defines a call whose arguments change nothing here. C's calling convention lets it omit them. */
#define IGNORED(name) \
    int name(void) { return 0; }

/* ---- Contexts (contexts.c) ---- */

/* A launch blocks when this many kernels are waiting. */
enum { QUEUE_DEPTH = 1024 };

struct CUstream_st {
    struct context *context;
    int priority;
    /* When all that has been put on it will be done. */
    int64_t done_ns;
    /* The graph that its work goes into, during a capture. */
    struct CUgraph_st *capture;
    struct CUstream_st *next_captured;
};

/* A primary context. It outlives a reset, so that the handles made in it can be refused. */
struct context {
    int device;
    struct card *card;
    struct tenant *tenant; /* NULL after a reset. */
    struct CUstream_st default_stream;
    /* When the last kernel ends, and when all work does, copies and collectives included. */
    int64_t kernels_done_ns, done_ns;
    int64_t queue_ends_ns[QUEUE_DEPTH];
    uint64_t launches;
};

extern __thread int current_device;

cudaError_t start_driver(void);
/* The same, but the runtime refuses a driver that is older than itself. */
cudaError_t start_runtime(void);
/* Both fail before the driver has been started. */
cudaError_t count_cards(int *count);
cudaError_t find_card(int device, struct card **card);
/* NULL if the device has none. */
struct context *existing_context(int device);
cudaError_t open_context(int device, struct context **context);
void close_context(int device);
/* The current device's context, made if need be. Fails after a device-side assert. */
cudaError_t enter(struct context **context);
/* Whether a context that a handle was made in can still be used. */
cudaError_t check_context(const struct context *context);
void schedule_assert(int64_t at_ns);

/* ---- Properties (properties.c) ---- */

int attribute_of(const struct card *card, int attribute);
void parse_uuid(const struct card *card, char bytes[16]);

/* ---- Time (timeline.c) ---- */

enum engine {
    COMPUTE, /* Runs one kernel at a time, at the SM clock, in turns with other processes. */
    TRANSFER /* Copies and collectives, which overlap with kernels. */
};

/* Puts work on a stream, or into its graph. `work_ns` is its duration on an unhindered card. */
cudaError_t enqueue(cudaStream_t stream, enum engine engine, int64_t work_ns);
/* Both let other threads have the lock meanwhile. */
void wait_until(int64_t time_ns);
void sleep_until(int64_t time_ns);

/* ---- Streams (streams.c) ---- */

/* Checks a caller's stream, and replaces the default stream's aliases. */
cudaError_t resolve_stream(cudaStream_t *stream);
cudaError_t synchronize_stream(cudaStream_t stream);
cudaError_t synchronize_device(void);

/* ---- Kernels (kernels.c) ---- */

/* Launches a kernel that takes `extra_ns` longer than an ordinary one. */
cudaError_t launch(cudaStream_t stream, int64_t extra_ns);

/* ---- Graphs (graphs.c) ---- */

cudaError_t capture_work(cudaGraph_t graph, int64_t work_ns);
void join_capture(cudaGraph_t graph, cudaStream_t stream);
unsigned long long capture_id(cudaGraph_t graph);
/* NULL once that capture has ended. */
cudaGraph_t find_capture(unsigned long long id);
/* Spoils the capture, and returns the error. */
cudaError_t break_capture(cudaGraph_t graph, cudaError_t error);
/* For calls that a capture forbids: those that its mode can allow, and waiting for the device. */
cudaError_t check_unsafe_call(void);
cudaError_t check_no_capture(const struct context *context);

/* ---- Memory (memory.c) ---- */

/* Larger copies to the card take their time but move nothing, to spare the host's memory. */
#define LARGEST_REAL_COPY MIB
#define PAGE_BYTES (2 * MIB)

enum memory_kind { PAGEABLE, PINNED, DEVICE, FREED };
enum memory_kind kind_of(const void *pointer, int *device);
void *reserve_addresses(struct context *context, size_t size);
bool release_addresses(void *pointer);
void free_all(const struct context *context);

/* ---- Libraries (handles.c) ---- */

/* A cuBLAS or cuDNN handle, or a communicator. Its memory lies outside torch's allocator. */
struct handle {
    struct context *context;
    cudaStream_t stream;
    uint64_t bytes;
};

cudaError_t open_handle(struct handle *handle, uint64_t bytes);
void close_handle(struct handle *handle);
cudaError_t launch_with(const struct handle *handle, int64_t extra_ns);

/* ---- cuDNN (cudnn.c) ---- */

int cudnn_type_bytes(int type);
