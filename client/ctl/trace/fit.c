/*
 * Each sample estimates the offset, because all ranks meet at one time, and bounds it, because no
 * parcel arrives before it is published. The curve follows the estimates' median over stretches of
 * time, and is then bent wherever it would still break a bound.
 */
#include "client/ctl/trace/trace.h"

#include "base/wait.h"
#include "client/ctl/commands.h"

#include <math.h>
#include <stdlib.h>

#define MOST_DRIFT 500e-6 /* As fast as the kernel lets NTP slew a clock. */
#define STRETCH_SAMPLES 16
#define STRETCH_NS (100 * XPD_MS)
#define OWN_DRIFT_NS (2 * XPD_SECOND) /* A stretch this long shows its own drift. */

typedef struct xpd_knot knot_t;

static int by_meeting(const void *left, const void *right)
{
    return xpd_doubles_ascending(&((const xpd_sample_t *)left)->own.met,
                                 &((const xpd_sample_t *)right)->own.met);
}

static int by_own(const void *left, const void *right)
{
    return xpd_doubles_ascending(&((const knot_t *)left)->own, &((const knot_t *)right)->own);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, xpd_doubles_ascending);
    return values[count / 2];
}

static double offset_of(const xpd_sample_t *sample)
{
    return sample->placed.met - sample->own.met;
}

static double doubt_of(const xpd_sample_t *sample)
{
    return sample->placed.doubt + sample->own.doubt;
}

/* Beside operations, spans count only before or after them all, and if drift can explain them. */
static size_t drop_needless_spans(xpd_sample_t *samples, size_t count)
{
    size_t first = 0, last = count - 1, kept = 0;
    while (first < count && samples[first].span)
        first++;
    if (first == count)
        return count;
    while (samples[last].span)
        last--;
    const xpd_sample_t ends[] = {samples[first], samples[last]};
    for (size_t i = 0; i < count; i++) {
        const xpd_sample_t *end = &ends[i > last];
        bool plausible = fabs(offset_of(&samples[i]) - offset_of(end)) <=
                         MOST_DRIFT * fabs(samples[i].own.met - end->own.met);
        if (!samples[i].span || ((i < first || i > last) && plausible))
            samples[kept++] = samples[i];
    }
    return kept;
}

static double median_doubt(const xpd_sample_t *samples, size_t count, double *scratch)
{
    for (size_t i = 0; i < count; i++)
        scratch[i] = doubt_of(&samples[i]);
    return median(scratch, count);
}

static double find_drift(const xpd_sample_t *samples, size_t count, double *scratch)
{
    size_t slopes = 0, apart = (count + 1) / 2;
    for (size_t i = 0; i + apart < count; i++) {
        const xpd_sample_t *early = &samples[i], *late = early + apart;
        double gap = late->own.met - early->own.met;
        if (doubt_of(early) + doubt_of(late) < MOST_DRIFT * gap)
            scratch[slopes++] = (offset_of(late) - offset_of(early)) / gap;
    }
    return slopes ? fmax(-MOST_DRIFT, fmin(median(scratch, slopes), MOST_DRIFT)) : 0;
}

static knot_t knot_of_stretch(const xpd_sample_t *samples, size_t count, double drift,
                              double *scratch)
{
    double middle = samples[count / 2].own.met, low = -INFINITY, high = INFINITY;
    double usual_doubt = median_doubt(samples, count, scratch);
    size_t estimates = 0;
    for (const xpd_sample_t *sample = samples; sample < samples + count; sample++) {
        double drifted = drift * (sample->own.met - middle);
        if (doubt_of(sample) <= usual_doubt)
            scratch[estimates++] = offset_of(sample) - drifted;
        if (!sample->span) {
            low = fmax(low, sample->placed.published - sample->own.arrived - drifted);
            high = fmin(high, sample->placed.arrived - sample->own.published - drifted);
        }
    }
    double offset = fmax(fmin(low, high), fmin(median(scratch, estimates), fmax(low, high)));
    return (knot_t){middle, middle + offset, -INFINITY, INFINITY};
}

