/*
 * The daemon's log: lines of text or JSON, on standard error. While nobody reads that, lines are
 * dropped and counted, so that no thread is held up.
 */
#ifndef XPD_SERVER_LOG_H
#define XPD_SERVER_LOG_H

#define XPD_LOG_BYTES 1024

/* Call it before any thread starts. */
void xpd_log_as_json(void);

void xpd_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* In JSON, the first three become fields unless they are empty. In text, the job ends the line. */
void xpd_log_event(const char *kind, const char *group, const char *job, const char *text);

#endif
