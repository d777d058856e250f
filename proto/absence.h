/*
 * A daemon that is told to stop leaves a file beside each socket, whose time of modification says
 * until when its successor is worth waiting for. Clients need no connection to read that.
 */
#ifndef XPD_PROTO_ABSENCE_H
#define XPD_PROTO_ABSENCE_H

#include "base/error.h"

xpd_status_t xpd_absence_begin(const char *socket, int64_t ns);
void xpd_absence_end(const char *socket);
/* By xpd_now_ns(). It is in the past if no successor is expected. */
int64_t xpd_absence_deadline(const char *socket);

#endif
