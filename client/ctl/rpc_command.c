#include "client/ctl/rpc_command.h"

#include "base/wait.h"
#include "client/ctl/commands.h"
#include "client/ctl/rpc_json.h"
#include "proto/message.h"

#include <stdlib.h>
#include <string.h>

static struct {
    const char *addr;
    int64_t timeout_ns;
    bool json, help;
} flags = {.addr = XPD_DEFAULT_ADDRESS, .timeout_ns = 5 * XPD_SECOND};

static const xpd_option_t options[] = {
    {"addr", XPD_OPTION_TEXT, &flags.addr, "HOST:PORT",
     "The daemon's gRPC address. Default: " XPD_DEFAULT_ADDRESS, .variable = true},
    {"timeout", XPD_OPTION_TIME, &flags.timeout_ns, "SECONDS",
     .help = "How long to wait for the reply, such as 2, 0.5s or 200ms. Default: 5", .low = 1,
     .high = 3600000},
    {"json", XPD_OPTION_SWITCH, &flags.json, .help = "Print the reply as JSON"},
    {"help", XPD_OPTION_SWITCH, &flags.help, .help = "Print this and exit"},
    {.name = NULL},
};

static xpd_status_t configure(int argc, char **argv, xpd_address_t *address, double *timeout_s)
{
    XPD_TRY(xpd_options_parse(options, argc, argv));
    XPD_TRY(xpd_address_parse("--addr", flags.addr, address));
    XPD_TRY(xpd_check_range("the port of --addr", address->port, 1, UINT16_MAX));
    *timeout_s = (double)flags.timeout_ns / XPD_SECOND;
    return XPD_OK;
}

static int complain(int exit_status)
{
    fprintf(stderr, "expertctl: %s\n", xpd_last_error());
    return exit_status;
}

int xpd_ctl_run_rpc(const xpd_rpc_command_t *command, int argc, char **argv)
{
    xpd_address_t address;
    double timeout_s;
    xpd_status_t status = configure(argc, argv, &address, &timeout_s);
    if (flags.help) {
        printf("Usage: expertctl %s [FLAGS]\n\n%s\n\n", argv[0], command->about);
        xpd_options_print(options, stdout);
        return XPD_EXIT_OK;
    }
    if (status != XPD_OK)
        return complain(XPD_EXIT_USAGE);

    ProtobufCMessage *reply;
    if (xpd_ctl_call(&address, timeout_s, &command->rpc, &reply) != XPD_OK)
        return complain(XPD_EXIT_FAILURE);
    if (flags.json)
        status = xpd_ctl_print_message(reply);
    else
        command->print(reply);
    bool good = !command->is_good || command->is_good(reply);
    protobuf_c_message_free_unpacked(reply, NULL);
    if (status != XPD_OK)
        return complain(XPD_EXIT_FAILURE);
    return good ? XPD_EXIT_OK : XPD_EXIT_FAILURE;
}
