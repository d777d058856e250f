/* Tells systemd that the daemon serves, so that a unit's start can wait for that, or fail. */
#ifndef XPD_SERVER_NOTIFY_H
#define XPD_SERVER_NOTIFY_H

/* Does nothing without $NOTIFY_SOCKET. A failure is only logged. */
void xpd_notify_ready(void);

#endif
