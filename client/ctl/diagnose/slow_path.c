/* host_windows and host_copies: a GPU group whose rows pass through host memory. */
#include "client/ctl/diagnose/calls.h"
#include "client/ctl/diagnose/inquiry.h"

#include <string.h>

static void find(xpd_inquiry_t *inquiry, const xpd_node_report_t *node,
                 const Expertd__V1__GroupReport *part)
{
    if (*part->host_windows) {
        xpd_find(inquiry, "host_windows",
                 "On node %s the ranks exchange rows through host memory, not between their GPUs.",
                 node->node);
        xpd_field_text(inquiry, "node", node->node);
        xpd_evidence(inquiry, "The daemon's reason: %s.", part->host_windows);
        xpd_next_step(inquiry, "Run expertctl doctor there. If its GPUs reach each other, run the "
                               "node's ranks in one container that has all of their GPUs.");
    }
    if (*part->host_copies) {
        xpd_find(inquiry, "host_copies",
                 "On node %s parcels reach RDMA through host memory, not by GPUDirect.",
                 node->node);
        xpd_field_text(inquiry, "node", node->node);
        xpd_evidence(inquiry, "The daemon's reason: %s.", part->host_copies);
        xpd_next_step(inquiry, "Run expertctl doctor there, and see its gpudirect check.");
    }
}

void xpd_find_slow_paths(xpd_inquiry_t *inquiry)
{
    for (size_t n = 0; n < inquiry->report->n_nodes; n++) {
        const xpd_node_report_t *node = inquiry->report->nodes[n];
        for (size_t g = 0; g < node->n_groups; g++)
            if (strcmp(node->groups[g]->id, inquiry->group->first->id) == 0)
                find(inquiry, node, node->groups[g]);
    }
}
