/* NCCL. The ranks of a communicator meet in a file beside the machine's.
 *
 * A collective starts when the last rank's stream reaches it, and ends at the same time on all.
 * To learn that time the call waits on the host until every rank has made it, which real NCCL does
 * not. Small messages are really exchanged, so that DDP's checks compare the ranks' own values.
 */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

/* nccl.h includes these, but uses nothing of them, and they need headers that only nvcc brings. */
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#define __CUDA_BF16_TYPES_EXIST__
#include <nccl.h>

#define COMMUNICATOR_BYTES (64 * MIB)
enum { MESSAGE_BYTES = 64 << 10, LINK_BYTES_PER_NS = 100, POLL_NS = 50000 };

struct post {
    int64_t ready_ns;
    char message[MESSAGE_BYTES];
};

/* A rank's part of the file. It can be one round ahead of the slowest, hence two posts. */
struct seat {
    int64_t pid, rounds, has_left;
    struct post posts[2];
};

struct ncclComm {
    struct handle handle;
    ncclUniqueId id;
    int rank, size;
    int64_t rounds;
    struct seat *seats;
};

static char last_error[128];

static const struct post *post_of(ncclComm_t comm, int rank) {
    return &comm->seats[rank].posts[comm->rounds % 2];
}

static bool has_posted(ncclComm_t comm, int rank) {
    return __atomic_load_n(&comm->seats[rank].rounds, __ATOMIC_ACQUIRE) >= comm->rounds;
}

/* Posts a message, and waits until every rank has. */
static ncclResult_t meet(ncclComm_t comm, const void *message, size_t bytes, int64_t ready_ns) {
    struct seat *own = &comm->seats[comm->rank];
    struct post *post = &own->posts[++comm->rounds % 2];
    post->ready_ns = ready_ns;
    if (message && bytes <= MESSAGE_BYTES) memcpy(post->message, message, bytes);
    __atomic_store_n(&own->rounds, comm->rounds, __ATOMIC_RELEASE);
    for (int rank = 0; rank < comm->size; rank++)
        while (!has_posted(comm, rank)) {
            const struct seat *peer = &comm->seats[rank];
            bool is_gone = peer->has_left || (peer->pid && !is_alive(peer->pid));
            if (own->has_left || (is_gone && !has_posted(comm, rank))) return ncclRemoteError;
            sleep_until(now_ns() + POLL_NS);
        }
    return ncclSuccess;
}

static struct seat *open_seats(const ncclUniqueId *id, int size) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.nccl-%s", getenv("VIRTUAL_GPU"), id->internal);
    size_t bytes = size * sizeof(struct seat);
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) return NULL;
    void *seats = ftruncate(file, bytes)
                      ? MAP_FAILED
                      : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return seats == MAP_FAILED ? NULL : seats;
}

static ncclResult_t check_one_rank_per_card(ncclComm_t comm) {
    int64_t card = comm->handle.context->tenant->card;
    ncclResult_t result = meet(comm, &card, sizeof card, 0);
    for (int rank = 0; !result && rank < comm->size; rank++)
        if (rank != comm->rank && !memcmp(post_of(comm, rank)->message, &card, sizeof card)) {
            snprintf(last_error, sizeof last_error,
                     "Duplicate GPU detected : rank %d and rank %d both on CUDA device %d",
                     comm->rank, rank, (int)card);
            result = ncclInvalidUsage;
        }
    return result;
}

static ncclResult_t join(ncclComm_t *joined, int size, ncclUniqueId id, int rank) {
    struct ncclComm comm = {.id = id, .rank = rank, .size = size, .seats = open_seats(&id, size)};
    if (!comm.seats) return ncclSystemError;
    comm.seats[rank].pid = getpid();
    cudaError_t error = open_handle(&comm.handle, COMMUNICATOR_BYTES);
    if (error) {
        snprintf(last_error, sizeof last_error, "Cuda failure %d%s", error,
                 error == cudaErrorMemoryAllocation ? " 'out of memory'" : "");
        comm.seats[rank].has_left = true;
        return ncclUnhandledCudaError;
    }
    ncclResult_t result = check_one_rank_per_card(&comm);
    if (result)
        close_handle(&comm.handle);
    else
        *joined = memcpy(malloc(sizeof comm), &comm, sizeof comm);
    return result;
}

/* ---- Communicators ---- */

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof id->internal, "%d-%lld", getpid(), (long long)now_ns());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    LOCKED;
    return join(comm, size, id, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    return ncclCommInitRank(comm, size, id, rank);
}

/* One thread drives all of these, so they cannot wait for each other: each is on its own. */
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int count, const int *devices) {
    ncclResult_t result = ncclSuccess;
    int callers_device = current_device;
    for (int n = 0; !result && n < count; n++) {
        ncclUniqueId id;
        ncclGetUniqueId(&id);
        current_device = devices ? devices[n] : n;
        result = ncclCommInitRank(&comms[n], 1, id, 0);
    }
    current_device = callers_device;
    return result;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part,
                           ncclConfig_t *config) {
    LOCKED;
    struct choice { int color, key; } own = {color, key}, other;
    ncclResult_t result = meet(comm, &own, sizeof own, 0);
    *part = NULL;
    if (result || color == NCCL_SPLIT_NOCOLOR) return result;
    int size = 0, position = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        memcpy(&other, post_of(comm, rank)->message, sizeof other);
        if (other.color != color) continue;
        size++;
        position += other.key < key || (other.key == key && rank < comm->rank);
    }
    ncclUniqueId id = {0};
    snprintf(id.internal, sizeof id.internal, "%.96s-%d-%d", comm->id.internal, (int)comm->rounds,
             color);
    return join(part, size, id, position);
}

