/* Time on the card. Nothing runs: each launch works out when it would end, and a wait lasts until
 * then. So the clock and the neighbours that count are those at the time of the launch.
 */
#include <errno.h>
#include <time.h>

#include "runtime.h"

void sleep_until(int64_t time_ns) {
    if (now_ns() >= time_ns) return;
    struct timespec end = {time_ns / 1000000000, time_ns % 1000000000};
    unlock(NULL);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) continue;
    lock();
}

/* CUDA spins by default, so a wait for the card counts as the process's CPU time. */
void wait_until(int64_t time_ns) {
    if (!machine->spin) sleep_until(time_ns);
    if (now_ns() >= time_ns) return;
    unlock(NULL);
    while (now_ns() < time_ns) continue;
    lock();
}

static int64_t run_kernel(struct context *context, int64_t ready_ns, int64_t work_ns) {
    const struct card *card = context->card;
    int64_t start_ns = MAX(ready_ns, context->kernels_done_ns);
    int slices = time_slices(context->tenant, now_ns());
    int64_t end_ns = start_ns + work_ns * slices * card->max_sm_clock_mhz / card->sm_clock_mhz;
    record_kernel(context->tenant, start_ns, end_ns, slices);
    return context->kernels_done_ns = end_ns;
}

cudaError_t enqueue(cudaStream_t stream, enum engine engine, int64_t work_ns) {
    if (stream->capture) return capture_work(stream->capture, work_ns);
    struct context *context = stream->context;
    int64_t *queue_slot = &context->queue_ends_ns[context->launches++ % QUEUE_DEPTH];
    wait_until(*queue_slot);
    TRY(check_context(context));
    int64_t launched_ns = now_ns(), ready_ns = MAX(launched_ns, stream->done_ns);
    int64_t end_ns =
        engine == COMPUTE ? run_kernel(context, ready_ns, work_ns) : ready_ns + work_ns;
    *queue_slot = stream->done_ns = end_ns;
    context->done_ns = MAX(context->done_ns, end_ns);
    return cudaSuccess;
}
