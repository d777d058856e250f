/*
 * Puts the ranks' clocks on one timeline, from their records alone. A node's CPU ranks share a
 * clock, and each GPU has its own.
 */
#ifndef XPD_CLIENT_CTL_TRACE_CLOCKS_H
#define XPD_CLIENT_CTL_TRACE_CLOCKS_H

#include "client/ctl/report_source.h"

typedef struct xpd_timeline xpd_timeline_t;
typedef struct xpd_clock xpd_clock_t;

/* Free it even if this fails. It points into the report. */
xpd_status_t xpd_timeline_make(const Expertd__V1__Report *report, xpd_timeline_t **made);
void xpd_timeline_free(xpd_timeline_t *timeline);

/* How many sets of clocks share no operation or span. The sets are made to end together. */
int xpd_timeline_islands(const xpd_timeline_t *timeline);

/* NULL if no rank on that clock has a sound record or span. */
const xpd_clock_t *xpd_timeline_clock(const xpd_timeline_t *timeline,
                                      const xpd_whole_group_t *group, uint32_t rank);

/* Nanoseconds since the timeline's first stamp. A later stamp never gets an earlier time. */
int64_t xpd_clock_time(const xpd_clock_t *clock, uint64_t stamp);

/* Whether its stamps are in order. The others are left out. */
bool xpd_record_is_sound(const Expertd__V1__Record *record);
bool xpd_span_is_sound(const Expertd__V1__Span *span);

/* When it stopped waiting for ranks, and began to wait only for the network. */
uint64_t xpd_record_peers_came(const Expertd__V1__Record *record);
/* The rank whose publish it awaited longest, or -1. */
int64_t xpd_record_last_rank(const Expertd__V1__Record *record);

#endif