/* The communicator is not freed: another thread may be waiting in it. */
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    LOCKED;
    if (!comm || comm->seats[comm->rank].has_left) return ncclSuccess;
    comm->seats[comm->rank].has_left = true;
    close_handle(&comm->handle);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }
ncclResult_t ncclCommFinalize(ncclComm_t comm) { return ncclSuccess; }
ncclResult_t ncclGroupStart(void) { return ncclSuccess; }
ncclResult_t ncclGroupEnd(void) { return ncclSuccess; }
const char *ncclGetLastError(ncclComm_t comm) { return last_error; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    return *error = ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *count) {
    *count = comm->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buffer, size_t bytes, void **handle) {
    *handle = buffer;
    return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle) { return ncclSuccess; }

/* ---- Collectives ---- */

static size_t bytes_of(size_t count, ncclDataType_t type) {
    switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8 * count;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4 * count;
    case ncclFloat16: case ncclBfloat16: return 2 * count;
    default: return count;
    }
}

static ncclResult_t transfer(ncclComm_t comm, size_t bytes, cudaStream_t stream) {
    int64_t work_ns = comm->handle.context->card->collective_us * 1000 + bytes / LINK_BYTES_PER_NS;
    bool failed = resolve_stream(&stream) || enqueue(stream, TRANSFER, work_ns);
    return failed ? ncclUnhandledCudaError : ncclSuccess;
}

/* Takes a collective's time. True if each rank's message can then be read from its post. */
static bool exchange(ncclComm_t comm, const void *message, size_t bytes, cudaStream_t stream,
                     ncclResult_t *result) {
    *result = resolve_stream(&stream) ? ncclUnhandledCudaError : ncclSuccess;
    if (*result) return false;
    if (!stream->capture) {
        *result = meet(comm, message, bytes, stream->done_ns);
        if (*result) return false;
        for (int rank = 0; rank < comm->size; rank++)
            stream->done_ns = MAX(stream->done_ns, post_of(comm, rank)->ready_ns);
    }
    *result = transfer(comm, bytes, stream);
    return !*result && !stream->capture && bytes <= MESSAGE_BYTES;
}

#define REDUCE(type)                                                            \
    for (size_t n = 0; n < count; n++) {                                        \
        type total = ((const type *)post_of(comm, 0)->message)[first + n];      \
        for (int rank = 1; rank < comm->size; rank++) {                         \
            type value = ((const type *)post_of(comm, rank)->message)[first + n]; \
            total = op == ncclMax    ? MAX(total, value)                        \
                    : op == ncclMin  ? MIN(total, value)                        \
                    : op == ncclProd ? total * value                            \
                                     : total + value;                           \
        }                                                                       \
        ((type *)to)[n] = op == ncclAvg ? total / comm->size : total;           \
    }

/* Combines `count` elements of the ranks' messages, from `first` on. Not for 16-bit floats. */
static void reduce(ncclComm_t comm, void *to, size_t first, size_t count, ncclDataType_t type,
                   ncclRedOp_t op) {
    if (type == ncclInt8) REDUCE(int8_t)
    if (type == ncclUint8) REDUCE(uint8_t)
    if (type == ncclInt32) REDUCE(int32_t)
    if (type == ncclInt64) REDUCE(int64_t)
    if (type == ncclFloat32) REDUCE(float)
    if (type == ncclFloat64) REDUCE(double)
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    LOCKED;
    ncclResult_t result;
    if (exchange(comm, from, bytes_of(count, type), stream, &result) && to && root == comm->rank)
        reduce(comm, to, 0, count, type, op);
    return result;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return ncclReduce(from, to, count, type, op, comm->rank, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    LOCKED;
    ncclResult_t result;
    if (exchange(comm, from, comm->size * bytes_of(count, type), stream, &result))
        reduce(comm, to, comm->rank * count, count, type, op);
    return result;
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    LOCKED;
    ncclResult_t result;
    size_t bytes = bytes_of(count, type);
    if (exchange(comm, from, bytes, stream, &result) && root < comm->size)
        memcpy(to, post_of(comm, root)->message, bytes);
    return result;
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    LOCKED;
    ncclResult_t result;
    size_t bytes = bytes_of(count, type);
    if (exchange(comm, from, bytes, stream, &result))
        for (int rank = 0; rank < comm->size; rank++)
            memcpy((char *)to + rank * bytes, post_of(comm, rank)->message, bytes);
    return result;
}

/* ---- These take their time, but wait for no peer and move nothing ---- */

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    LOCKED;
    return transfer(comm, bytes_of(count, type), stream);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return ncclSend(to, count, type, peer, comm, stream);
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
    return ncclSend(from, comm->size * count, type, 0, comm, stream);
}

ncclResult_t ncclGather(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return ncclSend(from, count, type, root, comm, stream);
}
