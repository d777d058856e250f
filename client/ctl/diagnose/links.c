#include "client/ctl/diagnose/links.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SLOW_FLOOR_NS 1e6 /* Over TCP, or where shippers may share cores with CPU ranks. */
#define FAST_FLOOR_NS 100e3
#define TCP_MBPS 10000.0 /* The most that is asked of TCP, and what an unknown rate counts as. */
#define USABLE 0.25      /* The part of a device's rate that a healthy link gives at least. */

typedef struct {
    xpd_link_end_t ends[2]; /* In order. */
    int way;
    uint64_t epoch;
    double ns, bytes, awaited_ns;
    double load_bytes; /* What may have shared the receiving device with it. */
} parcel_t;

int xpd_link_end_compare(const xpd_link_end_t *a, const xpd_link_end_t *b)
{
    int order = strcmp(a->node, b->node);
    return order ? order : strcmp(a->device, b->device);
}

static int compare_links(const parcel_t *a, const parcel_t *b)
{
    int order = xpd_link_end_compare(&a->ends[0], &b->ends[0]);
    return order ? order : xpd_link_end_compare(&a->ends[1], &b->ends[1]);
}

static int compare_parcels(const void *first, const void *second)
{
    const parcel_t *a = first, *b = second;
    int order = compare_links(a, b);
    if (order || a->way != b->way)
        return order ? order : a->way - b->way;
    if (a->epoch != b->epoch)
        return a->epoch < b->epoch ? -1 : 1;
    return (a->ns < b->ns) - (a->ns > b->ns);
}

static xpd_link_end_t end_at(const xpd_whole_group_t *group, uint32_t rank, const char *device)
{
    xpd_link_end_t end = {group->node_names[rank], device, NULL};
    const Expertd__V1__NetworkReport *network =
        group->nodes[rank] ? group->nodes[rank]->network : NULL;
    for (size_t i = 0; network && i < network->n_devices; i++)
        if (strcmp(network->devices[i]->name, device) == 0)
            end.stats = network->devices[i];
    return end;
}

/* Adds the parcels that the rank's records list, and returns the new count. */
static size_t list_parcels(const xpd_inquiry_t *inquiry, uint32_t rank, parcel_t *parcels,
                           size_t count)
{
    const xpd_whole_group_t *group = inquiry->group;
    const xpd_rank_report_t *member = group->members[rank];
    double local = 0, on_its_rail = 0;
    for (uint32_t other = 0; other < inquiry->ranks; other++) {
        const xpd_rank_report_t *neighbour = group->members[other];
        if (neighbour && group->nodes[other] == group->nodes[rank]) {
            local++;
            on_its_rail += strcmp(neighbour->nic, member->nic) == 0;
        }
    }
    /* Every remote rank sends a dispatch's parcel to the node, and any other's to each rank. */
    double to_node = fmax((inquiry->ranks - local) * on_its_rail / local, 1);
    for (size_t r = 0; r < member->n_records; r++) {
        const Expertd__V1__Record *record = member->records[r];
        double sharing = strcmp(record->kind, "dispatch") == 0 ? to_node : to_node * local;
        double largest = 0;
        for (size_t i = 0; i < record->n_shipments; i++)
            largest = fmax(largest, (double)record->shipments[i]->bytes);
        for (size_t i = 0; i < record->n_shipments; i++) {
            const Expertd__V1__Shipment *shipment = record->shipments[i];
            if (shipment->rank >= inquiry->ranks ||
                group->nodes[shipment->rank] == group->nodes[rank])
                continue;
            xpd_link_end_t from = end_at(group, shipment->rank, shipment->from_device);
            xpd_link_end_t to = end_at(group, rank, shipment->to_device);
            int way = xpd_link_end_compare(&from, &to) > 0;
            /* Not waking_ns, which is the sender's daemon's. */
            parcels[count++] =
                (parcel_t){.ends = {way ? to : from, way ? from : to},
                           .way = way,
                           .epoch = record->epoch,
                           .ns = (double)shipment->queued_ns + (double)shipment->sending_ns +
                                 (double)shipment->flight_ns,
                           .bytes = (double)shipment->bytes,
                           .awaited_ns = (double)record->network_ns,
                           .load_bytes = largest * sharing};
        }
    }
    return count;
}

