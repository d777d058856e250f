#include "client/ctl/stats/stats.h"

#include "client/ctl/commands.h"
#include "client/ctl/report_text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *node;
    const Expertd__V1__GroupReport *group;
    const void *item;
    double concern; /* A long table keeps the rows with most. */
} line_t;

typedef struct {
    line_t *lines;
    size_t count, room;
} lines_t;

static void add(lines_t *list, line_t line)
{
    if (list->count == list->room) {
        list->room = 2 * list->room + XPD_STATS_ROWS;
        list->lines = reallocarray(list->lines, list->room, sizeof line);
        if (!list->lines)
            abort(); /* Like gRPC, which has just held far more. */
    }
    list->lines[list->count++] = line;
}

static int by_concern(const void *left, const void *right)
{
    const line_t *a = left, *b = right;
    return (a->concern < b->concern) - (a->concern > b->concern);
}

static void print_lines(const xpd_table_t *table, lines_t *list, bool all, const char *order)
{
    size_t shown = all || list->count < XPD_STATS_ROWS ? list->count : XPD_STATS_ROWS;
    if (shown < list->count)
        qsort(list->lines, list->count, sizeof *list->lines, by_concern);
    if (shown) {
        putchar('\n');
        xpd_table_print(table, list->lines, shown);
    }
    if (shown < list->count)
        printf("%zu of %zu, %s first; --all lists them all.\n", shown, list->count, order);
    free(list->lines);
}

static void describe_traffic(const void *lines, size_t index, xpd_row_t *row)
{
    const line_t *line = (const line_t *)lines + index;
    const Expertd__V1__Traffic *traffic = line->item;
    const Expertd__V1__Distribution *transit = xpd_or_empty(traffic->transit);
    xpd_row_add(row, "%s", XPD_TITLE(line->group));
    xpd_row_add(row, "%s", traffic->node);
    xpd_row_add(row, "%s", line->node);
    xpd_row_add(row, "%" PRIu64, traffic->parcels);
    xpd_row_add(row, "%s", XPD_SIZE(traffic->bytes));
    xpd_row_add(row, "%s", XPD_TIME(transit->min_ns));
    xpd_row_add(row, "%s", XPD_TIME(transit->p50_ns));
    xpd_row_add(row, "%s", XPD_TIME(transit->p99_ns));
    xpd_row_add(row, "%s", XPD_TIME(transit->max_ns));
}

static void describe_peer(const void *lines, size_t index, xpd_row_t *row)
{
    const line_t *line = (const line_t *)lines + index;
    const Expertd__V1__PeerStats *peer = line->item;
    xpd_row_add(row, "%s", line->node);
    xpd_row_add(row, "%s", peer->node);
    xpd_row_add(row, "%s", XPD_SIZE(peer->bytes_sent));
    xpd_row_add(row, "%s", XPD_SIZE(peer->bytes_received));
    xpd_row_add(row, "%s", peer->round_trip_ns ? XPD_TIME(peer->round_trip_ns) : "");
    xpd_row_add(row, "%" PRIu64, peer->resets);
    xpd_row_add(row, "%s%s%s", peer->transport, peer->fell_back ? ", fallen back: " : "",
                peer->fell_back ? peer->reason : "");
}

static void describe_device(const void *lines, size_t index, xpd_row_t *row)
{
    const line_t *line = (const line_t *)lines + index;
    const Expertd__V1__DeviceStats *device = line->item;
    xpd_row_add(row, "%s", line->node);
    xpd_row_add(row, "%s", device->name);
    xpd_row_add(row, "%s%s%s", device->transport, *device->state ? ", " : "", device->state);
    if (device->rate_mbps)
        xpd_row_add(row, "%g Gb/s", device->rate_mbps / 1000.0);
    else
        xpd_row_add(row, "-");
    xpd_row_add(row, "%s", XPD_SIZE(device->bytes_sent));
    xpd_row_add(row, "%s", XPD_SIZE(device->bytes_received));
    xpd_row_add(row, "%" PRIu64, device->dropped);
    xpd_row_add(row, "%s", device->unused_reason);
}

