/* expertctl trace */
#include "client/ctl/trace/trace.h"
#include "client/ctl/commands.h"
#include "client/ctl/report_text.h"

static const char about[] =
    "Writes the ranks' recent operations, marks and shipments on one timeline, as JSON that\n"
    "Perfetto and chrome://tracing open. The clocks are aligned from the records themselves.\n"
    "Each pool's server on the daemon's node has a track of its batches.";

static xpd_status_t write_out(const char *path, const Expertd__V1__Report *report,
                              const xpd_timeline_t *timeline)
{
    int islands = xpd_timeline_islands(timeline);
    if (islands == 0 && !xpd_trace_batches(NULL, report))
        return xpd_fail(XPD_ERR_INVALID, "there are no records to trace: no operation or marked "
                                         "span has ended");
    if (islands > 1)
        fprintf(stderr,
                "expertctl: %d sets of ranks share no clock, operation or span, so they are only "
                "made to end together\n",
                islands);
    if (!path)
        return xpd_trace_write(stdout, report, timeline);
    FILE *to = fopen(path, "we");
    if (!to)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot write %s: %m", path);
    xpd_status_t status = xpd_trace_write(to, report, timeline);
    bool failed = ferror(to);
    if (fclose(to) != 0 || failed)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot write %s: %m", path);
    return status;
}

int xpd_ctl_trace(int argc, char **argv)
{
    const char *output = NULL;
    int32_t records = 256;
    const xpd_option_t own[] = {
        {"output", XPD_OPTION_TEXT, &output, "PATH", .help = "Default: standard output"},
        {"records", XPD_OPTION_NUMBER, &records, "N",
         "How many of each rank's operations, and of its spans, to ask a daemon for. Default: 256",
         .low = 1, .high = 1024},
        {.name = NULL}};
    xpd_report_flags_t flags;
    int exit_status = xpd_report_flags_read(&flags, own, about, argc, argv);
    if (exit_status >= 0)
        return exit_status;

    Expertd__V1__Report *report;
    if (xpd_report_get(&flags, (uint32_t)records, &report) != XPD_OK)
        return xpd_report_complain();
    xpd_write_absences(stderr, report, &flags);
    xpd_timeline_t *timeline;
    xpd_status_t status = xpd_timeline_make(report, &timeline);
    if (status == XPD_OK)
        status = write_out(output, report, timeline);
    xpd_timeline_free(timeline);
    expertd__v1__report__free_unpacked(report, NULL);
    return status == XPD_OK ? XPD_EXIT_OK : xpd_report_complain();
}
