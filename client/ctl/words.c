/* Units and usage, as every command prints them. */
#include "client/ctl/commands.h"

#include <stdio.h>

const char *xpd_time_text(double ns, char text[XPD_UNITS_TEXT])
{
    static const char *const units[] = {"ns", "µs", "ms", "s"};
    int unit = 0;
    for (; unit < 3 && ns >= 999.5; unit++)
        ns /= 1000;
    snprintf(text, XPD_UNITS_TEXT, "%.*f %s", unit > 0 && ns < 99.95, ns, units[unit]);
    return ns == 0 ? "0" : text;
}

const char *xpd_size_text(double bytes, char text[XPD_UNITS_TEXT])
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    int unit = 0;
    for (; unit < 6 && bytes >= 1024; unit++)
        bytes /= 1024;
    snprintf(text, XPD_UNITS_TEXT, "%.*f %s", unit > 0, bytes, units[unit]);
    return text;
}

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
