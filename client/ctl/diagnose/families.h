/* The families of findings, one to a file. */
#ifndef XPD_CLIENT_CTL_DIAGNOSE_FAMILIES_H
#define XPD_CLIENT_CTL_DIAGNOSE_FAMILIES_H

#include "client/ctl/diagnose/calls.h"

void xpd_find_failure(xpd_inquiry_t *inquiry);
void xpd_find_masks(xpd_inquiry_t *inquiry);
void xpd_find_stalls(xpd_inquiry_t *inquiry);
void xpd_find_late_ranks(xpd_inquiry_t *inquiry, const xpd_calls_t *calls);
void xpd_find_slow_links(xpd_inquiry_t *inquiry);
void xpd_find_slow_paths(xpd_inquiry_t *inquiry);
void xpd_find_cold_starts(xpd_inquiry_t *inquiry, const xpd_calls_t *calls);
void xpd_find_hot_experts(xpd_inquiry_t *inquiry);

/* Of nodes, whatever their groups. */
void xpd_find_nic_faults(xpd_inquiry_t *inquiry);

#endif
