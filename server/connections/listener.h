/* A tenant's Unix socket, and the lock that makes it this daemon's alone. */
#ifndef XPD_SERVER_CONNECTIONS_LISTENER_H
#define XPD_SERVER_CONNECTIONS_LISTENER_H

#include "base/error.h"

#include <stdbool.h>
#include <sys/stat.h>
#include <sys/un.h>

typedef struct {
    int socket; /* Listening and non-blocking. */
    int lock;
    struct sockaddr_un address;
    struct stat file; /* The socket's, to tell it from one that took its place. */
    char lock_path[sizeof(struct sockaddr_un) + sizeof ".lock"];
} xpd_listener_t;

/*
 * Makes missing folders, and replaces a socket that nothing listens on. Fails, leaving the path as
 * it is, if another daemon holds PATH.lock, anything answers there, or it is no socket. The
 * socket's mode follows the umask, unless it is for everyone.
 */
xpd_status_t xpd_listener_open(xpd_listener_t *listener, const char *path, bool for_everyone);

/* Removes the socket, so that clients are turned away, but keeps the lock. */
void xpd_listener_refuse(xpd_listener_t *listener);

/* Removes the socket and its lock. */
void xpd_listener_close(xpd_listener_t *listener);

#endif
