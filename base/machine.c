#include "base/machine.h"

#include <stdio.h>

const char *xpd_boot_id(char text[XPD_BOOT_ID_TEXT])
{
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(text, XPD_BOOT_ID_TEXT, file))
        text[0] = '\0';
    if (file)
        fclose(file);
    return text;
}
