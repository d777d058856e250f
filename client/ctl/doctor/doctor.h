/* The doctor's families of checks. */
#ifndef XPD_CTL_DOCTOR_DOCTOR_H
#define XPD_CTL_DOCTOR_DOCTOR_H

#include "client/ctl/doctor/checks.h"
#include "client/ctl/doctor/facts.h"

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

#endif
