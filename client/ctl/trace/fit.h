/* Finds the curve from one clock's time to the timeline's. Times are nanoseconds. */
#ifndef XPD_CLIENT_CTL_TRACE_FIT_H
#define XPD_CLIENT_CTL_TRACE_FIT_H

#include "base/error.h"

#include <stdbool.h>

/* What some ranks saw of one operation or span. */
typedef struct {
    double published; /* The last of their publishes. */
    double arrived;   /* The first time that one of them had every parcel. */
    double met;       /* When the last rank of all published, give or take `doubt`. */
    double doubt;
} xpd_view_t;

/* One operation or span, by the clock and by the clocks that are on the timeline already. */
typedef struct {
    xpd_view_t own, placed;
    bool span; /* It may not be a collective at all, so it counts for less. */
} xpd_sample_t;

/* Straight between its knots. Beyond them, the offset changes by `drift`. */
typedef struct {
    struct xpd_knot {
        double own, placed, lowest, highest;
    } * knots;
    size_t count;
    double drift;
} xpd_curve_t;

/* Needs at least one sample, and reorders them. Free the knots with free(). */
xpd_status_t xpd_curve_fit(xpd_sample_t *samples, size_t count, xpd_curve_t *curve);

/* A curve with no knots changes nothing. */
double xpd_curve_at(const xpd_curve_t *curve, double own);

#endif
