/* This node's report, and the metrics that are views of it. */
#ifndef XPD_SERVER_METRICS_METRICS_H
#define XPD_SERVER_METRICS_METRICS_H

#include "base/options.h"
#include "server/arena.h"

#include <report.pb-c.h>

/* report.c: all that this node knows of its groups and network. Calls and dumps use it too. */
/* Of the groups named `group`, or all if that is empty, with up to `records` for each rank. */
Expertd__V1__NodeReport *xpd_node_report(xpd_arena_t *arena, const char *group, uint32_t records);

/* http.c: serves /metrics, on a thread of its own that waits for no one scraper. */
/* Logs where it serves. */
xpd_status_t xpd_metrics_start(xpd_address_t address);
/* Call it after a failed start too. Does nothing without any. */
void xpd_metrics_stop(void);

/* page.c: Prometheus's text format. Samples come in any order, and those of one series merge. */
typedef enum {
    XPD_COUNTER,
    XPD_GAUGE,
    XPD_PEAK, /* A gauge whose samples merge to their greatest. The others add up. */
    XPD_HISTOGRAM
} xpd_family_type_t;

#define XPD_FAMILY_LABELS 4

typedef struct {
    const char *name; /* Without "expertd_". */
    xpd_family_type_t type;
    const char *labels; /* Their names, split by spaces. */
    const char *help;
} xpd_family_t;

typedef struct {
    xpd_arena_t arena;
    struct xpd_sample *samples;
    size_t count;
} xpd_page_t;

/* The values of a family's labels. */
#define XPD_LABELS(...) ((const char *const[XPD_FAMILY_LABELS]){__VA_ARGS__})

void xpd_page_add(xpd_page_t *page, const xpd_family_t *family, const char *const *labels,
                  double value);
/* Borrows buckets that are those of OperationStats. */
void xpd_page_add_histogram(xpd_page_t *page, const xpd_family_t *family, const char *const *labels,
                            double sum, const uint64_t *buckets, size_t count);

/* Frees the page, and returns its text for free(), or NULL if there is no memory. */
char *xpd_page_finish(xpd_page_t *page, size_t *bytes);

/* The metrics, as views of this node's report. docs/metrics.md lists them, with their bounds. */
void xpd_metrics_add_groups(xpd_page_t *page, const Expertd__V1__NodeReport *node);
void xpd_metrics_add_pools(xpd_page_t *page, const Expertd__V1__NodeReport *node);
/* The daemon itself, its peers and its devices. */
void xpd_metrics_add_node(xpd_page_t *page, const Expertd__V1__NodeReport *node);

static inline double xpd_seconds(uint64_t ns)
{
    return (double)ns / 1e9;
}

#endif
