/* expertctl status */
#include "client/ctl/commands.h"
#include "client/ctl/pool_text.h"
#include "client/ctl/rpc.h"
#include "client/ctl/table.h"

#include <inttypes.h>

static void describe(const void *groups, size_t index, xpd_row_t *row)
{
    const Expertd__V1__Group *group = ((Expertd__V1__Group *const *)groups)[index];
    char text[XPD_RANKS_TEXT];
    xpd_row_add(row, "%s", group->name);
    xpd_row_add(row, "%s", group->job);
    xpd_row_add(row, "%s", group->state);
    xpd_row_add(row, "%zu/%u", group->n_members + group->ranks_elsewhere, group->ranks);
    xpd_row_add(row, "%u", group->experts);
    xpd_row_add(row, "%u", group->top_k);
    xpd_row_add(row, "%ux%u %s", group->max_tokens, group->hidden, group->dtype);
    xpd_row_add(row, "%s/%s", group->device, group->executor);
    xpd_row_add(row, "%s", group->priority);
    if (*group->windows)
        xpd_row_add(row, "%.1f MiB %s", (double)group->window_bytes / (1 << 20), group->windows);
    else
        xpd_row_add(row, "-");
    xpd_row_add(row, "%" PRIu64, group->epoch);
    xpd_row_add(row, "%s",
                group->n_waiting_for
                    ? xpd_ranks_text(group->waiting_for, group->n_waiting_for, text)
                    : "-");
}

static void print_notes(const void *groups, size_t index)
{
    const Expertd__V1__Group *group = ((Expertd__V1__Group *const *)groups)[index];
    char text[XPD_RANKS_TEXT];
    if (*group->cause)
        xpd_print_line("  ended: %s", group->cause);
    else if (group->n_masked)
        xpd_print_line("  masked: %s", xpd_ranks_text(group->masked, group->n_masked, text));
    if (*group->windows_reason)
        xpd_print_line("  windows are in pinned host memory: %s", group->windows_reason);
    for (size_t i = 0; i < group->n_nodes; i++) {
        const Expertd__V1__Node *node = group->nodes[i];
        xpd_print_line("  on %s (%s): %s, over %s", node->name, node->address,
                       xpd_ranks_text(node->ranks, node->n_ranks, text), node->transport);
    }
    if (*group->gpu_path)
        xpd_print_line("  GPU path: %s%s%s", group->gpu_path, *group->gpu_path_reason ? ": " : "",
                       group->gpu_path_reason);
}

static const xpd_table_t group_table = {{"GROUP", "JOB", "STATE", "RANKS", "EXPERTS", "TOP-K",
                                         "TOKENS", "EXECUTOR", "PRIORITY", "WINDOW", "EPOCH",
                                         "WAITING FOR"},
                                        describe,
                                        print_notes};

static void print(const ProtobufCMessage *reply)
{
    const Expertd__V1__StatusResponse *status = (const Expertd__V1__StatusResponse *)reply;
    xpd_print_line("expertd %s on %s: socket %s, %s CPU kernels, %sCUDA kernels", status->version,
                   status->node, status->socket, status->cpu_kernels,
                   status->cuda_kernels ? "" : "no ");
    if (status->draining)
        puts("Draining: it refuses new groups.");
    putchar('\n');
    if (status->n_groups)
        xpd_table_print(&group_table, (const void *)status->groups, status->n_groups);
    else
        puts("No groups.");
    for (size_t i = 0; i < status->n_pools; i++)
        xpd_write_pool(stdout, status->pools[i], SIZE_MAX);
    xpd_ctl_print_network(status);
}

int xpd_ctl_status(int argc, char **argv)
{
    const Expertd__V1__StatusRequest request = EXPERTD__V1__STATUS_REQUEST__INIT;
    const xpd_rpc_command_t command = {
        .about =
            "Lists a daemon's groups, and the ranks that each is waiting for: those that have\n"
            "not joined, or have not published the group's newest operation. Also its pools,\n"
            "with each shard's servers. If it has peers, also lists them, the rails and the NICs.",
        .rpc = {XPD_STATUS_PATH, &request.base, &expertd__v1__status_response__descriptor},
        .print = print,
    };
    return xpd_ctl_run_rpc(&command, argc, argv);
}
