/* The shippers, as the rest of the daemon sees them: a thread for each rail. */
#ifndef XPD_SERVER_SHIPPERS_SHIPPERS_H
#define XPD_SERVER_SHIPPERS_SHIPPERS_H

#include "server/arena.h"
#include "server/payload.h"
#include "server/peers/peer.h"
#include "server/state/group.h"
#include "server/transports/transport.h"

#include <network.pb-c.h>

/* shippers.c */
typedef enum {
    XPD_DROP_TRUNCATED,
    XPD_DROP_TOO_LONG,
    XPD_DROP_REPEATED,
    XPD_DROP_UNKNOWN_GROUP,
    XPD_DROP_MALFORMED,
    XPD_DROP_KINDS,
    XPD_KEEP = XPD_DROP_KINDS
} xpd_drop_t;

typedef struct {
    _Atomic uint64_t bytes_sent, bytes_received, dropped[XPD_DROP_KINDS];
} xpd_rail_counters_t;

/* Surveys the NICs, opens the rails and fills in xpd_self. No other thread may exist yet. */
xpd_status_t xpd_shippers_start(void);
/* Stops shipping, so that no group waits for its parcels to land. */
void xpd_shippers_abandon(void);
/* Once every group has gone. Also after a start that failed, or none. */
void xpd_shippers_stop(void);

extern xpd_nics_t xpd_nics; /* As surveyed at the start. */
/* The worker that needs a port accepted for it, or NULL. */
xpd_worker_t *xpd_shippers_stream(void);
/* By the index of xpd_self's rails. */
const xpd_rail_counters_t *xpd_rail_counters(uint32_t rail);

/* Of equally near RDMA rails takes the `turn`th; with none, the one for TCP. `gpu` may be NULL. */
uint32_t xpd_nearest_rail(const xpd_gpu_t *gpu, uint32_t turn);
/* Fails with what keeps that rail from the memory of the GPU, which it calls `name`. */
xpd_status_t xpd_check_direct_gpu(const xpd_gpu_t *gpu, uint32_t rail_index, const char *name);

/* For a group with other nodes, before its memory is made: sets its members' rails and its path. */
xpd_status_t xpd_shipping_choose_path(xpd_group_state_t *group);
/* Registers its memory and hands it to the rails. */
xpd_status_t xpd_shipping_open(xpd_group_state_t *group);

/* Call it before a publish. If a CPU rank's is long, or cores are spare, it ships as it goes. */
void xpd_shipping_prepare(const xpd_member_t *member, uint64_t bytes);

/*
 * Wakes the rails that have work because the member has taken that step. With no
 * core to spare, it gives them this one for a moment.
 */
void xpd_shipping_notify(const xpd_member_t *member, uint64_t epoch, uint32_t step);

/* After ranks were masked: stops waiting for their acknowledgements, here and on other nodes. */
void xpd_shipping_review(xpd_group_state_t *group);

/*
 * Waits until what the group has published has landed, or its readers have gone. Returns false if
 * the daemon is stopping and a transport still holds the group's memory, which must then not be
 * freed.
 */
bool xpd_shipping_close(xpd_group_state_t *group);

/* pipes.c: whole messages of pools, to and from each peer. Any thread may send. */
/* It runs on a rail's thread. The payload may be NULL, and stays the caller's. */
typedef void xpd_pipe_reader_t(xpd_peer_t *peer, const xpd_envelope_t *envelope,
                               xpd_payload_t *payload);
/* Call it before the shippers start. */
void xpd_pipes_listen(xpd_pipe_reader_t *reader);
/* Keeps a link to the peer up from now on. */
void xpd_pipe_open(xpd_peer_t *peer);
/*
 * Unless `pipe` is 0, the message is dropped once that is not the peer's. Otherwise it waits for
 * the link. Whatever is lost changes the pipe on both sides.
 */
void xpd_pipe_send(xpd_peer_t *peer, uint64_t pipe, const xpd_envelope_t *envelope,
                   xpd_payload_t *payload);

/* network_report.c: the peers and the devices, as statistics. */
/* Takes the groups' lock, and reads sysfs. */
Expertd__V1__NetworkReport *xpd_network_report(xpd_arena_t *arena);

/* probe_run.c: one run of a probe: messages of one size, on one link, in one mode. */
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
