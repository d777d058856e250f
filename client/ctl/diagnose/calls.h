/* The ranks' records, lined up so that one call can be compared across ranks. */
#ifndef XPD_CLIENT_CTL_DIAGNOSE_CALLS_H
#define XPD_CLIENT_CTL_DIAGNOSE_CALLS_H

#include "client/ctl/diagnose/diagnose.h"
#include "client/ctl/diagnose/inquiry.h"

/* One rank's part in one call. Exactly one of `record` and `span` is set, if it took part. */
typedef struct {
    const Expertd__V1__Record *record, *before; /* The second is of the epoch before, or NULL. */
    const Expertd__V1__Span *span;
} xpd_part_t;

/* The operations of one kind, or the spans with one label, that all ranks recorded. */
typedef struct xpd_series {
    struct xpd_series *next;
    const char *name;
    bool marked;
    size_t count;
    xpd_part_t *parts; /* [count][ranks], oldest first. */
} xpd_series_t;

typedef struct {
    xpd_series_t *series;
    size_t operations, marked_calls;
} xpd_calls_t;

xpd_calls_t xpd_calls_line_up(xpd_inquiry_t *inquiry);

/* How long the rank was in the call. */
double xpd_part_ns(const xpd_part_t *part);
/* 0 if the stamps are out of order. */
double xpd_between(uint64_t from_ns, uint64_t to_ns);

/* Sorts the values, and returns the one that far along, rounding down. 0 if there is none. */
double xpd_quantile(double *values, size_t count, double share);

/* combine, or marked call "attention" */
xpd_words_t xpd_say_call(const xpd_series_t *series);

/* The families of findings, one to a file. */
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