/* In the order of counter_table's columns. */
static const char *const counter_names[] = {"bytes_sent",         "bytes_received", "ecn_marks",
                                            "congestion_notices", "pause",          "retransmits",
                                            "sequence_errors"};

static void describe_counters(const void *lines, size_t index, xpd_row_t *row)
{
    const line_t *line = (const line_t *)lines + index;
    const Expertd__V1__DeviceStats *device = line->item;
    xpd_row_add(row, "%s", line->node);
    xpd_row_add(row, "%s", device->name);
    for (size_t name = 0; name < sizeof counter_names / sizeof *counter_names; name++) {
        size_t at = 0;
        while (at < device->n_counters &&
               strcmp(device->counters[at]->name, counter_names[name]) != 0)
            at++;
        if (at == device->n_counters || device->counters[at]->missing)
            xpd_row_add(row, "missing");
        else if (xpd_counts_trouble(device->counters[at]))
            xpd_row_add(row, "%.6g/s", device->counters[at]->per_second);
        else
            xpd_row_add(row, "%s/s", XPD_SIZE(device->counters[at]->per_second));
    }
}

static const xpd_table_t traffic_table = {
    {"GROUP", "FROM", "TO", "PARCELS", "BYTES", "TRANSIT MIN", "P50", "P99", "MAX"},
    .describe = describe_traffic};
static const xpd_table_t peer_table = {
    {"NODE", "PEER", "SENT", "RECEIVED", "ROUND TRIP", "RESETS", "TRANSPORT"},
    .describe = describe_peer};
static const xpd_table_t device_table = {
    {"NODE", "NIC", "KIND", "RATE", "SHIPPED", "LANDED", "DROPPED", "WHY UNUSED"},
    .describe = describe_device};
static const xpd_table_t counter_table = {{"NODE", "NIC", "SENDING", "RECEIVING", "ECN MARKS",
                                           "CONGESTION", "PAUSE", "RETRANSMITS", "SEQUENCE ERRORS"},
                                          .describe = describe_counters};

static void add_traffic(lines_t *list, const char *node, const Expertd__V1__GroupReport *group)
{
    for (size_t i = 0; i < group->n_traffic; i++)
        add(list, (line_t){node, group, group->traffic[i],
                           (double)xpd_or_empty(group->traffic[i]->transit)->p99_ns});
}

void xpd_stats_print_network(const Expertd__V1__Report *report, bool all)
{
    lines_t traffic = {0}, peers = {0}, devices = {0}, counters = {0};
    for (size_t n = 0; n < report->n_nodes; n++) {
        const Expertd__V1__NodeReport *node = report->nodes[n];
        for (size_t g = 0; g < node->n_groups; g++)
            add_traffic(&traffic, node->node, node->groups[g]);
        for (size_t i = 0; node->network && i < node->network->n_peers; i++) {
            const Expertd__V1__PeerStats *peer = node->network->peers[i];
            add(&peers,
                (line_t){node->node, NULL, peer, 1e9 * peer->fell_back + (double)peer->resets});
        }
        for (size_t i = 0; node->network && i < node->network->n_devices; i++) {
            const Expertd__V1__DeviceStats *device = node->network->devices[i];
            add(&devices, (line_t){node->node, NULL, device, -(double)device->bytes_sent});
            add(&counters, (line_t){node->node, NULL, device, xpd_trouble_per_second(device)});
        }
    }
    print_lines(&traffic_table, &traffic, all, "the slowest");
    print_lines(&peer_table, &peers, all, "fall-backs and resets");
    print_lines(&device_table, &devices, all, "the least used");
    print_lines(&counter_table, &counters, all, "the most troubled");
}
