/* Checks of the daemon's RDMA ports and its peers. */
#include "client/ctl/doctor/doctor.h"

#include <inttypes.h>
#include <string.h>

static bool is(const char *text, const char *word)
{
    return strcmp(text, word) == 0;
}

static void check_port(xpd_checks_t *checks, const Expertd__V1__DeviceStats *port)
{
    static const char mend[] =
        "Check the cable, the switch port and, on InfiniBand, the subnet manager. Or leave the "
        "port out of --net-devices. The daemon chooses its ports only when it starts.";
    bool active = is(port->state, "active");
    if (!*port->unused_reason && active)
        xpd_judge(checks, "rdma", port->name, XPD_PASS, NULL, "active at %g Gb/s, with a rail",
                  port->rate_mbps / 1000.0);
    else if (!*port->unused_reason)
        xpd_judge(checks, "rdma", port->name, XPD_FAIL, mend, "it has a rail, but its state is %s",
                  port->state);
    else if (is(port->state, "unknown"))
        xpd_judge(checks, "rdma", port->name, XPD_WARN,
                  "Give the daemon its device under /dev/infiniband, and restart it.",
                  "not used, as it %s", port->unused_reason);
    else if (is(port->state, "init") || is(port->state, "armed"))
        xpd_judge(checks, "rdma", port->name, XPD_WARN, mend, "not used, as it %s",
                  port->unused_reason);
    else /* Many machines have a second port with no cable. */
        xpd_judge(checks, "rdma", port->name, XPD_SKIP, NULL, "not used, as it %s",
                  port->unused_reason);
}

static void check_gid(xpd_checks_t *checks, const xpd_facts_t *facts, const Expertd__V1__Nic *nic)
{
    static const char give_address[] =
        "Give the port's interface an IPv4 address in the daemon's network namespace (hostNetwork, "
        "in Kubernetes), leave out --gid-index, and restart the daemon.";
    bool v1 = false;
    for (size_t i = 0; i < facts->daemon->n_roce_v1; i++)
        v1 = v1 || is(facts->daemon->roce_v1[i], nic->name);
    if (nic->gid_index < 0)
        xpd_judge(checks, "gid", nic->name, XPD_WARN, give_address,
                  "it has no RoCE v2 GID that the daemon can use");
    else if (v1 || strncmp(nic->gid, "fe80:", strlen("fe80:")) == 0)
        xpd_judge(checks, "gid", nic->name, XPD_WARN, give_address,
                  "index %d, %s, is %s, which does not cross routers", nic->gid_index, nic->gid,
                  v1 ? "RoCE v1" : "link-local");
    else
        xpd_judge(checks, "gid", nic->name, XPD_PASS, NULL, "index %d, %s, is RoCE v2",
                  nic->gid_index, nic->gid);
}

static void check_ports(xpd_checks_t *checks, const xpd_facts_t *facts)
{
    const Expertd__V1__StatusResponse *status = facts->status;
    const Expertd__V1__NetworkReport *network = facts->daemon->network;
    if (!status->n_nics)
        xpd_judge(checks, "rdma", "", XPD_SKIP, NULL, "%s", status->no_rdma_reason);
    for (size_t i = 0; i < network->n_devices; i++)
        if (is(network->devices[i]->transport, "rdma"))
            check_port(checks, network->devices[i]);
    bool any = false;
    for (size_t i = 0; i < status->n_nics; i++) {
        const Expertd__V1__Nic *nic = status->nics[i];
        if (is(nic->link_layer, "ethernet") && is(nic->state, "active")) {
            check_gid(checks, facts, nic);
            any = true;
        }
    }
    if (!any)
        xpd_judge(checks, "gid", "", XPD_SKIP, NULL, "no RoCE port is active");
}

static void check_memlock(xpd_checks_t *checks, const xpd_facts_t *facts)
{
    uint64_t limit = facts->status->locked_memory_limit;
    if (!xpd_facts_rdma(facts))
        xpd_judge(checks, "memlock", "", XPD_SKIP, NULL, "only RDMA needs locked memory");
    else if (limit)
        xpd_judge(checks, "memlock", "", XPD_WARN,
                  "Lift it for the daemon: ulimit -l unlimited, systemd's LimitMEMLOCK=infinity or "
                  "the IPC_LOCK capability.",
                  "the daemon may lock %" PRIu64 " MiB, and a group that needs more cannot start",
                  limit >> 20);
    else
        xpd_judge(checks, "memlock", "", XPD_PASS, NULL, "the daemon has no limit");
}

static bool fell_back(const Expertd__V1__NetworkReport *network, const char *node)
{
    for (size_t i = 0; i < network->n_peers; i++)
        if (network->peers[i]->fell_back && is(network->peers[i]->node, node))
            return true;
    return false;
}

static void check_peer(xpd_checks_t *checks, const xpd_facts_t *facts,
                       const Expertd__V1__PeerStatus *peer)
{
    const char *name = *peer->node ? peer->node : peer->address;
    if (is(peer->state, "refused"))
        xpd_judge(checks, "peers", name, XPD_FAIL,
                  "Run the same version on both nodes, with the same --require-rdma and "
                  "--unsafe-ucx-tcp.",
                  "refused: %s", peer->reason);
    else if (!is(peer->state, "live"))
        xpd_judge(checks, "peers", name, XPD_FAIL,
                  "Start expertd there, with --peers and a --listen address that this node can "
                  "reach, or take it out of --peers.",
                  "%s: %s", peer->state, peer->reason);
    else if (fell_back(facts->daemon->network, peer->node))
        xpd_judge(checks, "peers", name, XPD_WARN,
                  "Run expertctl doctor on the node that uses no RDMA port, and see its rdma and "
                  "gid checks.",
                  "live at %s, but reached by TCP, as %s", peer->address, peer->reason);
    else
        xpd_judge(checks, "peers", name, XPD_PASS, NULL, "live at %s, version %s, by %s",
                  peer->address, peer->version, is(peer->transport, "rdma") ? "RDMA" : "TCP");
}

void xpd_doctor_network(xpd_checks_t *checks, const xpd_facts_t *facts)
{
    if (!facts->status->n_rails) {
        static const char *const names[] = {"rdma", "gid", "memlock", "peers"};
        for (size_t i = 0; i < sizeof names / sizeof *names; i++)
            xpd_judge(checks, names[i], "", XPD_SKIP, NULL, XPD_NO_PEERS);
        return;
    }
    check_ports(checks, facts);
    check_memlock(checks, facts);
    if (!facts->status->n_peers)
        xpd_judge(checks, "peers", "", XPD_WARN, "List the other nodes in --peers.",
                  "--peers leads to no other daemon");
    for (size_t i = 0; i < facts->status->n_peers; i++)
        check_peer(checks, facts, facts->status->peers[i]);
}
