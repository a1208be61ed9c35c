/* Device memory and pinned memory.
 *
 * Device memory is a range of the host's addresses, whose pages cost nothing until a copy writes
 * to them. Addresses are handed out from the top down, which decides ties in torch's allocator.
 */
#include <sys/mman.h>

#include "runtime.h"

#define ARENA_BYTES (UINT64_C(1) << 42)

struct range {
    char *start;
    size_t size;
    struct context *context;
    /* What it has taken from the card, which is nothing for mere addresses. */
    size_t taken_bytes;
    struct range *next;
};

static char *arena;
static struct range *device_ranges; /* Highest first. */
static struct range *pinned_ranges;

/* Makes fresh pages, at `start` if that is not NULL. */
static void *map(void *start, size_t size, int protection) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start ? MAP_FIXED : 0);
    void *mapped = mmap(start, size, protection, flags, -1, 0);
    return mapped == MAP_FAILED ? NULL : mapped;
}

static size_t whole_pages(size_t size) { return (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

static struct range *insert(struct range **link, struct range range) {
    range.next = *link;
    *link = malloc(sizeof range);
    **link = range;
    return *link;
}

/* The link to the range that holds the address. It points to NULL if there is none. */
static struct range **find(struct range **link, const char *address) {
    while (*link && !((*link)->start <= address && address < (*link)->start + (*link)->size))
        link = &(*link)->next;
    return link;
}

static void remove_range(struct range **link) {
    struct range *range = *link;
    *link = range->next;
    free(range);
}

static struct range *place(struct context *context, size_t size) {
    if (!arena) arena = (char *)whole_pages((size_t)map(NULL, ARENA_BYTES + PAGE_BYTES, PROT_NONE));
    if (!arena) return NULL;
    char *top = arena + ARENA_BYTES;
    struct range **link = &device_ranges;
    for (; *link && (*link)->start + (*link)->size + size > top; link = &(*link)->next)
        top = (*link)->start;
    if (size > (size_t)(top - arena) || !map(top - size, size, PROT_READ | PROT_WRITE)) return NULL;
    return insert(link, (struct range){.start = top - size, .size = size, .context = context});
}

static void release(struct range **link) {
    struct range *range = *link;
    map(range->start, range->size, PROT_NONE);
    return_memory(range->context->tenant, range->taken_bytes);
    remove_range(link);
}

void *reserve_addresses(struct context *context, size_t size) {
    struct range *range = place(context, whole_pages(size));
    return range ? range->start : NULL;
}

bool release_addresses(void *pointer) {
    struct range **link = find(&device_ranges, pointer);
    if (!*link || (*link)->start != pointer) return false;
    release(link);
    return true;
}

void free_all(const struct context *context) {
    for (struct range **link = &device_ranges; *link;)
        if ((*link)->context == context)
            release(link);
        else
            link = &(*link)->next;
}

enum memory_kind kind_of(const void *pointer, int *device) {
    if (!arena || (char *)pointer < arena || (char *)pointer >= arena + ARENA_BYTES)
        return *find(&pinned_ranges, pointer) ? PINNED : PAGEABLE;
    struct range *range = *find(&device_ranges, pointer);
    if (range && device) *device = range->context->device;
    return range ? DEVICE : FREED;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
    LOCKED;
    struct context *context;
    TRY(enter(&context));
    TRY(check_unsafe_call());
    *pointer = NULL;
    if (!size) return cudaSuccess;
    if (size > ARENA_BYTES || !take_memory(context->tenant, whole_pages(size)))
        return fail(cudaErrorMemoryAllocation);
    struct range *range = place(context, whole_pages(size));
    if (!range) {
        return_memory(context->tenant, whole_pages(size));
        return fail(cudaErrorMemoryAllocation);
    }
    range->taken_bytes = range->size;
    *pointer = range->start;
    return cudaSuccess;
}

/* It waits for the card that owns the memory. cudaFree(NULL) is the idiom for making a context. */
cudaError_t cudaFree(void *pointer) {
    LOCKED;
    struct range *range = *find(&device_ranges, pointer);
    struct context *context = range ? range->context : NULL;
    if (!range) {
        TRY(enter(&context));
        return pointer ? fail(cudaErrorInvalidValue) : cudaSuccess;
    }
    TRY(check_unsafe_call());
    wait_until(context->done_ns);
    TRY(check_context(context));
    return release_addresses(pointer) ? cudaSuccess : fail(cudaErrorInvalidValue);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    LOCKED;
    struct context *context;
    TRY(enter(&context));
    *available = free_bytes(context->tenant->card);
    *total = context->card->total_bytes;
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned flags) {
    LOCKED;
    struct context *context;
    TRY(enter(&context));
    if (*find(&pinned_ranges, pointer)) return fail(cudaErrorHostMemoryAlreadyRegistered);
    insert(&pinned_ranges, (struct range){.start = pointer, .size = size});
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *pointer) {
    LOCKED;
    struct range **link = find(&pinned_ranges, pointer);
    if (!*link) return fail(cudaErrorHostMemoryNotRegistered);
    remove_range(link);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    if (posix_memalign(pointer, 4096, size)) return fail(cudaErrorMemoryAllocation);
    cudaError_t error = cudaHostRegister(*pointer, MAX(size, 1), 0);
    if (error) free(*pointer);
    return error;
}

cudaError_t cudaFreeHost(void *pointer) {
    if (pointer) TRY(cudaHostUnregister(pointer));
    free(pointer);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
    LOCKED;
    TRY(start_runtime());
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    enum memory_kind kind = kind_of(pointer, &found->device);
    if (kind == DEVICE) found->type = cudaMemoryTypeDevice;
    if (kind == PINNED) found->type = cudaMemoryTypeHost;
    if (kind == DEVICE || kind == PINNED) found->devicePointer = (void *)pointer;
    if (kind != DEVICE) found->hostPointer = (void *)pointer;
    return cudaSuccess;
}
