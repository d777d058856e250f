/* expertctl drain */
#include "client/ctl/commands.h"
#include "client/ctl/rpc.h"
#include "client/ctl/table.h"

#include <expertd.pb-c.h>
#include <math.h>

#define GREETING_SECONDS 5
#define NO_LIMIT_SECONDS 1e9

static const char about[] =
    "Has a daemon refuse new groups and turn its readiness off. Its groups go on. Only for admins.";

static xpd_status_t call(const xpd_rpc_flags_t *flags, bool undo, bool wait, bool print,
                         double timeout_s)
{
    Expertd__V1__DrainRequest request = EXPERTD__V1__DRAIN_REQUEST__INIT;
    request.undo = undo;
    request.wait = wait;
    const xpd_rpc_t rpc = {XPD_DRAIN_PATH, &request.base, &expertd__v1__drain_response__descriptor};
    ProtobufCMessage *message;
    XPD_TRY(xpd_ctl_call(&flags->address, timeout_s, &rpc, &message));
    const Expertd__V1__DrainResponse *reply = (const Expertd__V1__DrainResponse *)message;
    xpd_status_t status = XPD_OK;
    if (flags->json)
        status = print ? xpd_ctl_print_message(message) : XPD_OK;
    else if (!reply->draining)
        xpd_print_line("%s takes new groups.", reply->node);
    else if (reply->groups)
        xpd_print_line("%s is draining, with %u group%s left.", reply->node, reply->groups,
                       reply->groups == 1 ? "" : "s");
    else if (print)
        xpd_print_line("%s is drained.", reply->node);
    fflush(stdout);
    protobuf_c_message_free_unpacked(message, NULL);
    return status;
}

static xpd_status_t drain(const xpd_rpc_flags_t *flags, bool undo, bool wait)
{
    if (!wait)
        return call(flags, undo, false, true, flags->timeout_s);
    /* The wait may have no limit, so a daemon that does not answer is found out first. */
    XPD_TRY(call(flags, false, false, false, fmax(flags->timeout_s, GREETING_SECONDS)));
    xpd_status_t status =
        call(flags, false, true, true, flags->timeout_given ? flags->timeout_s : NO_LIMIT_SECONDS);
    if (status == XPD_ERR_TIMEOUT)
        xpd_set_error("groups are left after %g s, and the drain goes on", flags->timeout_s);
    return status;
}

int xpd_ctl_drain(int argc, char **argv)
{
    bool wait = false, undo = false;
    const xpd_option_t options[] = {
        {"wait", XPD_OPTION_SWITCH, &wait,
         .help = "Return when the last group has gone: without limit, unless --timeout is given"},
        {"undo", XPD_OPTION_SWITCH, &undo, .help = "Take new groups again"},
        {.name = NULL},
    };
    xpd_rpc_flags_t flags;
    int exit_status = xpd_rpc_flags_read(&flags, options, about, argc, argv);
    if (exit_status >= 0)
        return exit_status;
    if (wait && undo) {
        xpd_set_error("--undo and --wait exclude each other");
        return xpd_ctl_complain(XPD_EXIT_USAGE);
    }
    return drain(&flags, undo, wait) == XPD_OK ? XPD_EXIT_OK : xpd_ctl_complain(XPD_EXIT_FAILURE);
}
