#include "server/rpc/access.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define END_TEXT 40

/* The columns of the kernel's tables. */
enum { LOCAL = 1, REMOTE = 2, STATE = 3, USER = 7, INODE = 9, COLUMNS = 10 };

/* As those tables have it. */
static void write_end(const xpd_tcp_end_t *end, bool v6, char text[END_TEXT])
{
    for (int word = v6 ? 0 : 3; word < 4; word++)
        text += sprintf(text, "%08X", end->host.s6_addr32[word]);
    sprintf(text, ":%04X", end->port);
}

static bool look_up(const xpd_tcp_end_t *from, const xpd_tcp_end_t *to, bool v6, uid_t *user)
{
    char local[END_TEXT], remote[END_TEXT], line[256];
    write_end(from, v6, local);
    write_end(to, v6, remote);
    FILE *table = fopen(v6 ? "/proc/self/net/tcp6" : "/proc/self/net/tcp", "re");
    if (!table)
        return false;
    bool found = false;
    while (!found && fgets(line, sizeof line, table)) {
        char *cells[COLUMNS], *rest;
        for (int i = 0; i < COLUMNS; i++)
            cells[i] = strtok_r(i ? NULL : line, " ", &rest);
        /* A socket that its process has closed shows as root's, with no inode. */
        found = cells[INODE] && strcmp(cells[LOCAL], local) == 0 &&
                strcmp(cells[REMOTE], remote) == 0 && strcmp(cells[STATE], "01") == 0 &&
                strcmp(cells[INODE], "0") != 0;
        if (found)
            *user = (uid_t)strtoul(cells[USER], NULL, 10);
    }
    fclose(table);
    return found;
}

xpd_status_t xpd_socket_owner(const xpd_tcp_end_t *from, const xpd_tcp_end_t *to, uid_t *user)
{
    if ((IN6_IS_ADDR_V4MAPPED(&from->host) && look_up(from, to, false, user)) ||
        look_up(from, to, true, user))
        return XPD_OK;
    return xpd_fail(XPD_ERR_DENIED, "but no process of this node holds the caller's socket");
}
