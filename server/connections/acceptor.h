/* The loop that turns clients of the Unix socket into connections. */
#ifndef XPD_SERVER_CONNECTIONS_ACCEPTOR_H
#define XPD_SERVER_CONNECTIONS_ACCEPTOR_H

/* Starts a connection for each client of the non-blocking `listening`, until `stop` is readable. */
void xpd_accept_until(int stop, int listening);

#endif
