/* expertctl: finds the command and runs it. gRPC is not started here, since some commands fork. */
#include "client/ctl/commands.h"
#include "proto/message.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} command_t;

static const command_t commands[] = {
    {"demo", xpd_ctl_demo, "Start a private daemon and ranks, and run checked rounds"},
    {"bench", xpd_ctl_bench, "Time dispatch and combine"},
    {"events", xpd_ctl_events, "Print what happens to a daemon's groups and peers"},
    {"health", xpd_ctl_health, "Ask a daemon whether it is serving"},
    {"doctor", xpd_ctl_doctor, "Check a daemon's GPUs, NICs and peers, and test each path"},
    {"probe", xpd_ctl_probe, "Time the links to a daemon's peers"},
    {"status", xpd_ctl_status, "List a daemon's groups, and whom each is waiting for"},
    {"diagnose", xpd_ctl_diagnose, "Say why a group is slow or stuck"},
    {"stats", xpd_ctl_stats, "Show where each rank's operations spend their time"},
    {"top", xpd_ctl_top, "Watch rates, stalls and who waits for whom"},
    {"trace", xpd_ctl_trace, "Write the recent records as a Perfetto trace"},
    {"size", xpd_ctl_size, "Work out the memory that a group will take"},
    {"drain", xpd_ctl_drain, "Have a daemon refuse new groups, and wait for its last"},
    {"evict", xpd_ctl_evict, "End a rank as though it had died"},
    {.name = NULL},
};

static void print_usage(FILE *to)
{
    fputs("Usage: expertctl [--addr HOST:PORT] COMMAND [--json] [FLAGS]\n\n", to);
    for (const command_t *command = commands; command->name; command++)
        fprintf(to, "  %-10s%s\n", command->name, command->summary);
    fputs("\n--addr ($EXPERTD_ADDR) is the daemon's gRPC address. Default: " XPD_DEFAULT_ADDRESS
          "\n--tls-cert, --tls-key and --tls-ca ($EXPERTD_TLS_CERT and so on) are for one with TLS."
          "\nexpertctl COMMAND --help lists a command's flags, and --version prints the version.\n"
          "The exit status is 0, 1 for a failure, or 2 for bad usage.\n",
          to);
}

static const command_t *find_command(const char *name)
{
    for (const command_t *command = commands; command->name; command++)
        if (strcmp(command->name, name) == 0)
            return command;
    return NULL;
}

static bool has_word(int argc, char **argv, const char *word)
{
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], word) == 0)
            return true;
    return false;
}

/* The first word that is neither a flag nor a flag's value, or 0. A command's name is no value. */
static int command_position(int argc, char **argv)
{
    bool may_be_value = false;
    for (int i = 1; i < argc; i++) {
        bool flag = argv[i][0] == '-';
        if (!flag && (!may_be_value || find_command(argv[i])))
            return i;
        may_be_value = flag && !strchr(argv[i], '=') && strcmp(argv[i], "--json") != 0;
    }
    return 0;
}

static int run(int argc, char **argv)
{
    static char help_flag[] = "--help";
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], "-h") == 0 || (i == 1 && strcmp(argv[i], "help") == 0))
            argv[i] = help_flag;
    if (has_word(argc, argv, "--version")) {
        puts("expertctl " XPD_VERSION);
        return XPD_EXIT_OK;
    }
    int position = command_position(argc, argv);
    if (position == 0) {
        bool asked = has_word(argc, argv, help_flag);
        print_usage(asked ? stdout : stderr);
        return asked ? XPD_EXIT_OK : XPD_EXIT_USAGE;
    }
    char *name = argv[position];
    const command_t *command = find_command(name);
    if (!command) {
        fprintf(stderr, "expertctl: unknown command \"%s\"\n\n", name);
        print_usage(stderr);
        return XPD_EXIT_USAGE;
    }
    memmove(&argv[2], &argv[1], (size_t)(position - 1) * sizeof *argv);
    argv[1] = name;
    return command->run(argc - 1, argv + 1);
}

int main(int argc, char **argv)
{
    int exit_status = run(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        perror("expertctl: cannot write the output");
        return XPD_EXIT_FAILURE;
    }
    return exit_status;
}
