#include "server/rpc/access.h"
#include "server/groups/groups.h"
#include "server/ip.h"
#include "server/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

/* Fails unless a process holds a socket that is connected from the one end to the other. */
static xpd_status_t find_owner(const xpd_tcp_end_t *from, const xpd_tcp_end_t *to, uid_t *user)
{
    if ((IN6_IS_ADDR_V4MAPPED(&from->host) && look_up(from, to, false, user)) ||
        look_up(from, to, true, user))
        return XPD_OK;
    return xpd_fail(XPD_ERR_DENIED, "but no process of this node holds the caller's socket");
}

static bool allows(xpd_access_t held, xpd_access_t needed)
{
    return held == needed || held == XPD_ACCESS_FULL || needed == XPD_ACCESS_HEALTH ||
           (needed == XPD_ACCESS_READ && held != XPD_ACCESS_HEALTH);
}

xpd_allowance_t xpd_access_allowance(xpd_access_t access)
{
    if (access == XPD_ACCESS_HEALTH)
        return (xpd_allowance_t){128, 256, 64 << 10, 32 << 20};
    if (xpd_settings.peers && allows(access, XPD_ACCESS_PEER))
        return (xpd_allowance_t){2 * XPD_MAX_PEERS, 4 * XPD_MAX_PEERS, XPD_MAX_STATE_BYTES,
                                 512 << 20};
    return (xpd_allowance_t){256, 1024, 64 << 10, 64 << 20};
}

static const char *refusal(xpd_access_t held, xpd_access_t needed)
{
    if (held == XPD_ACCESS_HEALTH)
        return "is not served on this port, which is only for health";
    if (needed == XPD_ACCESS_PEER)
        return "is only for daemons, and the caller's certificate lacks the daemon's --tls-name";
    if (!xpd_settings.tls.cert)
        return "needs an admin, and under --insecure only callers on the daemon's own node are";
    return "needs an admin, and no name of the caller's certificate is in the daemon's --admins";
}

static bool is_listed(const char *name)
{
    static const char gaps[] = ", \t\r\n";
    for (const char *at = xpd_settings.admins; at && *(at += strspn(at, gaps));) {
        size_t length = strcspn(at, gaps);
        if (length == strlen(name) && memcmp(at, name, length) == 0)
            return true;
        at += length;
    }
    return false;
}

xpd_access_t xpd_access_by_certificate(X509 *cert)
{
    char name[XPD_TLS_NAME_TEXT];
    bool admin = false;
    for (int i = 0; !admin && xpd_tls_name_at(cert, i, name); i++)
        admin = is_listed(name);
    if (xpd_tls_is_daemon(cert, xpd_settings.tls.name))
        return admin ? XPD_ACCESS_FULL : XPD_ACCESS_PEER;
    return admin ? XPD_ACCESS_ADMIN : XPD_ACCESS_READ;
}

xpd_access_t xpd_access_by_address(const struct in6_addr *from, const struct in6_addr *to)
{
    /* A connection to one of the node's own addresses comes from that address. */
    if (xpd_host_is_loopback(from) || xpd_host_is_loopback(to) || IN6_ARE_ADDR_EQUAL(from, to))
        return XPD_ACCESS_FULL;
    return xpd_settings.insecure ? XPD_ACCESS_PEER : XPD_ACCESS_HEALTH;
}

static xpd_status_t check_user(xpd_tcp_client_t *client)
{
    uid_t user;
    if (client->is_own_user)
        return XPD_OK;
    XPD_TRY(find_owner(&client->from, &client->to, &user));
    client->is_own_user = user == 0 || user == geteuid();
    return client->is_own_user ? XPD_OK : xpd_fail(XPD_ERR_DENIED, "not user %u", user);
}

xpd_status_t xpd_access_check(xpd_access_t held, xpd_access_t needed, xpd_tcp_client_t *client)
{
    bool tls = xpd_settings.tls.cert, admin = needed == XPD_ACCESS_ADMIN;
    /* Daemons share a certificate, so it gives power over one only to those who could kill it. */
    if (tls && admin && held == XPD_ACCESS_PEER && check_user(client) == XPD_OK)
        return XPD_OK;
    if (!allows(held, needed))
        return xpd_fail(XPD_ERR_DENIED, "%s", refusal(held, needed));
    bool by_user = !tls && (admin || (needed == XPD_ACCESS_PEER && !xpd_settings.insecure));
    if (!by_user || check_user(client) == XPD_OK)
        return XPD_OK;
    return xpd_fail(XPD_ERR_DENIED, "needs %s: without TLS, root or the daemon's user (%u), %s",
                    admin ? "an admin" : "a peer", geteuid(), xpd_last_error());
}
