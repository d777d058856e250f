/* The metrics of the daemon, its peers and its devices. */
#include "expertd.h"
#include "server/credentials.h"
#include "server/devices.h"
#include "server/events.h"
#include "server/groups/groups.h"
#include "server/metrics/metrics.h"

#include <string.h>

static const xpd_family_t build = {"build_info", XPD_GAUGE, "version node", "Always 1."};
static const xpd_family_t draining = {"draining", XPD_GAUGE, "", "1 while it refuses new groups."};
static const xpd_family_t device_fault = {"device_fault", XPD_GAUGE, "",
                                          "1 while a GPU or NIC that it uses has failed."};
static const xpd_family_t expiry = {"certificate_expiry_timestamp_seconds", XPD_GAUGE, "",
                                    "When the certificate in use expires, in Unix time."};
static const xpd_family_t events = {"events_total", XPD_COUNTER, "kind",
                                    "Events of groups and peers."};
static const xpd_family_t peers = {"peers", XPD_GAUGE, "",
                                   "Other daemons that it has not given up."};
static const xpd_family_t peer_bytes = {"peer_bytes_total", XPD_COUNTER, "peer direction",
                                        "Bytes of messages to and from that node."};
static const xpd_family_t resets = {"peer_resets_total", XPD_COUNTER, "peer",
                                    "Times that messages were lost, and shipped again."};
static const xpd_family_t round_trip = {"peer_round_trip_seconds", XPD_PEAK, "peer",
                                        "The least round trip of late."};
static const xpd_family_t fell_back = {"peer_fell_back", XPD_PEAK, "peer",
                                       "1 if it is reached by TCP, though either node has RDMA."};
static const xpd_family_t device_bytes = {"device_bytes_total", XPD_COUNTER, "device direction",
                                          "Bytes that the device's rail has shipped and landed."};
static const xpd_family_t dropped = {"device_dropped_messages_total", XPD_COUNTER, "device",
                                     "Messages from peers that its rail dropped."};
static const xpd_family_t port_up = {"port_up", XPD_PEAK, "device",
                                     "1 if the RDMA port is active."};
static const xpd_family_t port_bytes = {"port_bytes_total", XPD_COUNTER, "device direction",
                                        "Bytes of all traffic, by the device's own counters."};
static const xpd_family_t port_events = {
    "port_events_total", XPD_COUNTER, "device kind",
    "Signs of congestion and loss, by the device's own counters."};
static const xpd_family_t quota_used = {
    "quota_used", XPD_GAUGE, "tenant resource",
    "What a tenant has: bytes of memory, groups or connections."};
static const xpd_family_t quota_limit = {"quota_limit", XPD_GAUGE, "tenant resource",
                                         "Its quota of that, if it has one."};
static const xpd_family_t quota_refusals = {"quota_refusals_total", XPD_COUNTER, "tenant resource",
                                            "Requests refused for that quota."};

static void add_bytes(xpd_page_t *page, const xpd_family_t *family, const char *name, uint64_t sent,
                      uint64_t received)
{
    xpd_page_add(page, family, XPD_LABELS(name, "sent"), (double)sent);
    xpd_page_add(page, family, XPD_LABELS(name, "received"), (double)received);
}

static void add_peer(xpd_page_t *page, const Expertd__V1__PeerStats *peer)
{
    add_bytes(page, &peer_bytes, peer->node, peer->bytes_sent, peer->bytes_received);
    xpd_page_add(page, &resets, XPD_LABELS(peer->node), (double)peer->resets);
    xpd_page_add(page, &fell_back, XPD_LABELS(peer->node), peer->fell_back);
    if (peer->round_trip_ns)
        xpd_page_add(page, &round_trip, XPD_LABELS(peer->node), xpd_seconds(peer->round_trip_ns));
}

static void add_device(xpd_page_t *page, const Expertd__V1__DeviceStats *device)
{
    static const char of_bytes[] = "bytes_";
    const char *name = device->name;
    if (!*device->unused_reason) {
        add_bytes(page, &device_bytes, name, device->bytes_sent, device->bytes_received);
        xpd_page_add(page, &dropped, XPD_LABELS(name), (double)device->dropped);
    }
    if (strcmp(device->transport, "rdma") == 0)
        xpd_page_add(page, &port_up, XPD_LABELS(name), strcmp(device->state, "active") == 0);
    for (size_t i = 0; i < device->n_counters; i++) {
        const Expertd__V1__PortCounter *counter = device->counters[i];
        bool bytes = strncmp(counter->name, of_bytes, strlen(of_bytes)) == 0;
        if (!counter->missing)
            xpd_page_add(page, bytes ? &port_bytes : &port_events,
                         XPD_LABELS(name, counter->name + (bytes ? strlen(of_bytes) : 0)),
                         (double)counter->total);
    }
}

static void add_tenant(xpd_page_t *page, const Expertd__V1__TenantReport *tenant)
{
    for (size_t i = 0; i < tenant->n_quotas; i++) {
        const Expertd__V1__Quota *quota = tenant->quotas[i];
        const char *const *labels = XPD_LABELS(tenant->name, quota->name);
        xpd_page_add(page, &quota_used, labels, (double)quota->used);
        xpd_page_add(page, &quota_refusals, labels, (double)quota->refusals);
        if (quota->limit)
            xpd_page_add(page, &quota_limit, labels, (double)quota->limit);
    }
}

void xpd_metrics_add_node(xpd_page_t *page, const Expertd__V1__NodeReport *node)
{
    const Expertd__V1__NetworkReport *network = node->network;
    xpd_page_add(page, &build, XPD_LABELS(XPD_VERSION, node->node), 1);
    xpd_page_add(page, &draining, NULL, xpd_is_draining());
    xpd_page_add(page, &device_fault, NULL, xpd_devices_status() != XPD_OK);
    if (xpd_credentials_expiry())
        xpd_page_add(page, &expiry, NULL, (double)xpd_credentials_expiry());
    for (xpd_event_kind_t kind = 0; kind < XPD_EVENT_KINDS; kind++)
        xpd_page_add(page, &events, XPD_LABELS(xpd_event_names[kind]),
                     (double)xpd_events_count(kind));
    xpd_page_add(page, &peers, NULL, (double)network->n_peers);
    for (size_t i = 0; i < network->n_peers; i++)
        add_peer(page, network->peers[i]);
    for (size_t i = 0; i < node->n_tenants; i++)
        add_tenant(page, node->tenants[i]);
    for (size_t i = 0; i < network->n_devices; i++)
        add_device(page, network->devices[i]);
}
