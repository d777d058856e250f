/* One run of a probe: messages of one size, on one link, in one mode. */
#ifndef XPD_SERVER_SHIPPERS_PROBE_RUN_H
#define XPD_SERVER_SHIPPERS_PROBE_RUN_H

#include "server/peers/peer.h"

typedef struct {
    xpd_peer_t *peer;
    uint32_t rail, far_rail;
    uint32_t bytes, messages;
    int64_t interval_ns; /* 0 for a burst. */
    int64_t timeout_ns;
    const atomic_bool *abandoned;
    bool on_gpus;
} xpd_probe_plan_t;

typedef struct {
    uint32_t answered;
    int64_t *round_trips; /* The caller gives room for each message's. */
    int64_t elapsed_ns;   /* From the first send to the last answer. */
} xpd_probe_result_t;

/*
 * Hands the run to its rail, and waits. One thread at a time may call it. It fails with
 * XPD_ERR_MISMATCH for wrong data, and even then the result holds what went before; or with
 * XPD_ERR_UNSUPPORTED if either rail has no GPU for it.
 */
xpd_status_t xpd_probe_run(const xpd_probe_plan_t *plan, xpd_probe_result_t *result);

#endif
