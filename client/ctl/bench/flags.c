#include "client/ctl/bench/cell.h"

#include "client/ctl/bench/nodes.h"
#include "client/ctl/commands.h"
#include "proto/shape.h"
#include "rpc/tls.h"

#include <string.h>

#define MAX_OPTIONS 64

int xpd_bench_refuse(const char *command)
{
    fprintf(stderr, "expertctl %s: %s\nTry expertctl %s --help.\n", command, xpd_last_error(),
            command);
    return XPD_EXIT_USAGE;
}

bool xpd_bench_parse(xpd_bench_flags_t *flags, const xpd_option_t *own, const char *about, int argc,
                     char **argv, int *exit_status)
{
    xpd_tls_flags_t unused = {0}; /* Private daemons are called in plaintext. */
    const xpd_option_t shared[] = {
        {"device", XPD_OPTION_CHOICE, &flags->device, .choices = xpd_device_names,
         .help = "On cuda, this machine's ranks take its visible GPUs in turn. Default: cpu."},
        {"nodes", XPD_OPTION_NUMBER, &flags->nodes, "N",
         "Daemons to spread the ranks over, in runs. Private ones are peers on loopback. Default: "
         "1.",
         .low = 1, .high = XPD_MAX_NODES},
        {"socket", XPD_OPTION_TEXT, &flags->socket, "PATH",
         .help = "Use the daemon on this socket instead of starting a private one."},
        {"addr", XPD_OPTION_TEXT, &flags->addr, "HOST:PORT",
         .help = "No effect here, nor have the --tls flags: ranks reach a daemon by its socket."},
        XPD_TLS_OPTIONS(&unused),
        {"json", XPD_OPTION_SWITCH, &flags->json, .help = "Print JSON."},
        {"help", XPD_OPTION_SWITCH, &flags->help, .help = "Print this."},
        {.name = NULL},
    };
    xpd_option_t options[MAX_OPTIONS];
    size_t count = 0;
    for (; own[count].name; count++)
        options[count] = own[count];
    memcpy(options + count, shared, sizeof shared);

    flags->nodes = 1;
    if (xpd_options_parse(options, argc, argv) != XPD_OK) {
        *exit_status = xpd_bench_refuse(argv[0]);
        return false;
    }
    if (flags->help) {
        *exit_status = xpd_ctl_help(argv[0], about, options);
        return false;
    }
    if (flags->addr && !flags->socket)
        fprintf(stderr,
                "expertctl %s: using a private daemon, not %s; --socket names a running one\n",
                argv[0], flags->addr);
    return true;
}
