/* A stand-in for libnvidia-ml.so.1, with just the calls that the plugin makes.
 *
 * Every call reads the machine it imitates from $NVML_STANDIN, which __init__.py writes:
 *
 *   device UUID ALIAS PARENT MIG_MODE TOTAL USED UTILIZATION SM_MHZ MEMORY_MHZ REASONS
 *   process DEVICE PID BYTES      a PID of -1 is the caller's
 *   fail DEVICE CALL CODE         a DEVICE of -1 is any
 *
 * Devices are numbered in order, and PARENT is -1 for a whole card.
 * DRIVER is the driver's release, and decides which symbols exist.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE };
enum { MAX_SLICES = 7 };

struct device {
    char uuid[96], alias[96];
    int parent, mig_mode;
    u64 total, used;
    unsigned utilization, sm_mhz, memory_mhz;
    u64 reasons;
};

struct process {
    unsigned pid;
    u64 bytes;
    unsigned gpu_instance, compute_instance;
#if DRIVER == 535
    u64 protected_bytes; /* Only the first 535 drivers have this. */
#endif
};

static int users;

/* The text after the keyword on the nth line that starts with it. */
static const char *line(const char *keyword, int n) {
    const char *at = getenv("NVML_STANDIN");
    while (at && *at) {
        if (!strncmp(at, keyword, strlen(keyword)) && n-- == 0) return at + strlen(keyword);
        at = strchr(at, '\n');
        if (at) at++;
    }
    return NULL;
}

static int load(int number, struct device *d) {
    const char *text = number < 0 ? NULL : line("device", number);
    return text && sscanf(text, "%95s %95s %d %d %llu %llu %u %u %u %llu", d->uuid, d->alias,
                          &d->parent, &d->mig_mode, &d->total, &d->used, &d->utilization,
                          &d->sm_mhz, &d->memory_mhz, &d->reasons) == 10;
}

static int failure(int number, const char *call) {
    const char *text;
    for (int n = 0; (text = line("fail", n)); n++) {
        char name[64];
        int device, code;
        if (sscanf(text, "%d %63s %d", &device, name, &code) == 3 &&
            (device < 0 || device == number) && (!strcmp(name, call) || !strcmp(name, "*")))
            return code;
    }
    return OK;
}

static void *handle_of(int number) { return (void *)(intptr_t)(number + 1); }
static int number_of(void *handle) { return (int)(intptr_t)handle - 1; }

/* Declares `d`, the device behind `handle`, or returns the error that the call should give. */
#define ENTER(call)                                            \
    struct device d;                                           \
    if (!users) return UNINITIALIZED;                          \
    if (!load(number_of(handle), &d)) return INVALID_ARGUMENT; \
    if (failure(number_of(handle), call)) return failure(number_of(handle), call)

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    int code = failure(-1, "Init");
    if (code == OK) users++;
    return code;
}

int nvmlShutdown(void) {
    if (!users) return UNINITIALIZED;
    users--;
    return failure(-1, "Shutdown");
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **out) {
    struct device d;
    if (!users) return UNINITIALIZED;
    for (int n = 0; load(n, &d); n++)
        if (!strcmp(uuid, d.uuid) || !strcmp(uuid, d.alias)) {
            *out = handle_of(n);
            return failure(n, "HandleByUUID");
        }
    return NOT_FOUND;
}

int nvmlDeviceGetCount_v2(unsigned *out) {
    struct device d;
    if (!users) return UNINITIALIZED;
    for (*out = 0; load(*out, &d) && d.parent < 0;) ++*out;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **out) {
    *out = handle_of(index);
    return users ? OK : UNINITIALIZED;
}

int nvmlDeviceGetName(void *handle, char *out, unsigned size) {
    ENTER("Name");
    snprintf(out, size, "Stand-in %llu MiB", d.total >> 20);
    return OK;
}

int nvmlDeviceGetUUID(void *handle, char *out, unsigned size) {
    ENTER("UUID");
    snprintf(out, size, "%s", d.uuid);
    return OK;
}

int nvmlDeviceGetMemoryInfo(void *handle, u64 out[3]) {
    ENTER("MemoryInfo");
    out[0] = d.total;
    out[1] = d.total - d.used;
    out[2] = d.used;
    return OK;
}

int nvmlDeviceGetUtilizationRates(void *handle, unsigned out[2]) {
    ENTER("UtilizationRates");
    if (d.parent >= 0) return NOT_SUPPORTED;
    out[0] = d.utilization;
    out[1] = 0;
    return OK;
}

int nvmlDeviceGetClockInfo(void *handle, int clock, unsigned *out) {
    ENTER("ClockInfo");
    if (d.parent >= 0 || (clock != 1 && clock != 2)) return INVALID_ARGUMENT;
    *out = clock == 1 ? d.sm_mhz : d.memory_mhz;
    return OK;
}

static int reasons(void *handle, u64 *out) {
    ENTER("Reasons");
    if (d.parent >= 0) return INVALID_ARGUMENT;
    *out = d.reasons;
    return OK;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void *handle, u64 *out) {
    return reasons(handle, out);
}

#if DRIVER >= 535
int nvmlDeviceGetCurrentClocksEventReasons(void *handle, u64 *out) { return reasons(handle, out); }
#endif

#if DRIVER >= 470
static int processes(void *handle, unsigned *count, struct process *out) {
    ENTER("Processes");
    const char *text;
    unsigned room = out ? *count : 0;
    *count = 0;
    for (int n = 0; (text = line("process", n)); n++) {
        int device, pid;
        u64 bytes;
        if (sscanf(text, "%d %d %llu", &device, &pid, &bytes) != 3) continue;
        if (device != number_of(handle)) continue;
        if (*count < room)
            out[*count] = (struct process){.pid = pid < 0 ? getpid() : pid, .bytes = bytes,
                                           .gpu_instance = ~0u, .compute_instance = ~0u};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v2(void *handle, unsigned *count, struct process *out) {
    return processes(handle, count, out);
}

#if DRIVER >= 510
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, struct process *out) {
    return processes(handle, count, out);
}
#endif

int nvmlDeviceIsMigDeviceHandle(void *handle, unsigned *out) {
    ENTER("IsMigDeviceHandle");
    *out = d.parent >= 0;
    return OK;
}

int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    ENTER("MigMode");
    if (d.parent >= 0) return INVALID_ARGUMENT;
    *current = *pending = d.mig_mode;
    return OK;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(void *handle, void **out) {
    ENTER("Parent");
    if (d.parent < 0) return INVALID_ARGUMENT;
    *out = handle_of(d.parent);
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *out) {
    ENTER("MaxMigDeviceCount");
    *out = d.mig_mode ? MAX_SLICES : 0;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned index, void **out) {
    ENTER("MigDeviceHandleByIndex");
    for (int n = 0; load(n, &d); n++)
        if (d.parent == number_of(handle) && index-- == 0) {
            *out = handle_of(n);
            return failure(n, "Listing");
        }
    return NOT_FOUND;
}
#endif
