/* expertctl doctor */
#include "client/ctl/doctor/doctor.h"

#include "client/ctl/commands.h"

static const char about[] =
    "Checks a daemon's GPUs, RDMA ports and peers, tests each path for stale data, and measures\n"
    "each pair of GPUs and each rail. Run it on the daemon's machine. The exit status is 1 if a\n"
    "check fails; having no GPU or no RDMA is no failure.";

static void examine(xpd_checks_t *checks, const xpd_facts_t *facts, const char *socket,
                    bool no_self_test)
{
    const Expertd__V1__StatusResponse *status = facts->status;
    xpd_judge(checks, "daemon", status->node, XPD_PASS, NULL, "version %s, with %s CPU kernels%s%s",
              status->version, status->cpu_kernels, *status->ucx_version ? " and UCX " : "",
              status->ucx_version);
    xpd_doctor_gpus(checks, facts);
    xpd_doctor_network(checks, facts);
    if (no_self_test) {
        xpd_judge(checks, "self_test", "", XPD_SKIP, NULL, "--no-self-test was given");
        return;
    }
    xpd_doctor_test_links(checks, facts); /* First, while Ctrl-C still ends a call at once. */
    xpd_doctor_test_pairs(checks, facts);
    xpd_doctor_test_groups(checks, facts, socket ? socket : status->socket);
}

int xpd_ctl_doctor(int argc, char **argv)
{
    const char *socket = NULL;
    bool no_self_test = false, crossover = false;
    const xpd_option_t options[] = {
        {"socket", XPD_OPTION_TEXT, &socket, "PATH",
         .help = "The daemon's socket, if its path here is not the one that the daemon uses"},
        {"no-self-test", XPD_OPTION_SWITCH, &no_self_test, .help = "Run no group and no probe"},
        {"crossover", XPD_OPTION_SWITCH, &crossover,
         .help =
             "Also time small calls on this machine's GPUs, to judge the daemon's --line-bytes"},
        {.name = NULL},
    };
    xpd_rpc_flags_t flags;
    int exit_status = xpd_rpc_flags_read(&flags, options, about, argc, argv);
    if (exit_status >= 0)
        return exit_status;
    xpd_checks_t checks;
    xpd_checks_open(&checks, flags.json);
    xpd_facts_t facts;
    if (xpd_facts_gather(&facts, &flags) == XPD_OK) {
        examine(&checks, &facts, socket, no_self_test);
        if (crossover)
            xpd_doctor_time_lines(&checks, &facts);
    } else {
        xpd_judge(
            &checks, "daemon", "", XPD_FAIL,
            "Start expertd, or give its --listen address with --addr. If it runs, see its log.",
            "%s", xpd_last_error());
    }
    xpd_facts_free(&facts);
    return xpd_checks_close(&checks);
}
