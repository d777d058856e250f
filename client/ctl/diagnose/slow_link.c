/* slow_link */
#include "client/ctl/diagnose/calls.h"
#include "client/ctl/diagnose/inquiry.h"
#include "client/ctl/diagnose/links.h"
#include "client/ctl/report_text.h"

#include <math.h>

#define LEAST_PARCELS 5
#define STEADY_PART 0.75    /* Of the parcels. */
#define OCCASIONAL_PART 0.1 /* Likewise. */
#define OCCASIONAL_FLOORS 4 /* What their delays must then come to, as a mean over all. */
#define AWAITED_PART 0.25   /* Of those delayed. A delay that computing hides costs nothing. */
#define FAR 4

static bool is_slow(const xpd_link_t *link, int from)
{
    const xpd_way_t *way = &link->ways[from];
    if (way->delayed < LEAST_PARCELS || (double)way->awaited < AWAITED_PART * (double)way->delayed)
        return false;
    double part = (double)way->delayed / (double)way->parcels;
    return part >= STEADY_PART ||
           (part >= OCCASIONAL_PART && way->typical_loss_ns >= OCCASIONAL_FLOORS * link->floor_ns);
}

static double slowness(const xpd_link_t *link, int from)
{
    return is_slow(link, from) ? link->ways[from].typical_loss_ns : 0;
}

static int slower_way(const xpd_link_t *link)
{
    return slowness(link, 1) > slowness(link, 0);
}

static bool is_sign_of_congestion(const Expertd__V1__PortCounter *counter)
{
    return xpd_counts_trouble(counter) && counter->per_second >= 1 && isfinite(counter->per_second);
}

/* Returns whether any rise. Adds them as evidence if there is an `inquiry`. */
static bool rising_counters(const xpd_link_t *link, xpd_inquiry_t *inquiry)
{
    bool any = false;
    for (const xpd_link_end_t *end = link->ends; end < link->ends + 2; end++) {
        for (size_t i = 0; end->stats && i < end->stats->n_counters; i++) {
            const Expertd__V1__PortCounter *counter = end->stats->counters[i];
            if (!is_sign_of_congestion(counter))
                continue;
            any = true;
            if (inquiry)
                xpd_evidence(inquiry, "On %s of node %s, %s rises by %.0f a second.", end->device,
                             end->node, counter->name, counter->per_second);
        }
    }
    return any;
}

static void describe_way(xpd_inquiry_t *inquiry, const xpd_link_t *link, int from)
{
    const xpd_way_t *way = &link->ways[from];
    if (!way->parcels)
        return;
    xpd_evidence(inquiry,
                 "From %s to %s, parcels of %.3g kB take a mean of %s (%.2g GB/s) and %s at best. "
                 "%zu of %zu took longer than their size explains.",
                 link->ends[from].node, link->ends[!from].node, way->mean_bytes / 1e3,
                 XPD_TIME(way->mean_ns), way->mean_bytes / fmax(way->mean_ns, 1),
                 XPD_TIME(way->best_ns), way->delayed, way->parcels);
}

/* `own` is the end that the finding calls its node. */
static void report(xpd_inquiry_t *inquiry, const xpd_link_t *link, int own)
{
    int from = slower_way(link);
    const xpd_way_t *way = &link->ways[from], *back = &link->ways[!from];
    const xpd_link_end_t *a = &link->ends[from], *b = &link->ends[!from];
    /* A steady delay shows as half each way, wherever it is. So only a contrast gives the way. */
    bool one_way = back->parcels >= LEAST_PARCELS && FAR * back->mean_ns < way->mean_ns;
    bool congested = rising_counters(link, NULL) || FAR * way->best_ns < way->mean_ns;
    xpd_find(inquiry, "slow_link", "The link %s node %s (%s) %s node %s (%s) is %s.",
             one_way ? "from" : "between", a->node, a->device, one_way ? "to" : "and", b->node,
             b->device, congested ? "congested" : "steadily slow");
    xpd_field_text(inquiry, "node", link->ends[own].node);
    xpd_field_text(inquiry, "nic", link->ends[own].device);
    xpd_field_text(inquiry, "peer_node", link->ends[!own].node);
    xpd_field_text(inquiry, "peer_nic", link->ends[!own].device);
    xpd_field_text(inquiry, "direction",
                   !one_way      ? "unknown"
                   : own == from ? "to_peer"
                                 : "from_peer");
    xpd_field_text(inquiry, "cause", congested ? "congested" : "steady");
    xpd_field_number(inquiry, "mean_ns", way->mean_ns);
    xpd_field_number(inquiry, "best_ns", way->best_ns);
    xpd_field_number(inquiry, "bytes_per_second", 1e9 * way->mean_bytes / fmax(way->mean_ns, 1));
    describe_way(inquiry, link, from);
    describe_way(inquiry, link, !from);
    rising_counters(link, inquiry);
    if (!one_way)
        xpd_evidence(inquiry, "Without a common clock, a steady delay in one direction shows as "
                              "half of it in each.");
    xpd_next_step(inquiry, "Run expertctl probe on node %s. %s", a->node,
                  congested ? "Look for other traffic, rate limits and losses on the path, and on "
                              "RoCE check ECN and PFC. A lower --in-flight shortens bursts."
                            : "Check both ports' rates and the route, and that both daemons have "
                              "a core to run on.");
}

/* Which end of the link that is, or -1. */
static int end_of(const xpd_link_t *link, const xpd_link_end_t *end)
{
    for (int i = 0; i < 2; i++)
        if (xpd_link_end_compare(&link->ends[i], end) == 0)
            return i;
    return -1;
}

static size_t count_at(const xpd_link_t *links, size_t count, const xpd_link_end_t *end)
{
    size_t found = 0;
    for (size_t i = 0; i < count; i++)
        found += end_of(&links[i], end) >= 0;
    return found;
}

/* One bad port slows every link that it has, which is one finding. Returns how many are left. */
static size_t report_slowest(xpd_inquiry_t *inquiry, xpd_link_t *links, size_t count)
{
    xpd_link_t worst = links[0];
    for (const xpd_link_t *link = links; link < links + count; link++)
        if (slowness(link, slower_way(link)) > slowness(&worst, slower_way(&worst)))
            worst = *link;
    size_t at[2] = {count_at(links, count, &worst.ends[0]), count_at(links, count, &worst.ends[1])};
    int own = at[0] == at[1] ? slower_way(&worst) : at[1] > at[0];
    report(inquiry, &worst, own);
    xpd_field_number(inquiry, "links", (double)at[own]);
    if (at[own] > 1)
        xpd_evidence(inquiry,
                     "This is the worst of %zu slow links of %s on node %s, so look there "
                     "first.",
                     at[own], worst.ends[own].device, worst.ends[own].node);
    size_t left = 0;
    for (size_t i = 0; i < count; i++)
        if (end_of(&links[i], &worst.ends[own]) < 0)
            links[left++] = links[i];
    return left;
}

void xpd_find_slow_links(xpd_inquiry_t *inquiry)
{
    xpd_link_t *links;
    size_t count = xpd_links_measure(inquiry, &links), slow = 0;
    for (size_t i = 0; i < count; i++)
        if (is_slow(&links[i], 0) || is_slow(&links[i], 1))
            links[slow++] = links[i];
    while (slow)
        slow = report_slowest(inquiry, links, slow);
}
