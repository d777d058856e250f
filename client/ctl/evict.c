/* expertctl evict */
#include "base/text.h"
#include "client/ctl/commands.h"
#include "client/ctl/rpc.h"
#include "client/ctl/table.h"

#include <expertd.pb-c.h>

static const char about[] =
    "Ends a rank of a group as though it had died. Its process is not signalled. Ask the daemon\n"
    "that has the rank; any other names that one. Only for admins.";

static xpd_status_t evict(const xpd_rpc_flags_t *flags, const char *group, const char *job,
                          uint32_t rank)
{
    Expertd__V1__EvictRequest request = EXPERTD__V1__EVICT_REQUEST__INIT;
    request.group = (char *)group;
    request.job = (char *)job;
    request.which_case = EXPERTD__V1__EVICT_REQUEST__WHICH_RANK;
    request.rank = rank;
    const xpd_rpc_t rpc = {XPD_EVICT_PATH, &request.base, &expertd__v1__evict_response__descriptor};
    ProtobufCMessage *reply;
    XPD_TRY(xpd_ctl_call(&flags->address, flags->timeout_s, &rpc, &reply));
    xpd_status_t status = XPD_OK;
    if (flags->json)
        status = xpd_ctl_print_message(reply);
    else
        xpd_print_line("%s has evicted rank %u of group \"%s\".",
                       ((const Expertd__V1__EvictResponse *)reply)->node, rank, group);
    protobuf_c_message_free_unpacked(reply, NULL);
    return status;
}

int xpd_ctl_evict(int argc, char **argv)
{
    const char *group = NULL, *job = "";
    int32_t rank = -1;
    const xpd_option_t options[] = {
        {"group", XPD_OPTION_TEXT, &group, "NAME", .help = "Required"},
        {"job", XPD_OPTION_TEXT, &job, "TEXT",
         .help = "Required if several jobs have such a group"},
        {"rank", XPD_OPTION_NUMBER, &rank, "N", "Required", .high = XPD_MAX_RANKS - 1},
        {.name = NULL},
    };
    xpd_rpc_flags_t flags;
    int exit_status = xpd_rpc_flags_read(&flags, options, about, argc, argv);
    if (exit_status >= 0)
        return exit_status;
    if (!group || rank < 0) {
        xpd_set_error("evict needs --group and --rank");
        return xpd_ctl_complain(XPD_EXIT_USAGE);
    }
    if (xpd_check_name("--group", group) != XPD_OK ||
        (*job && xpd_check_name("--job", job) != XPD_OK))
        return xpd_ctl_complain(XPD_EXIT_USAGE);
    return evict(&flags, group, job, (uint32_t)rank) == XPD_OK ? XPD_EXIT_OK
                                                               : xpd_ctl_complain(XPD_EXIT_FAILURE);
}
