/* hot_expert */
#include "client/ctl/diagnose/calls.h"
#include "client/ctl/diagnose/inquiry.h"
#include "client/ctl/report_text.h"

#include <math.h>
#include <stdlib.h>

#define FACTOR 2
#define DEVIATIONS 5
#define FEW_ROWS 3 /* Small counts have longer tails than deviations allow for. */
#define HALF_LIFE 256.0
#define MOST_FINDINGS 4

typedef struct {
    uint32_t expert, rank;
    double rows; /* In one recent dispatch. */
} load_t;

/* The sum of the weights that recent_rows gives to the rank's dispatches. */
static double recent_dispatches(const xpd_rank_report_t *member)
{
    const Expertd__V1__OperationStats *stats = xpd_stats_of(member, "dispatch", "");
    double count = stats && stats->total ? (double)stats->total->count : 0;
    return (HALF_LIFE + 1) * (1 - exp2(-floor(count / HALF_LIFE))) + fmod(count, HALF_LIFE);
}

static size_t list_loads(const xpd_inquiry_t *inquiry, load_t *loads)
{
    size_t count = 0;
    for (uint32_t rank = 0; rank < inquiry->ranks; rank++) {
        const xpd_rank_report_t *member = inquiry->group->members[rank];
        double dispatches = recent_dispatches(member);
        for (size_t i = 0; dispatches > 0 && i < member->n_experts && count < XPD_MAX_EXPERTS; i++)
            loads[count++] = (load_t){member->experts[i]->expert, rank,
                                      (double)member->experts[i]->recent_rows / dispatches};
    }
    return count;
}

static int heaviest_first(const void *first, const void *second)
{
    const load_t *a = first, *b = second;
    if (a->rows != b->rows)
        return a->rows < b->rows ? 1 : -1;
    return (a->expert > b->expert) - (a->expert < b->expert);
}

/* By the chance of one batch and not of their sum, because a benchmark repeats its batch. */
static bool is_hot(double rows, double mean)
{
    return rows >= FACTOR * mean && rows >= mean + DEVIATIONS * sqrt(mean) + FEW_ROWS;
}

void xpd_find_hot_experts(xpd_inquiry_t *inquiry)
{
    load_t *loads = xpd_inquiry_alloc(inquiry, XPD_MAX_EXPERTS, sizeof *loads);
    size_t count = loads ? list_loads(inquiry, loads) : 0;
    if (count < 2)
        return;
    qsort(loads, count, sizeof *loads, heaviest_first);
    double total = 0, of_rank[XPD_MAX_RANKS] = {0};
    for (size_t i = 0; i < count; i++) {
        total += loads[i].rows;
        of_rank[loads[i].rank] += loads[i].rows;
    }
    for (const load_t *load = loads; load < loads + count && load < loads + MOST_FINDINGS; load++) {
        double mean = fmax(total - load->rows, 0) / (double)(count - 1);
        if (!is_hot(load->rows, mean))
            break;
        xpd_find(inquiry, "hot_expert", "Expert %u, on %s, gets %.0f%% of all rows.", load->expert,
                 xpd_say_rank(inquiry, load->rank).text, 100 * load->rows / total);
        xpd_field_number(inquiry, "expert", load->expert);
        xpd_field_culprit(inquiry, load->rank);
        xpd_field_number(inquiry, "rows", load->rows);
        xpd_evidence(inquiry,
                     "Of late it gets %.0f rows a dispatch, and the other %zu get %.1f each.",
                     load->rows, count - 1, mean);
        xpd_evidence(inquiry, "Its rank gets %.0f%% of all rows.",
                     100 * of_rank[load->rank] / total);
        xpd_next_step(inquiry,
                      "Place it beside cold experts with a placement table, or copy it and "
                      "split its tokens. Give padding tokens the id -1.");
    }
}
