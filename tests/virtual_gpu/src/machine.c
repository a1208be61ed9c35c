/* Who is on which card, with how much memory, and how busy. */
#include "machine.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

struct machine *machine;
static int state_file;

bool open_machine(void) {
    if (machine) return true;
    const char *path = getenv("VIRTUAL_GPU");
    state_file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (state_file < 0) return false;
    if (lseek(state_file, 0, SEEK_END) != sizeof *machine) {
        fprintf(stderr, "virtual GPU: %s does not have the layout of machine.h\n", path);
        abort();
    }
    void *mapped = mmap(NULL, sizeof *machine, PROT_READ | PROT_WRITE, MAP_SHARED, state_file, 0);
    machine = mapped == MAP_FAILED ? NULL : mapped;
    return machine != NULL;
}

int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

bool is_alive(int64_t pid) {
    if (pid == getpid()) return true;
    char path[64], text[128] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", (int)pid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    const char *name_end = size > 0 ? strrchr(text, ')') : NULL; /* "PID (NAME) STATE ..." */
    return name_end && name_end[2] != 'Z' && name_end[2] != 'X';
}

bool lives_on(const struct tenant *tenant, int card) {
    return tenant->pid && tenant->card == card && is_alive(tenant->pid);
}

int whole_cards(void) {
    int count = 0;
    while (count < machine->card_count && machine->cards[count].parent < 0) count++;
    return count;
}

int cuda_version(void) { return machine->driver_too_old ? 12020 : 13000; }

uint64_t used_bytes(int card) {
    uint64_t bytes = machine->cards[card].used_bytes;
    for (int n = 0; n < MAX_CONTEXTS; n++)
        if (lives_on(&machine->tenants[n], card)) bytes += machine->tenants[n].bytes;
    return bytes;
}

uint64_t free_bytes(int card) {
    uint64_t total = machine->cards[card].total_bytes, used = used_bytes(card);
    return total > used ? total - used : 0;
}

static enum admission admit(int number, struct tenant **tenant) {
    struct card *card = &machine->cards[number];
    struct tenant *slot = NULL;
    int others = 0;
    for (int n = 0; n < MAX_CONTEXTS; n++) {
        struct tenant *each = &machine->tenants[n];
        if (each->pid && !is_alive(each->pid)) each->pid = 0;
        if (each->pid)
            others += each->card == number;
        else if (!slot)
            slot = each;
    }
    if (card->exclusive && others) return CARD_TAKEN;
    if (!slot || free_bytes(number) < card->context_bytes) return CARD_FULL;
    *slot = (struct tenant){.card = number, .bytes = card->context_bytes};
    /* Last, because NVML reads without the lock. */
    __atomic_store_n(&slot->pid, getpid(), __ATOMIC_RELEASE);
    card->most_contexts = MAX(card->most_contexts, others + 1);
    *tenant = slot;
    return ADMITTED;
}

enum admission move_in(int card, struct tenant **tenant) {
    flock(state_file, LOCK_EX);
    enum admission answer = admit(card, tenant);
    flock(state_file, LOCK_UN);
    return answer;
}

void move_out(struct tenant *tenant) { tenant->pid = 0; }

bool take_memory(struct tenant *tenant, uint64_t bytes) {
    flock(state_file, LOCK_EX);
    bool fits = bytes <= free_bytes(tenant->card);
    if (fits) tenant->bytes += bytes;
    flock(state_file, LOCK_UN);
    return fits;
}

void return_memory(struct tenant *tenant, uint64_t bytes) { tenant->bytes -= bytes; }

int time_slices(const struct tenant *tenant, int64_t at_ns) {
    int slices = 1;
    for (int n = 0; n < MAX_CONTEXTS; n++) {
        const struct tenant *other = &machine->tenants[n];
        slices += other != tenant && other->busy_until_ns > at_ns && lives_on(other, tenant->card);
    }
    return slices;
}

void record_kernel(struct tenant *tenant, int64_t start_ns, int64_t end_ns, int slices) {
    tenant->kernels++;
    tenant->busy_until_ns = MAX(tenant->busy_until_ns, end_ns);
    for (int64_t number = start_ns / PERIOD_NS; number * PERIOD_NS < end_ns; number++) {
        struct period *period = &tenant->periods[number % KEPT_PERIODS];
        if (period->number != number) *period = (struct period){.number = number};
        int64_t from = MAX(start_ns, number * PERIOD_NS);
        int64_t to = MIN(end_ns, (number + 1) * PERIOD_NS);
        period->busy_ns += (to - from) / slices;
    }
}

unsigned busy_percent(const struct tenant *tenant, int64_t first, int64_t last) {
    int64_t busy_ns = 0, span_ns = (last - first + 1) * PERIOD_NS;
    for (int n = 0; n < KEPT_PERIODS; n++) {
        const struct period *period = &tenant->periods[n];
        if (first <= period->number && period->number <= last) busy_ns += period->busy_ns;
    }
    return busy_ns ? MIN(100, (100 * busy_ns + span_ns - 1) / span_ns) : 0;
}
