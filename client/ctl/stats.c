/* expertctl stats */
#include "client/ctl/stats/stats.h"

#include "client/ctl/commands.h"
#include "client/ctl/pool_text.h"
#include "client/ctl/report_text.h"
#include "client/ctl/rpc.h"

static const char about[] =
    "Shows where each rank's operations spend their time: waiting for a peer, waiting for the\n"
    "network, or moving data. Also shows marks, bytes sent, waits, experts, peers and NICs.\n"
    "Counts and means are since the group's start; percentiles are of the last 1,024 records.";

static void print_group(const xpd_whole_group_t *group, void *all)
{
    xpd_stats_print_group(group, *(bool *)all);
}

int xpd_ctl_stats(int argc, char **argv)
{
    bool all = false;
    int32_t records = 0;
    const xpd_option_t own[] = {
        {"all", XPD_OPTION_SWITCH, &all, .help = "Print every row of long tables"},
        {"records", XPD_OPTION_NUMBER, &records, "N", "With --json, add each rank's last N records",
         .high = 1024},
        {.name = NULL}};
    xpd_report_flags_t flags;
    int exit_status = xpd_report_flags_read(&flags, own, about, argc, argv);
    if (exit_status >= 0)
        return exit_status;

    Expertd__V1__Report *report;
    if (xpd_report_get(&flags, (uint32_t)records, &report) != XPD_OK)
        return xpd_report_complain();
    xpd_status_t status = XPD_OK;
    if (flags.json) {
        status = xpd_ctl_print_message(&report->base);
    } else {
        xpd_print_line("Statistics from %s", report->n_nodes ? report->nodes[0]->node : "no node");
        xpd_write_absences(stdout, report, &flags);
        xpd_report_visit(report, print_group, &all);
        xpd_write_reported_pools(stdout, report, SIZE_MAX);
        xpd_stats_print_network(report, all);
    }
    expertd__v1__report__free_unpacked(report, NULL);
    return status == XPD_OK ? XPD_EXIT_OK : xpd_report_complain();
}
