/*
 * What the doctor knows of a daemon and of its own process. Children gather it, because the
 * self-test forks, which a process may not do once it has started gRPC or CUDA.
 */
#ifndef XPD_CTL_DOCTOR_FACTS_H
#define XPD_CTL_DOCTOR_FACTS_H

#include "base/gpu.h"
#include "client/ctl/rpc_command.h"

#include <expertd.pb-c.h>
#include <network.pb-c.h>

typedef struct {
    int count;
    char uuids[XPD_MAX_GPUS][XPD_UUID_TEXT];
    bool mps;
} xpd_own_gpus_t;

typedef struct {
    const xpd_rpc_flags_t *flags;
    Expertd__V1__StatusResponse *status;
    Expertd__V1__InspectResponse *daemon;
    bool same_machine;
    xpd_own_gpus_t own; /* None on another machine. */
} xpd_facts_t;

/* Free them even if this fails. */
xpd_status_t xpd_facts_gather(xpd_facts_t *facts, const xpd_rpc_flags_t *flags);
void xpd_facts_free(xpd_facts_t *facts);

/* As xpd_ctl_call(), but in a child. */
xpd_status_t xpd_facts_ask(const xpd_facts_t *facts, double timeout_s, const xpd_rpc_t *rpc,
                           ProtobufCMessage **reply);

bool xpd_facts_daemon_has(const xpd_facts_t *facts, const char *uuid);
bool xpd_facts_rdma(const xpd_facts_t *facts);

#endif
