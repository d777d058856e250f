/* cold_start: compares the operations that follow a pause of the whole group with the rest. */
#include "client/ctl/diagnose/calls.h"
#include "client/ctl/diagnose/inquiry.h"

#include <math.h>

#define PAUSE_NS 50e6
#define CPU_FLOOR_NS 250e3
#define GPU_FLOOR_NS 50e3
#define LEAST_CALLS 3
#define FACTOR 2

enum { TOTAL, PEER, NETWORK, MOVING, PARTS };

/* Calls, each as the mean over its ranks. */
typedef struct {
    double ns[PARTS][XPD_DIAGNOSE_RECORDS];
    size_t count;
} calls_t;

static void sort_call(const xpd_part_t *call, uint32_t ranks, calls_t *cold, calls_t *warm)
{
    double sums[PARTS] = {0};
    uint32_t count = 0, paused = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        const Expertd__V1__Record *record = call[rank].record;
        if (!record)
            continue;
        if (!record->busy_ns)
            return; /* Nor is its idle time known. */
        count++;
        paused += (double)record->idle_ns >= PAUSE_NS;
        sums[TOTAL] += xpd_part_ns(&call[rank]);
        sums[PEER] += (double)record->peer_ns;
        sums[NETWORK] += (double)record->network_ns;
        sums[MOVING] += (double)record->moving_ns;
    }
    /* If only some ranks paused, those were late. */
    if (!count || (paused && paused < count))
        return;
    calls_t *calls = paused ? cold : warm;
    for (int part = 0; part < PARTS; part++)
        calls->ns[part][calls->count] = sums[part] / count;
    calls->count++;
}

static void take_medians(calls_t *calls, double medians[PARTS])
{
    for (int part = 0; part < PARTS; part++)
        medians[part] = xpd_quantile(calls->ns[part], calls->count, 0.5);
}

static void report(xpd_inquiry_t *inquiry, const char *kind, const double *cold, const double *warm)
{
    static const struct {
        const char *name, *what, *next_step;
    } parts[PARTS] = {
        [PEER] = {"peer", "Waiting for ranks that arrive at different times",
                  "The transport is not slower: the ranks wake at different times, and a stopwatch "
                  "around the call counts the wait. Put a barrier before what you time."},
        [NETWORK] = {"network", "Waiting for the network",
                     "Start the daemons with --pollers hot, and check the nodes' power saving."},
        [MOVING] = {"moving", "Moving data",
                    "See whether the batches after a pause are larger. If not, caches and clocks "
                    "have gone cold: check power saving, and try --pollers hot."}};
    xpd_find(inquiry, "cold_start",
             "After 50 ms or more of idleness the %s takes %s, against %s back to back.", kind,
             XPD_TIME(cold[TOTAL]), XPD_TIME(warm[TOTAL]));
    int most = PEER;
    for (int part = PEER; part < PARTS; part++) {
        if (part != NETWORK || cold[part] > 0)
            xpd_evidence(inquiry, "%s: %s, against %s.", parts[part].what, XPD_TIME(cold[part]),
                         XPD_TIME(warm[part]));
        if (cold[part] - warm[part] > cold[most] - warm[most])
            most = part;
    }
    xpd_next_step(inquiry, "%s", parts[most].next_step);
    xpd_field_text(inquiry, "operation", kind);
    xpd_field_text(inquiry, "where", parts[most].name);
    xpd_field_number(inquiry, "cold_ns", cold[TOTAL]);
    xpd_field_number(inquiry, "warm_ns", warm[TOTAL]);
}

void xpd_find_cold_starts(xpd_inquiry_t *inquiry, const xpd_calls_t *calls)
{
    double floor_ns = xpd_inquiry_floor(inquiry, CPU_FLOOR_NS, GPU_FLOOR_NS);
    for (const xpd_series_t *series = calls->series; series; series = series->next) {
        calls_t cold = {.count = 0}, warm = {.count = 0};
        for (size_t i = 0; i < series->count; i++)
            sort_call(series->parts + i * inquiry->ranks, inquiry->ranks, &cold, &warm);
        if (cold.count < LEAST_CALLS || warm.count < LEAST_CALLS)
            continue;
        double cold_ns[PARTS], warm_ns[PARTS];
        take_medians(&cold, cold_ns);
        take_medians(&warm, warm_ns);
        if (cold_ns[TOTAL] < fmax(FACTOR * warm_ns[TOTAL], warm_ns[TOTAL] + floor_ns))
            continue;
        report(inquiry, series->name, cold_ns, warm_ns);
        xpd_evidence(inquiry, "These are medians of %zu and %zu calls, each a mean over the ranks.",
                     cold.count, warm.count);
    }
}