static bool is_rdma(const xpd_link_t *link)
{
    const Expertd__V1__DeviceStats *stats = link->ends[!link->ends[0].stats].stats;
    return stats && strcmp(stats->transport, "rdma") == 0;
}

static double bytes_per_ns(const xpd_link_t *link)
{
    double mbps = INFINITY;
    for (int end = 0; end < 2; end++)
        if (link->ends[end].stats && link->ends[end].stats->rate_mbps)
            mbps = fmin(mbps, link->ends[end].stats->rate_mbps);
    if (isinf(mbps) || !is_rdma(link))
        mbps = fmin(mbps, TCP_MBPS);
    return USABLE * mbps / 8000;
}

static void measure_way(xpd_link_t *link, const parcel_t *parcels, size_t count, double *delays)
{
    xpd_way_t *way = &link->ways[parcels->way];
    way->best_ns = INFINITY;
    double rate = bytes_per_ns(link);
    for (size_t i = 0, next; i < count; i = next) {
        const parcel_t *parcel = &parcels[i];
        double awaited_ns = 0, load_bytes = 0;
        for (next = i; next < count && parcels[next].epoch == parcel->epoch; next++) {
            awaited_ns = fmax(awaited_ns, parcels[next].awaited_ns);
            load_bytes = fmax(load_bytes, parcels[next].load_bytes);
        }
        double delay = fmax(parcel->ns - load_bytes / rate, 0);
        way->parcels++;
        way->awaited += fmin(delay, awaited_ns) >= link->floor_ns;
        if (delay >= link->floor_ns)
            delays[way->delayed++] = delay;
        way->mean_ns += parcel->ns;
        way->mean_bytes += parcel->bytes;
        way->best_ns = fmin(way->best_ns, parcel->ns);
    }
    way->typical_loss_ns =
        xpd_quantile(delays, way->delayed, 0.5) * (double)way->delayed / (double)way->parcels;
    way->mean_ns /= (double)way->parcels;
    way->mean_bytes /= (double)way->parcels;
}

static size_t count_shipments(const xpd_inquiry_t *inquiry)
{
    size_t count = 0;
    for (uint32_t rank = 0; rank < inquiry->ranks; rank++) {
        const xpd_rank_report_t *member = inquiry->group->members[rank];
        for (size_t i = 0; member && i < member->n_records; i++)
            count += member->records[i]->n_shipments;
    }
    return count;
}

size_t xpd_links_measure(xpd_inquiry_t *inquiry, xpd_link_t **links)
{
    size_t room = count_shipments(inquiry), count = 0, found = 0;
    parcel_t *parcels = xpd_inquiry_alloc(inquiry, room, sizeof *parcels);
    double *delays = xpd_inquiry_alloc(inquiry, room, sizeof *delays);
    *links = xpd_inquiry_alloc(inquiry, room, sizeof **links);
    if (!parcels || !delays || !*links)
        return 0;
    for (uint32_t rank = 0; rank < inquiry->ranks; rank++)
        if (inquiry->group->members[rank])
            count = list_parcels(inquiry, rank, parcels, count);
    qsort(parcels, count, sizeof *parcels, compare_parcels);
    for (size_t i = 0, next; i < count; i = next) {
        if (i == 0 || compare_links(&parcels[i - 1], &parcels[i]) != 0) {
            xpd_link_t *link = &(*links)[found++];
            memcpy(link->ends, parcels[i].ends, sizeof link->ends);
            link->floor_ns = xpd_inquiry_floor(inquiry, SLOW_FLOOR_NS,
                                               is_rdma(link) ? FAST_FLOOR_NS : SLOW_FLOOR_NS);
        }
        for (next = i; next < count && compare_links(&parcels[i], &parcels[next]) == 0 &&
                       parcels[next].way == parcels[i].way;)
            next++;
        measure_way(&(*links)[found - 1], parcels + i, next - i, delays);
    }
    return found;
}
