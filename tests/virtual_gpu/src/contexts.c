/* Starting the driver, the visible cards, their contexts, and errors. */
#include <pthread.h>

#include "runtime.h"

__thread int current_device;
static __thread cudaError_t last_error;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool started;
static cudaError_t start_error;
static int visible[MAX_CARDS], visible_cards;
static struct context *contexts[MAX_CARDS];
static int64_t assert_ns = INT64_MAX;
static bool assert_seen;

int lock(void) { return pthread_mutex_lock(&mutex); }
void unlock(int *unused) { pthread_mutex_unlock(&mutex); }

cudaError_t fail(cudaError_t error) { return last_error = error; }

/* The card that an entry of CUDA_VISIBLE_DEVICES names, by index or the start of a UUID; or -1. */
static int card_named(const char *name, size_t length) {
    char *end;
    long index = strtol(name, &end, 10);
    if (end != name) return 0 <= index && index < whole_cards() ? index : -1;
    int found = -1, matches = 0;
    for (int n = 0; n < whole_cards(); n++)
        if (length > strlen("GPU-") && !strncmp(name, machine->cards[n].uuid, length)) {
            found = n;
            matches++;
        }
    return matches == 1 ? found : -1;
}

/* The list ends at its first invalid entry, and may not name a card twice. */
static cudaError_t choose_visible_cards(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list)
        for (; visible_cards < whole_cards(); visible_cards++)
            visible[visible_cards] = visible_cards;
    while (list && *list) {
        size_t length = strcspn(list, ",");
        int card = card_named(list, length);
        if (card < 0) break;
        for (int n = 0; n < visible_cards; n++)
            if (visible[n] == card) return cudaErrorInvalidDevice;
        visible[visible_cards++] = card;
        list += length + (list[length] == ',');
    }
    return visible_cards ? cudaSuccess : cudaErrorNoDevice;
}

static void disable_in_child(void) {
    pthread_mutex_init(&mutex, NULL);
    memset(contexts, 0, sizeof contexts);
    if (!start_error) start_error = cudaErrorInitializationError;
}

cudaError_t start_driver(void) {
    if (!started) {
        started = true;
        start_error = open_machine() ? choose_visible_cards() : cudaErrorNoDevice;
        pthread_atfork(NULL, NULL, disable_in_child);
    }
    return start_error;
}

cudaError_t start_runtime(void) {
    if (open_machine() && machine->driver_too_old) return cudaErrorInsufficientDriver;
    return start_driver();
}

cudaError_t count_cards(int *count) {
    *count = visible_cards;
    return started ? start_error : cudaErrorInitializationError;
}

cudaError_t find_card(int device, struct card **card) {
    int count;
    cudaError_t error = count_cards(&count);
    if (error) return error;
    if (device < 0 || device >= count) return cudaErrorInvalidDevice;
    *card = &machine->cards[visible[device]];
    return cudaSuccess;
}

struct context *existing_context(int device) {
    return 0 <= device && device < visible_cards ? contexts[device] : NULL;
}

cudaError_t open_context(int device, struct context **context) {
    struct card *card;
    cudaError_t error = find_card(device, &card);
    if (error) return error;
    if (!contexts[device]) {
        struct tenant *tenant;
        enum admission answer = move_in(visible[device], &tenant);
        if (answer == CARD_TAKEN) return cudaErrorDevicesUnavailable;
        if (answer == CARD_FULL) return cudaErrorMemoryAllocation;
        struct context *made = contexts[device] = malloc(sizeof *made);
        *made = (struct context){
            .device = device, .card = card, .tenant = tenant, .default_stream.context = made};
    }
    *context = contexts[device];
    return cudaSuccess;
}

void close_context(int device) {
    struct context *context = existing_context(device);
    if (!context) return;
    free_all(context);
    move_out(context->tenant);
    context->tenant = NULL;
    contexts[device] = NULL;
}

void schedule_assert(int64_t at_ns) { assert_ns = MIN(assert_ns, at_ns); }

cudaError_t check_context(const struct context *context) {
    if (start_error) return start_error;
    if (!context->tenant) return cudaErrorContextIsDestroyed;
    assert_seen = assert_ns != INT64_MAX && now_ns() >= assert_ns;
    return assert_seen ? cudaErrorAssert : cudaSuccess;
}

cudaError_t enter(struct context **context) {
    TRY(start_runtime());
    TRY(open_context(current_device, context));
    return check_context(*context);
}

cudaError_t cudaPeekAtLastError(void) { return assert_seen ? cudaErrorAssert : last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaDriverGetVersion(int *version) {
    LOCKED;
    *version = open_machine() ? cuda_version() : 0;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    LOCKED;
    TRY(start_runtime());
    *count = visible_cards;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    LOCKED;
    TRY(start_runtime());
    *device = current_device;
    return cudaSuccess;
}

/* Since CUDA 12 this makes the context at once. */
cudaError_t cudaSetDevice(int device) {
    LOCKED;
    struct context *context;
    TRY(start_runtime());
    TRY(open_context(device, &context));
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaDeviceReset(void) {
    LOCKED;
    TRY(start_runtime());
    close_context(current_device);
    return cudaSuccess;
}
