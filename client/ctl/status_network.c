#include "client/ctl/rpc.h"

#include "client/ctl/commands.h"
#include "client/ctl/table.h"

#include <inttypes.h>
#include <stdio.h>

static void describe_peer(const void *peers, size_t index, xpd_row_t *row)
{
    const Expertd__V1__PeerStatus *peer = ((Expertd__V1__PeerStatus *const *)peers)[index];
    xpd_row_add(row, "%s", peer->address);
    xpd_row_add(row, "%s", peer->node);
    xpd_row_add(row, "%s", peer->state);
    xpd_row_add(row, "%s", peer->transport);
    xpd_row_add(row, "%s", XPD_SIZE(peer->bytes_sent));
    xpd_row_add(row, "%s", XPD_SIZE(peer->bytes_received));
    xpd_row_add(row, "%" PRIu64, peer->resets);
    xpd_row_add(row, "%s", peer->reason);
}

static void add_drops(xpd_row_t *row, const Expertd__V1__Drops *drops)
{
    const struct {
        const char *kind;
        uint64_t count;
    } kinds[] = {{"truncated", drops->truncated},
                 {"too long", drops->too_long},
                 {"repeated", drops->repeated},
                 {"of an unknown group", drops->unknown_group},
                 {"malformed", drops->malformed}};
    char text[XPD_MESSAGE_BYTES] = "0";
    for (size_t i = 0, length = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (kinds[i].count)
            length += (size_t)snprintf(text + length, sizeof text - length, "%s%" PRIu64 " %s",
                                       length ? ", " : "", kinds[i].count, kinds[i].kind);
    xpd_row_add(row, "%s", text);
}

static void describe_rail(const void *rails, size_t index, xpd_row_t *row)
{
    static const Expertd__V1__Drops none = EXPERTD__V1__DROPS__INIT;
    const Expertd__V1__Rail *rail = ((Expertd__V1__Rail *const *)rails)[index];
    xpd_row_add(row, "%s", rail->device);
    xpd_row_add(row, "%s", rail->transport);
    xpd_row_add(row, "%s", XPD_SIZE(rail->bytes_sent));
    xpd_row_add(row, "%s", XPD_SIZE(rail->bytes_received));
    add_drops(row, rail->dropped ? rail->dropped : &none);
}

static void describe_nic(const void *nics, size_t index, xpd_row_t *row)
{
    const Expertd__V1__Nic *nic = ((Expertd__V1__Nic *const *)nics)[index];
    xpd_row_add(row, "%s", nic->name);
    xpd_row_add(row, "%s", nic->state);
    xpd_row_add(row, "%s", nic->link_layer);
    xpd_row_add(row, "%g Gb/s", nic->rate_mbps / 1000.0);
    if (nic->gid_index < 0)
        xpd_row_add(row, "-");
    else
        xpd_row_add(row, "%s (index %d)", nic->gid, nic->gid_index);
    xpd_row_add(row, "%s", nic->unused_reason);
}

static const xpd_table_t peer_table = {
    {"PEER", "NODE", "STATE", "TRANSPORT", "SENT", "RECEIVED", "RESETS", "REASON"},
    .describe = describe_peer};
static const xpd_table_t rail_table = {{"RAIL", "TRANSPORT", "SENT", "RECEIVED", "DROPPED"},
                                       .describe = describe_rail};
static const xpd_table_t nic_table = {{"NIC", "STATE", "LINK", "RATE", "GID", "WHY UNUSED"},
                                      .describe = describe_nic};

static void print_table(const xpd_table_t *table, const void *items, size_t count)
{
    if (count == 0)
        return;
    putchar('\n');
    xpd_table_print(table, items, count);
}

void xpd_ctl_print_network(const Expertd__V1__StatusResponse *status)
{
    if (!*status->ucx_version)
        return;
    if (status->n_peers == 0)
        puts("\nNo peers.");
    print_table(&peer_table, (const void *)status->peers, status->n_peers);
    print_table(&rail_table, (const void *)status->rails, status->n_rails);
    print_table(&nic_table, (const void *)status->nics, status->n_nics);
    putchar('\n');
    xpd_print_line("UCX %s, locked-memory limit: %s", status->ucx_version,
                   status->locked_memory_limit ? XPD_SIZE(status->locked_memory_limit) : "none");
    if (*status->no_rdma_reason)
        xpd_print_line("No RDMA: %s", status->no_rdma_reason);
}
