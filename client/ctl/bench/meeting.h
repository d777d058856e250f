/*
 * The instances of one benchmark, one on each node. Their only channel is a small host group, in
 * which they compare flags and share how each part of the run ended.
 */
#ifndef XPD_CTL_BENCH_MEETING_H
#define XPD_CTL_BENCH_MEETING_H

#include "base/options.h"
#include "client/ctl/bench/measure.h"

#define XPD_TERMS_BYTES 2048

/* What the instances must agree on: a line such as "--tokens 1,16" for each flag. */
typedef struct {
    char text[XPD_TERMS_BYTES];
} xpd_terms_t;

/* Adds a switch, a number, a size, a list or a choice. */
void xpd_terms_add(xpd_terms_t *terms, const xpd_option_t *option);

typedef struct {
    xpd_group_t *group; /* NULL if there is no other instance. */
    int nodes;
    int64_t deadline_ns; /* Of the current wait, or 0. */
} xpd_meeting_t;

/* Waits for the other instances, and gives all one `nodes->name`. Close it even if this fails. */
xpd_status_t xpd_meeting_open(xpd_meeting_t *meeting, const char *name, const xpd_terms_t *terms,
                              xpd_nodes_t *nodes);

/*
 * Tells the others this instance's `status`, and fails if any has failed. Otherwise gives each of
 * the results node 0's setup, so that all print the same.
 */
xpd_status_t xpd_meeting_share(xpd_meeting_t *meeting, xpd_status_t status, xpd_result_t *results,
                               int count);

void xpd_meeting_close(xpd_meeting_t *meeting);

#endif
