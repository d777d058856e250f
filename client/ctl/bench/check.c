#include "client/ctl/bench/rank.h"

#include "proto/shape.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define wrong(...) xpd_fail(XPD_ERR_MISMATCH, __VA_ARGS__)

/* One row's worth of each. */
typedef struct {
    uint8_t row[XPD_MAX_HIDDEN * sizeof(float)];
    uint8_t scales[XPD_POOL_SCALE_BYTES(XPD_MAX_HIDDEN)];
    float got[XPD_MAX_HIDDEN];
    double sum[XPD_MAX_HIDDEN], magnitude[XPD_MAX_HIDDEN];
} scratch_t;

static xpd_status_t check_counts(const xpd_workload_t *work, int set)
{
    const xpd_routing_t *routing = &work->routing;
    const int32_t *counts = (const int32_t *)work->host[XPD_ARRAY_COUNTS];
    const int32_t *offsets = (const int32_t *)work->host[XPD_ARRAY_OFFSETS];
    int first = routing->first_expert[work->rank];
    for (int e = 0, offset = 0; e < xpd_routing_local_experts(routing, work->rank); e++) {
        int32_t count = routing->counts[set * work->cell.experts + first + e];
        if (counts[e] != count)
            return wrong("expert %d has a count of %d, not %d", first + e, counts[e], count);
        if (work->bytes[XPD_ARRAY_OFFSETS] && offsets[e] != offset)
            return wrong("expert %d starts at row %d, not %d", first + e, offsets[e], offset);
        offset += count;
    }
    return XPD_OK;
}

static xpd_status_t check_row(const xpd_workload_t *work, size_t row, const scratch_t *expected)
{
    const xpd_pool_t *pool = &work->pool;
    for (size_t at = 0; at < pool->scale_bytes; at += 4) {
        size_t length = pool->scale_bytes - at < 4 ? pool->scale_bytes - at : 4;
        size_t index = xpd_workload_scale_index(work, row, at / 4);
        uint32_t got = 0, want = 0;
        memcpy(&got, work->host[XPD_ARRAY_SCALES] + index * 4, length);
        memcpy(&want, expected->scales + at, length);
        if (got != want)
            return wrong("scale word %zu is 0x%08x, not 0x%08x", at / 4, got, want);
    }
    const uint8_t *got = work->host[XPD_ARRAY_ROWS] + row * pool->sent_bytes;
    if (memcmp(got, expected->row, pool->sent_bytes) == 0)
        return XPD_OK;
    size_t at = 0;
    while (got[at] == expected->row[at])
        at++;
    return wrong("byte %zu is 0x%02x, not 0x%02x", at, got[at], expected->row[at]);
}

/* The ids and weights that come with a BY_TOKEN row. */
static xpd_status_t check_choices(const xpd_workload_t *work, size_t row,
                                  const xpd_choice_t *choices)
{
    int top_k = work->cell.top_k, first = work->routing.first_expert[work->rank];
    const int64_t *ids = (const int64_t *)work->host[XPD_ARRAY_LOCAL_IDS] + row * top_k;
    const float *weights = (const float *)work->host[XPD_ARRAY_LOCAL_WEIGHTS] + row * top_k;
    for (int k = 0; k < top_k; k++) {
        bool local = work->routing.owner[choices[k].expert] == work->rank;
        int id = local ? choices[k].expert - first : -1;
        float weight = local ? choices[k].weight : 0;
        if (ids[k] != id || weights[k] != weight)
            return wrong("choice %d has id %lld and weight %g, not %d and %g", k, (long long)ids[k],
                         weights[k], id, weight);
    }
    return XPD_OK;
}

/* Whether an earlier choice of the token already has this one's row. */
static bool shares_row(const xpd_workload_t *work, const xpd_choice_t *choices, int k)
{
    const int32_t *owner = work->routing.owner;
    for (int i = 0; i < k && work->cell.layout == XPD_LAYOUT_BY_TOKEN; i++)
        if (owner[choices[i].expert] == owner[choices[k].expert])
            return true;
    return false;
}

