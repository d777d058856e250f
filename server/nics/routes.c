#include "server/nics/choosing.h"

#include <limits.h>
#include <net/route.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COLUMNS = 10 };

typedef struct {
    const char *file;
    int interface, mask, flags, metric; /* Columns. */
    int metric_base;
} table_t;

static const table_t ipv4 = {"route", 0, 7, 3, 6, 10}, ipv6 = {"ipv6_route", 9, 1, 8, 5, 16};

static bool split(char *line, char *columns[COLUMNS])
{
    char *rest = NULL;
    for (int i = 0; i < COLUMNS; i++)
        if (!(columns[i] = strtok_r(i ? NULL : line, " \t\n", &rest)))
            return false;
    return true;
}

static bool search(const char *root, const table_t *table, char interface[IF_NAMESIZE])
{
    char path[PATH_MAX], line[256], *columns[COLUMNS];
    snprintf(path, sizeof path, "%s/proc/net/%s", root, table->file);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    uint64_t lowest = UINT64_MAX;
    while (fgets(line, sizeof line, file)) {
        if (!split(line, columns))
            continue;
        const char *name = columns[table->interface], *mask = columns[table->mask];
        uint32_t metric = (uint32_t)strtoul(columns[table->metric], NULL, table->metric_base);
        unsigned long flags = strtoul(columns[table->flags], NULL, 16);
        /* A black hole is not marked as rejecting, but its interface is "*" or lo. */
        bool leads_out = (flags & (RTF_UP | RTF_REJECT)) == RTF_UP && strcmp(name, "*") != 0 &&
                         strcmp(name, "lo") != 0;
        if (leads_out && mask[strspn(mask, "0")] == '\0' && metric < lowest) {
            lowest = metric;
            snprintf(interface, IF_NAMESIZE, "%s", name);
        }
    }
    fclose(file);
    return lowest != UINT64_MAX;
}

bool xpd_default_route(const char *root, char interface[IF_NAMESIZE])
{
    return search(root, &ipv4, interface) || search(root, &ipv6, interface);
}
