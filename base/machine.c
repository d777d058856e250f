#include "base/machine.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *xpd_boot_id(char text[XPD_BOOT_ID_TEXT])
{
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(text, XPD_BOOT_ID_TEXT, file))
        text[0] = '\0';
    if (file)
        fclose(file);
    return text;
}

/* From the cgroup up to the root, which is all of the path that a container may see. */
static void lower_to_cgroup(xpd_memory_limit_t *limit, const char *root, char *cgroup,
                            const char *name)
{
    for (char *end = cgroup + strlen(cgroup); end; end = strrchr(cgroup, '/')) {
        char path[PATH_MAX], text[32] = "", *rest;
        *end = '\0';
        snprintf(path, sizeof path, "%s%s/%s", root, cgroup, name);
        FILE *file = fopen(path, "re");
        if (!file)
            continue;
        bool has_line = fgets(text, sizeof text, file);
        fclose(file);
        uint64_t bytes = strtoull(text, &rest, 10);
        if (has_line && rest != text && bytes < limit->bytes) /* Not "max". */
            *limit = (xpd_memory_limit_t){bytes, true};
    }
}

xpd_memory_limit_t xpd_memory_limit(void)
{
    xpd_memory_limit_t limit = {(uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE),
                                false};
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file)
        return limit;
    for (char line[1024]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *version_1 = strstr(line, ":memory:");
        if (strncmp(line, "0::", 3) == 0)
            lower_to_cgroup(&limit, "/sys/fs/cgroup", line + 3, "memory.max");
        else if (version_1)
            lower_to_cgroup(&limit, "/sys/fs/cgroup/memory", version_1 + strlen(":memory:"),
                            "memory.limit_in_bytes");
    }
    fclose(file);
    return limit;
}
