/* The daemon's log: one line for each event, on standard error. */
#ifndef XPD_SERVER_LOG_H
#define XPD_SERVER_LOG_H

void xpd_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
