/* The state that all processes of one virtual machine share: its cards, and the contexts on them.
 *
 * It is the file that $VIRTUAL_GPU names, mapped into each process. state.py has the same
 * structures, and machine.py says what each knob means.
 */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define MIB (UINT64_C(1) << 20)
#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { MAX_CARDS = 16, MAX_CONTEXTS = 128, MAX_SCRIPTED = 8, KEPT_PERIODS = 64 };

/* The driver samples utilisation six times a second. */
#define PERIOD_NS (INT64_C(1000000000) / 6)

/* An error that an NVML call is told to give. The name "*" is every call. */
struct fault {
    char call[32];
    int64_t code;
};

/* A process that NVML is told to list. A PID of -1 is the caller's. */
struct listed_process {
    int64_t pid;
    uint64_t bytes;
};

/* A card, or a MIG slice of one. Whole cards come first. */
struct card {
    char uuid[96], alias[96], name[96];
    int64_t parent; /* -1 for a whole card. */
    int64_t major, minor, multiprocessors;
    uint64_t total_bytes, used_bytes, context_bytes;
    int64_t kernel_us, collective_us;
    int64_t sm_clock_mhz, max_sm_clock_mhz, memory_clock_mhz;
    uint64_t throttle_bits;
    int64_t utilization_percent, exclusive, no_kernel_image;
    int64_t most_contexts;
    struct listed_process processes[MAX_SCRIPTED];
    struct fault errors[MAX_SCRIPTED];
};

struct period {
    int64_t number, busy_ns;
};

/* What other processes can see of a context. */
struct tenant {
    int64_t pid; /* 0 in a free slot. */
    int64_t card;
    uint64_t bytes;
    int64_t kernels, busy_until_ns;
    struct period periods[KEPT_PERIODS];
};

struct machine {
    int64_t card_count, pid_offset, driver_too_old, spin;
    struct fault errors[MAX_SCRIPTED];
    struct card cards[MAX_CARDS];
    struct tenant tenants[MAX_CONTEXTS];
};

extern struct machine *machine;

/* Sets `machine`. False if there is none. */
bool open_machine(void);

/* The monotonic clock, which all processes share. */
int64_t now_ns(void);

/* False for a zombie too: the driver releases a process's memory before its parent reaps it. */
bool is_alive(int64_t pid);
bool lives_on(const struct tenant *tenant, int card);
int whole_cards(void);
int cuda_version(void);
uint64_t used_bytes(int card);
uint64_t free_bytes(int card);

enum admission { ADMITTED, CARD_TAKEN, CARD_FULL };
enum admission move_in(int card, struct tenant **tenant);
void move_out(struct tenant *tenant);

/* False if the card has no room. */
bool take_memory(struct tenant *tenant, uint64_t bytes);
void return_memory(struct tenant *tenant, uint64_t bytes);

/* The contexts that share the card's time with this one at that moment, itself included. */
int time_slices(const struct tenant *tenant, int64_t at_ns);

/* Records a kernel that had one of `slices` shares of the card between the two times. */
void record_kernel(struct tenant *tenant, int64_t start_ns, int64_t end_ns, int slices);

/* The share of the periods from `first` to `last` in which the tenant's kernels ran. */
unsigned busy_percent(const struct tenant *tenant, int64_t first, int64_t last);
