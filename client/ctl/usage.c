#include "client/ctl/commands.h"

int xpd_ctl_help(const char *command, const char *about, const xpd_option_t *options)
{
    printf("Usage: expertctl %s [FLAGS]\n\n%s\n\n", command, about);
    xpd_options_print(options, stdout);
    return XPD_EXIT_OK;
}

int xpd_ctl_complain(int exit_status)
{
    fprintf(stderr, "expertctl: %s\n", xpd_last_error());
    return exit_status;
}
