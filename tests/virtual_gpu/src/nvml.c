/* libnvidia-ml.so.1. It needs no CUDA headers, and ignores CUDA_VISIBLE_DEVICES as NVML does.
 *
 * Its figures are those of the live contexts, on top of what the card's description scripts.
 * DRIVER is the driver's release, and decides which symbols exist.
 */
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "machine.h"

enum {
    OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED,
    NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9
};
enum { GRAPHICS_CLOCK, SM_CLOCK, MEMORY_CLOCK };
enum { DEFAULT_MODE = 0, EXCLUSIVE_PROCESS_MODE = 3 };
enum { MAX_SLICES = 7, BUFFERED_PERIODS = 30 };

struct process {
    unsigned pid;
    uint64_t bytes;
    unsigned gpu_instance, compute_instance;
#if DRIVER == 535
    uint64_t protected_bytes; /* Only the first 535 drivers have this. */
#endif
};

struct sample {
    unsigned pid;
    uint64_t time_us;
    unsigned sm_percent, memory_percent, encoder_percent, decoder_percent;
};

static int users;

static int number_of(const struct card *card) { return card - machine->cards; }
static bool is_slice(const struct card *card) { return card->parent >= 0; }

static bool has_slices(const struct card *card) {
    for (int n = 0; n < machine->card_count; n++)
        if (machine->cards[n].parent == number_of(card)) return true;
    return false;
}

static int error_in(const struct fault *faults, const char *call) {
    for (int n = 0; n < MAX_SCRIPTED; n++)
        if (!strcmp(faults[n].call, call) || !strcmp(faults[n].call, "*")) return faults[n].code;
    return OK;
}

static int scripted_error(const struct card *card, const char *call) {
    int code = error_in(machine->errors, call);
    return code || !card ? code : error_in(card->errors, call);
}

/* Returns the error that the call should give, if any. A handle is a pointer to its card. */
#define ENTER(call)                     \
    if (!users) return UNINITIALIZED;   \
    if (!card) return INVALID_ARGUMENT; \
    if (scripted_error(card, call)) return scripted_error(card, call)

/* ---- The library ---- */

int nvmlInitWithFlags(unsigned flags) {
    int code = open_machine() ? scripted_error(NULL, "Init") : DRIVER_NOT_LOADED;
    if (code == OK) users++;
    return code;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    if (!users) return UNINITIALIZED;
    users--;
    return scripted_error(NULL, "Shutdown");
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    if (!users) return UNINITIALIZED;
    snprintf(text, size, "%d.65.06", machine->driver_too_old ? 535 : DRIVER);
    return OK;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    if (!users) return UNINITIALIZED;
    *version = cuda_version();
    return OK;
}

int nvmlSystemGetCudaDriverVersion(int *version) {
    return nvmlSystemGetCudaDriverVersion_v2(version);
}

/* ---- Finding cards ---- */

int nvmlDeviceGetCount_v2(unsigned *count) {
    if (!users) return UNINITIALIZED;
    *count = whole_cards();
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card) {
    if (!users) return UNINITIALIZED;
    if (index >= (unsigned)whole_cards()) return INVALID_ARGUMENT;
    *card = &machine->cards[index];
    return OK;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, struct card **card) {
    unsigned bus;
    if (sscanf(id, "%*x:%x", &bus) != 1) return INVALID_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(bus - 1, card);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, struct card **found) {
    if (!users) return UNINITIALIZED;
    for (struct card *card = machine->cards; number_of(card) < machine->card_count; card++)
        if (!strcmp(uuid, card->uuid) || (*card->alias && !strcmp(uuid, card->alias))) {
            *found = card;
            return scripted_error(card, "HandleByUUID");
        }
    return NOT_FOUND;
}

/* ---- A card's figures ---- */

int nvmlDeviceGetName(struct card *card, char *text, unsigned size) {
    ENTER("Name");
    snprintf(text, size, "%s", card->name);
    return OK;
}