static knot_t moved(knot_t knot, double own, double drift)
{
    knot.placed += (own - knot.own) * (1 + drift);
    knot.own = own;
    return knot;
}

static void follow_estimates(xpd_curve_t *curve, const xpd_sample_t *samples, size_t count,
                             double *scratch)
{
    curve->drift = find_drift(samples, count, scratch);
    for (size_t first = 0, end; first < count; first = end) {
        end = first + STRETCH_SAMPLES;
        while (end < count && samples[end].own.met - samples[first].own.met < STRETCH_NS)
            end++;
        if (end + STRETCH_SAMPLES > count)
            end = count;
        double from = samples[first].own.met, to = samples[end - 1].own.met, drift = curve->drift;
        if (to - from >= OWN_DRIFT_NS)
            drift = find_drift(samples + first, end - first, scratch);
        knot_t middle = knot_of_stretch(samples + first, end - first, drift, scratch);
        if (first == 0)
            curve->knots[curve->count++] = moved(middle, from, drift);
        curve->knots[curve->count++] = middle;
        if (end == count)
            curve->knots[curve->count++] = moved(middle, to, drift);
    }
}

static void obey_bounds(xpd_curve_t *curve, const xpd_sample_t *samples, size_t count)
{
    knot_t *knots = curve->knots, *end = knots + curve->count;
    for (const xpd_sample_t *sample = samples; sample < samples + count; sample++) {
        if (sample->span)
            continue;
        double published = sample->own.published, arrived = sample->own.arrived;
        *end++ =
            (knot_t){published, xpd_curve_at(curve, published), -INFINITY, sample->placed.arrived};
        *end++ =
            (knot_t){arrived, xpd_curve_at(curve, arrived), sample->placed.published, INFINITY};
    }
    qsort(knots, (size_t)(end - knots), sizeof *knots, by_own);
    size_t kept = 0;
    for (const knot_t *knot = knots; knot < end; knot++) {
        if (kept == 0 || knot->own > knots[kept - 1].own)
            knots[kept++] = *knot;
        knots[kept - 1].lowest = fmax(knots[kept - 1].lowest, knot->lowest);
        knots[kept - 1].highest = fmin(knots[kept - 1].highest, knot->highest);
    }
    curve->count = kept;
    /* Time never runs backwards, so a lower bound also holds later, and an upper bound earlier. */
    double limit = -INFINITY;
    for (size_t i = 0; i < kept; i++)
        limit = knots[i].placed = fmax(limit, fmax(knots[i].placed, knots[i].lowest));
    for (size_t i = kept; i-- > 0;)
        limit = knots[i].placed = fmin(limit, fmin(knots[i].placed, knots[i].highest));
}

xpd_status_t xpd_curve_fit(xpd_sample_t *samples, size_t count, xpd_curve_t *curve)
{
    *curve = (xpd_curve_t){.knots = calloc(3 * count + 2, sizeof *curve->knots)};
    double *scratch = calloc(count, sizeof *scratch);
    if (!curve->knots || !scratch) {
        free(scratch);
        return xpd_fail(XPD_ERR_NO_MEMORY, "no memory to align %zu records", count);
    }
    qsort(samples, count, sizeof *samples, by_meeting);
    count = drop_needless_spans(samples, count);
    follow_estimates(curve, samples, count, scratch);
    obey_bounds(curve, samples, count);
    free(scratch);
    return XPD_OK;
}

double xpd_curve_at(const xpd_curve_t *curve, double own)
{
    if (curve->count == 0)
        return own;
    const knot_t *low = curve->knots, *high = low + curve->count - 1;
    if (own <= low->own || own >= high->own) {
        const knot_t *end = own <= low->own ? low : high;
        return end->placed + (own - end->own) * (1 + curve->drift);
    }
    while (high - low > 1) {
        const knot_t *middle = low + (high - low) / 2;
        *(middle->own <= own ? &low : &high) = middle;
    }
    double along = (own - low->own) / (high->own - low->own);
    return fmin(low->placed + (high->placed - low->placed) * along, high->placed);
}
