/* expertd: reads its flags, starts its parts, and stops them on a signal. */
#include "base/options.h"
#include "base/text.h"
#include "kernels/backend.h"
#include "kernels/cpu/rows.h"
#include "proto/message.h"
#include "server/connections/acceptor.h"
#include "server/connections/connection.h"
#include "server/connections/listener.h"
#include "server/log.h"
#include "server/rpc/server.h"
#include "server/signals.h"

#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { EXIT_OK, EXIT_FAILED, EXIT_USAGE };
enum { WINDOWS_AUTO, WINDOWS_HOST };

static const char *const window_choices[] = {"auto", "host", NULL};
static const char *const kernel_choices[] = {"auto", "portable", "avx2", "avx512", NULL};

static struct {
    const char *socket, *listen, *node;
    int32_t gpu_windows, cpu_kernels;
    bool help, version;
} flags = {.socket = XPD_DEFAULT_SOCKET, .listen = XPD_DEFAULT_ADDRESS};

static const xpd_option_t options[] = {
    {"socket", XPD_OPTION_TEXT, &flags.socket, "PATH",
     "The Unix socket that ranks connect to. Default: " XPD_DEFAULT_SOCKET, .variable = true},
    {"listen", XPD_OPTION_TEXT, &flags.listen, "HOST:PORT",
     "Where gRPC is served; port 0 picks a free one. Default: " XPD_DEFAULT_ADDRESS,
     .variable = true},
    {"node", XPD_OPTION_TEXT, &flags.node, "NAME", "This node's name. Default: the host name",
     .variable = true},
    {"gpu-windows", XPD_OPTION_CHOICE, &flags.gpu_windows, NULL,
     "host puts GPU groups' windows in pinned host memory; auto does so only where it must",
     .choices = window_choices, .variable = true},
    {"cpu-kernels", XPD_OPTION_CHOICE, &flags.cpu_kernels, NULL,
     "The SIMD level of the CPU kernels; auto takes the best that the processor has",
     .choices = kernel_choices, .variable = true},
    {"help", XPD_OPTION_SWITCH, &flags.help, .help = "Print this and exit"},
    {"version", XPD_OPTION_SWITCH, &flags.version, .help = "Print the version and exit"},
    {.name = NULL},
};

static xpd_status_t configure(int argc, char **argv, xpd_address_t *address)
{
    static char host_name[256];
    flags.help = argc == 2 && strcmp(argv[1], "-h") == 0;
    xpd_status_t status = flags.help ? XPD_OK : xpd_options_parse(options, argc, argv);
    if (flags.help || flags.version)
        return XPD_OK; /* Even with a bad variable, which the help may explain. */
    XPD_TRY(status);

    if (!flags.node) {
        gethostname(host_name, sizeof host_name - 1);
        XPD_TRY(xpd_check_name("the host name, which is the default of --node,", host_name));
        flags.node = host_name;
    }
    XPD_TRY(xpd_check_name("--node", flags.node));
    XPD_TRY(xpd_address_parse("--listen", flags.listen, address));
    return xpd_cpu_rows_choose(kernel_choices[flags.cpu_kernels]);
}

/* Every connection, window and buffer holds a descriptor. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static xpd_status_t serve(xpd_address_t *address, int signals)
{
    xpd_listener_t listener;
    XPD_TRY(xpd_listener_open(&listener, flags.socket));
    const xpd_identity_t identity = {.node = flags.node,
                                     .socket = flags.socket,
                                     .cpu_kernels = xpd_cpu_rows()->name,
                                     .cuda_kernels = xpd_cuda_image(false).bytes > 0};
    xpd_status_t status = xpd_rpc_start(address, &identity);
    if (status != XPD_OK)
        goto close_listener;

    char text[XPD_ADDRESS_TEXT];
    xpd_log("expertd " XPD_VERSION " on %s, with %s CPU kernels and %s CUDA kernels", identity.node,
            identity.cpu_kernels, identity.cuda_kernels ? "the" : "no");
    xpd_log("ready: socket %s, gRPC %s", flags.socket, xpd_address_text(address, text));
    xpd_accept_until(signals, listener.socket, flags.gpu_windows == WINDOWS_HOST);

    xpd_log("stopping");
    xpd_rpc_set_serving(false);
    xpd_listener_refuse(&listener);
    xpd_connections_stop();
    xpd_rpc_stop();
close_listener:
    /* Last, so that a successor which gets the socket also finds the port free. */
    xpd_listener_close(&listener);
    return status;
}

static int complain(int exit_status)
{
    fprintf(stderr, "expertd: %s\n%s", xpd_last_error(),
            exit_status == EXIT_USAGE ? "Try expertd --help.\n" : "");
    return exit_status;
}

int main(int argc, char **argv)
{
    xpd_address_t address;
    if (configure(argc, argv, &address) != XPD_OK)
        return complain(EXIT_USAGE);
    if (flags.help) {
        puts("Usage: expertd [FLAGS]\n\n"
             "Moves tokens between the ranks of mixture-of-experts models on this node.\n"
             "A flag overrides its variable. SIGTERM, SIGINT or SIGHUP stops the daemon.\n");
        xpd_options_print(options, stdout);
        return EXIT_OK;
    }
    if (flags.version) {
        puts("expertd " XPD_VERSION);
        return EXIT_OK;
    }

    int signals;
    raise_descriptor_limit();
    if (xpd_signals_take(&signals) != XPD_OK || serve(&address, signals) != XPD_OK)
        return complain(EXIT_FAILED);
    xpd_log("stopped");
    return EXIT_OK;
}