int nvmlDeviceGetUUID(struct card *card, char *text, unsigned size) {
    ENTER("UUID");
    snprintf(text, size, "%s", card->uuid);
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(struct card *card, int *major, int *minor) {
    ENTER("CudaComputeCapability");
    *major = card->major;
    *minor = card->minor;
    return OK;
}

int nvmlDeviceGetComputeMode(struct card *card, int *mode) {
    ENTER("ComputeMode");
    *mode = card->exclusive ? EXCLUSIVE_PROCESS_MODE : DEFAULT_MODE;
    return OK;
}

int nvmlDeviceGetMemoryInfo(struct card *card, uint64_t total_free_used[3]) {
    ENTER("MemoryInfo");
    total_free_used[0] = card->total_bytes;
    total_free_used[1] = free_bytes(number_of(card));
    total_free_used[2] = card->total_bytes - total_free_used[1];
    return OK;
}

static int clock_of(struct card *card, int clock, int64_t sm_mhz, unsigned *mhz) {
    if (is_slice(card) || clock < GRAPHICS_CLOCK || clock > MEMORY_CLOCK) return INVALID_ARGUMENT;
    *mhz = clock == MEMORY_CLOCK ? card->memory_clock_mhz : sm_mhz;
    return OK;
}

int nvmlDeviceGetClockInfo(struct card *card, int clock, unsigned *mhz) {
    ENTER("ClockInfo");
    return clock_of(card, clock, card->sm_clock_mhz, mhz);
}

int nvmlDeviceGetMaxClockInfo(struct card *card, int clock, unsigned *mhz) {
    ENTER("MaxClockInfo");
    return clock_of(card, clock, card->max_sm_clock_mhz, mhz);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(struct card *card, uint64_t *bits) {
    ENTER("Reasons");
    if (is_slice(card)) return INVALID_ARGUMENT;
    *bits = card->throttle_bits;
    return OK;
}

#if DRIVER >= 535
int nvmlDeviceGetCurrentClocksEventReasons(struct card *card, uint64_t *bits) {
    return nvmlDeviceGetCurrentClocksThrottleReasons(card, bits);
}
#endif

/* torch insists that these exist. */
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }

/* ---- Utilisation, which is known only for periods that have ended ---- */

static int64_t last_period(void) { return now_ns() / PERIOD_NS - 1; }

/* Samples are stamped with the time of day. Add this to the monotonic clock to get it. */
static int64_t epoch_offset_ns(void) {
    static int64_t offset_ns;
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    if (!offset_ns) offset_ns = time.tv_sec * INT64_C(1000000000) + time.tv_nsec - now_ns();
    return offset_ns;
}

static uint64_t end_us(int64_t period) {
    return ((period + 1) * PERIOD_NS + epoch_offset_ns()) / 1000;
}

int nvmlDeviceGetUtilizationRates(struct card *card, unsigned gpu_and_memory[2]) {
    ENTER("UtilizationRates");
    if (is_slice(card)) return NOT_SUPPORTED;
    int64_t period = last_period(), percent = card->utilization_percent;
    for (int n = 0; n < MAX_CONTEXTS; n++)
        if (lives_on(&machine->tenants[n], number_of(card)))
            percent += busy_percent(&machine->tenants[n], period, period);
    gpu_and_memory[0] = MIN(percent, 100);
    gpu_and_memory[1] = 0;
    return OK;
}

/* One sample for each process that ran kernels in the periods that ended after `since_us`. */
int nvmlDeviceGetProcessUtilization(struct card *card, struct sample *samples, unsigned *count,
                                    uint64_t since_us) {
    ENTER("ProcessUtilization");
    if (is_slice(card) || has_slices(card)) return NOT_SUPPORTED;
    unsigned room = samples ? *count : 0;
    if (!room) {
        *count = MAX_CONTEXTS;
        return INSUFFICIENT_SIZE;
    }
    int64_t last = last_period(), first = last - BUFFERED_PERIODS + 1;
    while (first <= last && end_us(first) <= since_us) first++;
    *count = 0;
    for (int n = 0; n < MAX_CONTEXTS; n++) {
        const struct tenant *tenant = &machine->tenants[n];
        unsigned percent = busy_percent(tenant, first, last);
        if (!percent || !lives_on(tenant, number_of(card))) continue;
        if (*count < room)
            samples[*count] = (struct sample){.pid = tenant->pid + machine->pid_offset,
                                              .time_us = end_us(last), .sm_percent = percent};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : *count ? OK : NOT_FOUND;
}

/* ---- Processes and MIG ---- */

#if DRIVER >= 470
static void list(struct process *processes, unsigned room, unsigned *count, int64_t pid,
                 uint64_t bytes) {
    if (*count < room)
        processes[*count] = (struct process){
            .pid = pid, .bytes = bytes, .gpu_instance = ~0u, .compute_instance = ~0u};
    ++*count;
}

int nvmlDeviceGetComputeRunningProcesses_v2(struct card *card, unsigned *count,
                                            struct process *processes) {
    ENTER("Processes");
    unsigned room = processes ? *count : 0;
    *count = 0;
    for (int n = 0; n < MAX_SCRIPTED && card->processes[n].pid; n++) {
        const struct listed_process *listed = &card->processes[n];
        list(processes, room, count, listed->pid < 0 ? getpid() : listed->pid, listed->bytes);
    }
    for (int n = 0; n < MAX_CONTEXTS; n++) {
        const struct tenant *tenant = &machine->tenants[n];
        if (lives_on(tenant, number_of(card)))
            list(processes, room, count, tenant->pid + machine->pid_offset, tenant->bytes);
    }
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

#if DRIVER >= 510
int nvmlDeviceGetComputeRunningProcesses_v3(struct card *card, unsigned *count,
                                            struct process *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v2(card, count, processes);
}
#endif

/* The first version, with shorter entries. torch asks it when it runs out of memory. */
int nvmlDeviceGetComputeRunningProcesses(struct card *card, unsigned *count,
                                         struct listed_process *processes) {
    struct process all[MAX_SCRIPTED + MAX_CONTEXTS];
    unsigned room = processes ? *count : 0;
    *count = COUNT(all);
    int code = nvmlDeviceGetComputeRunningProcesses_v2(card, count, all);
    if (code) return code;
    for (unsigned n = 0; n < MIN(room, *count); n++)
        processes[n] = (struct listed_process){all[n].pid, all[n].bytes};
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceIsMigDeviceHandle(struct card *card, unsigned *answer) {
    ENTER("IsMigDeviceHandle");
    *answer = is_slice(card);
    return OK;
}

int nvmlDeviceGetMigMode(struct card *card, unsigned *current, unsigned *pending) {
    ENTER("MigMode");
    if (is_slice(card)) return INVALID_ARGUMENT;
    *current = *pending = has_slices(card);
    return OK;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(struct card *card, struct card **parent) {
    ENTER("Parent");
    if (!is_slice(card)) return INVALID_ARGUMENT;
    *parent = &machine->cards[card->parent];
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(struct card *card, unsigned *count) {
    ENTER("MaxMigDeviceCount");
    *count = has_slices(card) ? MAX_SLICES : 0;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(struct card *card, unsigned index, struct card **slice) {
    ENTER("MigDeviceHandleByIndex");
    for (int n = 0; n < machine->card_count; n++)
        if (machine->cards[n].parent == number_of(card) && index-- == 0) {
            *slice = &machine->cards[n];
            return scripted_error(*slice, "Listing");
        }
    return NOT_FOUND;
}
#endif