static xpd_status_t check_arrival(const xpd_workload_t *work, int set, int source, int token,
                                  scratch_t *scratch)
{
    const xpd_choice_t *choices = xpd_routing_choices(&work->routing, set, source, token);
    xpd_pool_sent(&work->pool, xpd_pool_token(&work->pool, set, source, token), scratch->row,
                  scratch->scales);
    for (int k = 0; k < work->cell.top_k; k++) {
        if (work->routing.owner[choices[k].expert] != work->rank || shares_row(work, choices, k))
            continue;
        size_t row = (size_t)choices[k].row;
        xpd_status_t status = check_row(work, row, scratch);
        if (status == XPD_OK && work->cell.layout == XPD_LAYOUT_BY_TOKEN)
            status = check_choices(work, row, choices);
        if (status != XPD_OK)
            return wrong("dispatched row %zu (rank %d's token %d, for expert %d): %s", row, source,
                         token, choices[k].expert, xpd_last_error());
    }
    return XPD_OK;
}

static void add_expert_rows(const xpd_workload_t *work, const xpd_choice_t *choices,
                            scratch_t *scratch)
{
    size_t hidden = (size_t)work->cell.hidden;
    memset(scratch->sum, 0, hidden * sizeof(double));
    memset(scratch->magnitude, 0, hidden * sizeof(double));
    for (int k = 0; k < work->cell.top_k; k++) {
        if (shares_row(work, choices, k))
            continue;
        int rank = work->routing.owner[choices[k].expert];
        size_t block = xpd_pool_expert_row(&work->pool, rank, (size_t)choices[k].row);
        const float *row = xpd_pool_floats(&work->pool, block);
        double weight = work->cell.layout == XPD_LAYOUT_BY_TOKEN ? 1 : choices[k].weight;
        for (size_t c = 0; c < hidden; c++) {
            scratch->sum[c] += weight * row[c];
            scratch->magnitude[c] += fabs(weight * row[c]);
        }
    }
}

static xpd_status_t check_sum(const xpd_workload_t *work, int set, int token, scratch_t *scratch)
{
    static const double roundoff[] = {
        [XPD_BF16] = 0x1p-8, [XPD_FP16] = 0x1p-11, [XPD_FP32] = 0x1p-24};
    const xpd_cell_t *cell = &work->cell;
    /* Each stage rounds to the dtype once, and makes a float32 addition for each choice at most. */
    double stages = cell->node_folding ? 3 : 2;
    double tolerance = stages * 1.005 * (roundoff[cell->dtype] + cell->top_k * roundoff[XPD_FP32]);
    if (cell->fp8_combine) /* All but the last round again. No term is near its block's floor. */
        tolerance += (stages - 1) * 1.1 * 0x1p-4;
    add_expert_rows(work, xpd_routing_choices(&work->routing, set, work->rank, token), scratch);
    xpd_widen(cell->dtype, work->host[XPD_ARRAY_COMBINED] + token * work->pool.plain_bytes,
              (size_t)cell->hidden, scratch->got);
    for (int c = 0; c < cell->hidden; c++)
        if (!(fabs(scratch->got[c] - scratch->sum[c]) <= tolerance * scratch->magnitude[c]))
            return wrong("combined token %d: channel %d is %g, not %g", token, c, scratch->got[c],
                         scratch->sum[c]);
    return XPD_OK;
}

static xpd_status_t check_all(const xpd_workload_t *work, int set, scratch_t *scratch)
{
    XPD_TRY(check_counts(work, set));
    for (int source = 0; source < work->cell.ranks; source++)
        for (int token = 0; token < work->cell.tokens; token++)
            XPD_TRY(check_arrival(work, set, source, token, scratch));
    for (int token = 0; token < work->cell.tokens; token++)
        XPD_TRY(check_sum(work, set, token, scratch));
    return XPD_OK;
}

xpd_status_t xpd_workload_check(const xpd_workload_t *work, int set)
{
    scratch_t *scratch = malloc(sizeof *scratch);
    if (!scratch)
        return xpd_fail(XPD_ERR_NO_MEMORY, "no memory to check the results");
    xpd_status_t status = check_all(work, set, scratch);
    free(scratch);
    return status == XPD_OK ? XPD_OK : wrong("wrong result for set %d: %s", set, xpd_last_error());
}
