/* Gives every rank of a full group its vrank. Nodes are in order of their shares' ids. */
#include "server/groups/table.h"

#include <stdlib.h>

static int by_id(const void *a, const void *b)
{
    uint64_t x = ((const xpd_partner_t *)a)->share->id, y = ((const xpd_partner_t *)b)->share->id;
    return (x > y) - (x < y);
}

static uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
    return hash ^ hash >> 32;
}

static void add_node(xpd_group_state_t *group, const xpd_partner_t *partner, uint32_t our_vrank)
{
    xpd_tables_t *tables = &group->tables;
    const Expertd__V1__Share *share = partner->share;
    uint32_t index = group->node_count++, vrank = tables->first_vranks[index];
    xpd_node_t *node = &group->nodes[index];
    node->peer = partner->peer ? xpd_peer_hold(partner->peer) : NULL;
    node->share = share->id;
    node->revision = share->revision;
    node->first_vrank = vrank;
    node->count = (uint32_t)share->n_ranks;
    node->our_vrank = our_vrank;
    for (size_t i = 0; i < share->n_ranks; i++, vrank++) {
        tables->ranks[share->ranks[i]] = (xpd_location_t){(uint16_t)vrank, (uint16_t)index};
        tables->rank_at[vrank] = (uint16_t)share->ranks[i];
    }
    tables->first_vranks[index + 1] = (uint16_t)vrank;
}

xpd_status_t xpd_group_form(xpd_group_state_t *group, xpd_partner_t *partners, uint32_t count)
{
    Expertd__V1__Share *ours = &group->share->message;
    group->nodes = calloc(count, sizeof *group->nodes);
    if (!group->nodes)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a group of %u nodes", count);
    qsort(partners, count, sizeof *partners, by_id);
    uint32_t own = 0, before = 0;
    while (partners[own].peer)
        before += (uint32_t)partners[own++].share->n_ranks;

    group->key = 0;
    add_node(group, &partners[own], 0);
    for (uint32_t i = 0; i < count; i++) {
        const Expertd__V1__Share *share = partners[i].share;
        if (i != own) /* A later node moves its own ranks ahead of ours. */
            add_node(group, &partners[i], before + (i > own ? (uint32_t)share->n_ranks : 0));
        ours->partners[i] = share->id;
        ours->partner_revisions[i] = share->revision;
        group->key = mix(mix(group->key, share->id), share->revision);
    }
    if (group->resumed && group->key != group->inherited.ticket.key)
        return xpd_fail(XPD_ERR_INVALID, "group \"%s\" has other nodes than before", group->name);
    xpd_layout_homes(&group->shape, group->placement, group->tables.homes);
    group->locals = (uint32_t)ours->n_ranks;
    for (uint32_t r = 0; r < group->shape.ranks; r++) {
        if (group->members[r].vacant) {
            group->members[r].masked_from = 1;
            group->ready++;
        }
    }
    group->stage = XPD_STAGE_BUILDING;
    xpd_share_update(group);
    xpd_group_wake(group);
    return XPD_OK;
}
