/* The parcels in a group's records, summed up for each link that they took. */
#ifndef XPD_CLIENT_CTL_DIAGNOSE_LINKS_H
#define XPD_CLIENT_CTL_DIAGNOSE_LINKS_H

#include "client/ctl/diagnose/calls.h"

typedef struct {
    const char *node, *device;
    const Expertd__V1__DeviceStats *stats; /* NULL if its node did not reply. */
} xpd_link_end_t;

/* One direction of a link. Of each operation, the parcel that took longest counts. */
typedef struct {
    size_t parcels;
    size_t delayed; /* Those that took the floor longer than their size allows. */
    size_t awaited; /* Those of them for which a rank waited that long. */
    /* Their median delay, spread over all parcels, so that one long pause counts for little. */
    double typical_loss_ns;
    double mean_ns, best_ns, mean_bytes;
} xpd_way_t;

typedef struct {
    xpd_link_end_t ends[2];
    xpd_way_t ways[2]; /* From that end. */
    double floor_ns;
} xpd_link_t;

/* Returns how many there are. */
size_t xpd_links_measure(xpd_inquiry_t *inquiry, xpd_link_t **links);

/* Orders them like strcmp(). */
int xpd_link_end_compare(const xpd_link_end_t *a, const xpd_link_end_t *b);

#endif
