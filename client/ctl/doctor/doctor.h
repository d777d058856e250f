/* The doctor's families of checks. */
#ifndef XPD_CLIENT_CTL_DOCTOR_DOCTOR_H
#define XPD_CLIENT_CTL_DOCTOR_DOCTOR_H

#include "base/error.h"
#include "base/gpu.h"
#include "client/ctl/rpc.h"

#include <cJSON.h>
#include <expertd.pb-c.h>
#include <network.pb-c.h>
#include <stdbool.h>

/* checks.c: the doctor's checks, and what they came to. */
typedef enum { XPD_PASS, XPD_WARN, XPD_FAIL, XPD_SKIP, XPD_VERDICTS } xpd_verdict_t;

typedef struct {
    cJSON *list; /* With --json. Otherwise each check is printed as it comes. */
    int counts[XPD_VERDICTS];
    bool incomplete; /* For want of memory. */
} xpd_checks_t;

/* `subject` may be empty. Warnings and failures have a `remedy`; the others, NULL. */
void xpd_judge(xpd_checks_t *checks, const char *name, const char *subject, xpd_verdict_t verdict,
               const char *remedy, const char *evidence, ...) __attribute__((format(printf, 6, 7)));

/* Adds figures to the last check's JSON, in bytes a second. `expected` is 0 if unknown. */
void xpd_checks_add_rates(xpd_checks_t *checks, double measured, double expected);

void xpd_checks_open(xpd_checks_t *checks, bool json);
/* Prints the JSON or the totals, and returns the exit status. */
int xpd_checks_close(xpd_checks_t *checks);

/*
 * facts.c
 * What the doctor knows of a daemon and of its own process. Children gather it, because the
 * self-test forks, which a process may not do once it has started gRPC or CUDA.
 */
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

#define XPD_NO_PEERS "the daemon runs without --peers"

/* gpus.c: gpu, mps, peer_access and gpudirect. */
void xpd_doctor_gpus(xpd_checks_t *checks, const xpd_facts_t *facts);
/* Why no group of this daemon's would take the direct path, or NULL if its GPUs decide that. */
const char *xpd_doctor_no_direct(const xpd_facts_t *facts);

/* network.c: rdma, gid, memlock and peers. */
void xpd_doctor_network(xpd_checks_t *checks, const xpd_facts_t *facts);

/* nvlink.c: bytes a second on the GPU's active links to the other or to a switch; 0 if unknown. */
double xpd_nvlink_rate(const xpd_gpu_t *gpu, const xpd_gpu_t *other);

/*
 * The self-test. links.c probes the links, pairs.c copies between GPUs, and groups.c runs groups on
 * the daemon at `socket`.
 */
void xpd_doctor_test_pairs(xpd_checks_t *checks, const xpd_facts_t *facts);
void xpd_doctor_test_links(xpd_checks_t *checks, const xpd_facts_t *facts);
void xpd_doctor_test_groups(xpd_checks_t *checks, const xpd_facts_t *facts, const char *socket);

/* crossover.c */
void xpd_doctor_time_lines(xpd_checks_t *checks, const xpd_facts_t *facts);

#endif
