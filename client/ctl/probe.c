/* expertctl probe */
#include "base/wait.h"
#include "client/ctl/commands.h"
#include "client/ctl/rpc.h"
#include "client/ctl/table.h"
#include "proto/wire.h"

#include <expertd.pb-c.h>
#include <network.pb-c.h>
#include <string.h>

static const char about[] =
    "Sends checked messages from each of a daemon's rails to each peer, and times their round\n"
    "trips. Paced ones go one at a time. A burst goes back to back, which shows queues and\n"
    "bandwidth. Each run sends for at most --timeout (30 s at most), and gives a link up after as\n"
    "long. The exit status is 0 only if every run was ok.";

static const char *const modes[] = {"both", "paced", "burst", NULL};

static void describe(const void *runs, size_t index, xpd_row_t *row)
{
    const Expertd__V1__ProbeRun *run = ((Expertd__V1__ProbeRun *const *)runs)[index];
    xpd_row_add(row, "%s", *run->peer ? run->peer : run->address);
    xpd_row_add(row, "%s%s%s", run->from_device, *run->from_device ? " > " : "", run->to_device);
    xpd_row_add(row, "%s", run->mode);
    if (!run->messages)
        return;
    xpd_row_add(row, "%u x %u B", run->messages, run->bytes);
    const uint64_t times[] = {run->best_ns, run->median_ns, run->mean_ns, run->p99_ns};
    for (size_t i = 0; i < sizeof times / sizeof *times; i++)
        xpd_row_add(row, "%.1f", (double)times[i] / XPD_US);
    if (run->bytes_per_second > 0)
        xpd_row_add(row, "%.3g", run->bytes_per_second / 1e9);
}

static void print_notes(const void *runs, size_t index)
{
    const Expertd__V1__ProbeRun *run = ((Expertd__V1__ProbeRun *const *)runs)[index];
    if (*run->reason)
        xpd_print_line("  %s: %s", run->outcome, run->reason);
}

static xpd_status_t show(const Expertd__V1__ProbeResponse *reply, bool json)
{
    static const xpd_table_t table = {
        {"PEER", "LINK", "MODE", "MESSAGES", "BEST", "MEDIAN", "MEAN", "P99", "GB/S"},
        describe,
        print_notes};
    if (json) {
        XPD_TRY(xpd_ctl_print_message(&reply->base));
    } else if (reply->n_runs) {
        xpd_print_line("Round trips from %s, in microseconds", reply->node);
        xpd_table_print(&table, (const void *)reply->runs, reply->n_runs);
    }
    if (!reply->n_runs)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "the daemon has found no peer; see its --peers");
    size_t bad = 0;
    for (size_t i = 0; i < reply->n_runs; i++)
        bad += strcmp(reply->runs[i]->outcome, "ok") != 0;
    return bad ? xpd_fail(XPD_ERR_SYSTEM, "%zu of %zu runs were not ok", bad, reply->n_runs)
               : XPD_OK;
}

static xpd_status_t probe(const xpd_rpc_flags_t *flags, const Expertd__V1__ProbeRequest *request)
{
    /* The probe's own deadline is long, so a daemon that does not answer is found out first. */
    const Expertd__V1__StatusRequest empty = EXPERTD__V1__STATUS_REQUEST__INIT;
    const xpd_rpc_t greeting = {XPD_STATUS_PATH, &empty.base,
                                &expertd__v1__status_response__descriptor};
    const xpd_rpc_t rpc = {XPD_PROBE_PATH, &request->base,
                           &expertd__v1__probe_response__descriptor};
    ProtobufCMessage *reply;
    XPD_TRY(xpd_ctl_call(&flags->address, flags->timeout_s, &greeting, &reply));
    protobuf_c_message_free_unpacked(reply, NULL);
    XPD_TRY(xpd_ctl_call(&flags->address, XPD_PROBE_REPLY_SECONDS, &rpc, &reply));
    xpd_status_t status = show((const Expertd__V1__ProbeResponse *)reply, flags->json);
    protobuf_c_message_free_unpacked(reply, NULL);
    return status;
}

int xpd_ctl_probe(int argc, char **argv)
{
    const char *peer = "";
    int32_t mode = 0, bytes = 0, messages = 0, interval_us = 0;
    bool all_pairs = false, gpu_memory = false;
    const xpd_option_t options[] = {
        {"peer", XPD_OPTION_TEXT, &peer, "NODE", .help = "Only this peer"},
        {"mode", XPD_OPTION_CHOICE, &mode, .choices = modes, .help = "Default: both"},
        {"bytes", XPD_OPTION_NUMBER, &bytes, "N",
         "Of a message, rounded up to 8. Default: 64 if paced, and the most, 261120, in a burst",
         .low = 1, .high = XPD_PIECE_BYTES},
        {"messages", XPD_OPTION_NUMBER, &messages, "N",
         "In a run. Default: 200 if paced, and 500 in a burst", .low = 1,
         .high = XPD_PROBE_MOST_MESSAGES},
        {"interval-us", XPD_OPTION_NUMBER, &interval_us, "N",
         "From one paced message to the next. Default: 1000", .low = 1,
         .high = XPD_SECOND / XPD_US},
        {"all-pairs", XPD_OPTION_SWITCH, &all_pairs,
         .help = "Pair each rail with all of a peer's, not with one"},
        {"gpu-memory", XPD_OPTION_SWITCH, &gpu_memory,
         .help = "From and into the memory of each rail's GPU, as on the direct path"},
        {.name = NULL},
    };
    xpd_rpc_flags_t flags;
    int exit_status = xpd_rpc_flags_read(&flags, options, about, argc, argv);
    if (exit_status >= 0)
        return exit_status;
    if (*peer && xpd_check_name("--peer", peer) != XPD_OK)
        return xpd_ctl_complain(XPD_EXIT_USAGE);
    Expertd__V1__ProbeRequest request = EXPERTD__V1__PROBE_REQUEST__INIT;
    request.peer = (char *)peer;
    request.mode = mode ? (char *)modes[mode] : "";
    request.bytes = (uint32_t)(bytes + 7) / 8 * 8;
    request.messages = (uint32_t)messages;
    request.interval_us = (uint32_t)interval_us;
    request.timeout_ms = xpd_probe_timeout_ms(flags.timeout_s);
    request.all_pairs = all_pairs;
    request.gpu_memory = gpu_memory;
    return probe(&flags, &request) == XPD_OK ? XPD_EXIT_OK : xpd_ctl_complain(XPD_EXIT_FAILURE);
}
