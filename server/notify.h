/* Tells systemd that the daemon serves, and later that it still does. */
#ifndef XPD_SERVER_NOTIFY_H
#define XPD_SERVER_NOTIFY_H

#include <stdint.h>

/* These do nothing without $NOTIFY_SOCKET. A failure is only logged. */
void xpd_notify_ready(void);
void xpd_notify_alive(void);
/* How often the second is due, or 0 if there is no watchdog. */
int64_t xpd_watchdog_ns(void);

#endif
