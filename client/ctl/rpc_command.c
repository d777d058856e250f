#include "client/ctl/rpc.h"

#include "base/wait.h"
#include "client/ctl/commands.h"

#include <stdlib.h>
#include <string.h>

#define MOST_OWN_FLAGS 16
#define DEFAULT_SECONDS 5

static struct {
    const char *addr;
    int64_t timeout_ns;
    bool json, help;
} flags = {.addr = XPD_DEFAULT_ADDRESS};

static const xpd_option_t options[] = {
    XPD_TARGET_OPTIONS(&flags.addr),
    {"timeout", XPD_OPTION_TIME, &flags.timeout_ns, "SECONDS",
     .help = "How long to wait for the reply, such as 2, 0.5s or 200ms. Default: 5", .low = 1,
     .high = 3600000},
    {"json", XPD_OPTION_SWITCH, &flags.json, .help = "Print the reply as JSON"},
    {"help", XPD_OPTION_SWITCH, &flags.help, .help = "Print this and exit"},
    {.name = NULL},
};

static xpd_status_t configure(const xpd_option_t *all, int argc, char **argv, xpd_rpc_flags_t *read)
{
    XPD_TRY(xpd_options_parse(all, argc, argv));
    XPD_TRY(xpd_ctl_check_target(flags.addr, &read->address));
    read->timeout_given = flags.timeout_ns;
    read->timeout_s = flags.timeout_ns ? (double)flags.timeout_ns / XPD_SECOND : DEFAULT_SECONDS;
    read->json = flags.json;
    return XPD_OK;
}

int xpd_rpc_flags_read(xpd_rpc_flags_t *read, const xpd_option_t *own, const char *about, int argc,
                       char **argv)
{
    xpd_option_t all[MOST_OWN_FLAGS + sizeof options / sizeof *options];
    size_t count = 0;
    for (; own && own[count].name && count < MOST_OWN_FLAGS; count++)
        all[count] = own[count];
    memcpy(all + count, options, sizeof options);
    xpd_status_t status = configure(all, argc, argv, read);
    if (flags.help)
        return xpd_ctl_help(argv[0], about, all);
    return status == XPD_OK ? -1 : xpd_ctl_complain(XPD_EXIT_USAGE);
}

int xpd_ctl_run_rpc(const xpd_rpc_command_t *command, int argc, char **argv)
{
    xpd_rpc_flags_t read = {0};
    int exit_status = xpd_rpc_flags_read(&read, NULL, command->about, argc, argv);
    if (exit_status >= 0)
        return exit_status;

    xpd_status_t status = XPD_OK;
    ProtobufCMessage *reply;
    if (xpd_ctl_call(&read.address, read.timeout_s, &command->rpc, &reply) != XPD_OK)
        return xpd_ctl_complain(XPD_EXIT_FAILURE);
    if (flags.json)
        status = xpd_ctl_print_message(reply);
    else
        command->print(reply);
    bool good = !command->is_good || command->is_good(reply);
    protobuf_c_message_free_unpacked(reply, NULL);
    if (status != XPD_OK)
        return xpd_ctl_complain(XPD_EXIT_FAILURE);
    return good ? XPD_EXIT_OK : XPD_EXIT_FAILURE;
}
