/* idle_nic and tcp_fallback: what is wrong with a node, whatever its groups. */
#include "client/ctl/diagnose/calls.h"
#include "client/ctl/diagnose/inquiry.h"

#include <string.h>

#define LEAST_BYTES 1e6
#define IDLE_SHARE 0.01 /* Probes and acknowledgements are not traffic. */

typedef Expertd__V1__DeviceStats device_t;

static double carried(const device_t *device)
{
    return (double)device->bytes_sent + (double)device->bytes_received;
}

static bool is_rdma(const device_t *device)
{
    return strcmp(device->transport, "rdma") == 0;
}

/* The most ranks of one group that ship through the device. */
static size_t sharers(const xpd_node_report_t *node, const device_t *device)
{
    size_t most = 0;
    for (size_t g = 0; g < node->n_groups; g++) {
        size_t count = 0;
        for (size_t i = 0; i < node->groups[g]->n_members; i++)
            count += strcmp(node->groups[g]->members[i]->nic, device->name) == 0;
        most = count > most ? count : most;
    }
    return most;
}

static void begin(xpd_inquiry_t *inquiry, const xpd_node_report_t *node, const device_t *port,
                  const char *cause, const char *fault)
{
    xpd_find(inquiry, "idle_nic", "RDMA port %s of node %s %s.", port->name, node->node, fault);
    xpd_field_text(inquiry, "node", node->node);
    xpd_field_text(inquiry, "nic", port->name);
    xpd_field_text(inquiry, "cause", cause);
}

static void examine_port(xpd_inquiry_t *inquiry, const xpd_node_report_t *node,
                         const device_t *port, const device_t *busiest)
{
    bool used = !*port->unused_reason, flows = carried(busiest) >= LEAST_BYTES;
    bool down = strcmp(port->state, "active") != 0 && strcmp(port->state, "unknown") != 0;
    /* A rank ships through one port, so one to spare is of no use unless ranks share another. */
    size_t sharing = sharers(node, busiest);
    bool needed = flows && sharing > 1;
    if (down && (used || needed)) {
        begin(inquiry, node, port, "down", "is down");
        xpd_evidence(inquiry, "Its state is %s, and %s.", port->state,
                     used ? "the daemon has a rail on it"
                          : "it was not up when the daemon started");
        xpd_next_step(inquiry, "Check its cable and its switch port, and on InfiniBand the subnet "
                               "manager. The daemon takes up ports only when it starts.");
    } else if (used && needed && carried(port) < IDLE_SHARE * carried(busiest)) {
        begin(inquiry, node, port, "idle", "is idle, while others carry the traffic");
        xpd_evidence(inquiry, "It has carried %.3g MB.", carried(port) / 1e6);
        xpd_next_step(inquiry, "Each rank ships through the port nearest to its GPU. Compare the "
                               "ranks' GPUs and NICs in expertctl stats with nvidia-smi topo -m.");
    } else {
        return;
    }
    if (needed && busiest != port)
        xpd_evidence(inquiry, "%zu ranks share %s, which has carried %.3g MB.", sharing,
                     busiest->name, carried(busiest) / 1e6);
}

static void examine_ports(xpd_inquiry_t *inquiry, const xpd_node_report_t *node)
{
    const Expertd__V1__NetworkReport *network = node->network;
    const device_t *busiest = NULL;
    for (size_t i = 0; i < network->n_devices; i++)
        if (is_rdma(network->devices[i]) &&
            (!busiest || carried(network->devices[i]) > carried(busiest)))
            busiest = network->devices[i];
    for (size_t i = 0; busiest && i < network->n_devices; i++)
        if (is_rdma(network->devices[i]))
            examine_port(inquiry, node, network->devices[i], busiest);
}

/* How many of the node's peers it has fallen back to, or with a `name` whether to that one. */
static size_t fallbacks(const xpd_node_report_t *node, const char *name)
{
    size_t count = 0;
    for (size_t i = 0; node->network && i < node->network->n_peers; i++)
        count += node->network->peers[i]->fell_back &&
                 (!name || strcmp(node->network->peers[i]->node, name) == 0);
    return count;
}

/* Both ends report a fall-back. The one with more of them is the likelier cause, and tells it. */
static bool is_told_by_peer(const Expertd__V1__Report *report, size_t at, const char *peer)
{
    size_t own = fallbacks(report->nodes[at], NULL);
    for (size_t n = 0; n < report->n_nodes; n++) {
        const xpd_node_report_t *other = report->nodes[n];
        if (strcmp(other->node, peer) == 0 && fallbacks(other, report->nodes[at]->node))
            return fallbacks(other, NULL) + (n < at) > own;
    }
    return false;
}

static void examine_peers(xpd_inquiry_t *inquiry, size_t at)
{
    const xpd_node_report_t *node = inquiry->report->nodes[at];
    const Expertd__V1__PeerStats *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < node->network->n_peers; i++) {
        const Expertd__V1__PeerStats *peer = node->network->peers[i];
        if (peer->fell_back && !is_told_by_peer(inquiry->report, at, peer->node) && !count++)
            first = peer;
    }
    if (!first)
        return;
    xpd_find(inquiry, "tcp_fallback", "Node %s reaches node %s%s by TCP, though there is RDMA.",
             node->node, first->node, count > 1 ? xpd_say(" and %zu more", count - 1).text : "");
    xpd_field_text(inquiry, "node", node->node);
    xpd_field_text(inquiry, "peer_node", first->node);
    xpd_evidence(inquiry, "The daemon's reason: %s.", first->reason);
    xpd_evidence(inquiry, "%.3g MB have gone that way.",
                 ((double)first->bytes_sent + (double)first->bytes_received) / 1e6);
    xpd_next_step(inquiry, "Run expertctl doctor on both nodes. With --require-rdma a daemon "
                           "refuses to fall back.");
}

void xpd_find_nic_faults(xpd_inquiry_t *inquiry)
{
    for (size_t n = 0; n < inquiry->report->n_nodes; n++) {
        if (inquiry->report->nodes[n]->network) {
            examine_ports(inquiry, inquiry->report->nodes[n]);
            examine_peers(inquiry, n);
        }
    }
}
