/* The limits that network.proto states for a probe. */
#ifndef XPD_PROTO_PROBE_LIMITS_H
#define XPD_PROTO_PROBE_LIMITS_H

#include <stdint.h>

#define XPD_PROBE_MOST_MESSAGES 100000
#define XPD_PROBE_MOST_TIMEOUT_MS 30000
#define XPD_PROBE_SECONDS 120 /* No run starts after this. */
/* The last run may wait for its link and its first answer, send, and wait again. */
#define XPD_PROBE_REPLY_SECONDS (XPD_PROBE_SECONDS + 5 * XPD_PROBE_MOST_TIMEOUT_MS / 1000.0)

/* The nearest that a request can ask for. */
static inline uint32_t xpd_probe_timeout_ms(double seconds)
{
    double ms = seconds * 1000 + 0.5;
    return ms < XPD_PROBE_MOST_TIMEOUT_MS ? (uint32_t)ms : XPD_PROBE_MOST_TIMEOUT_MS;
}

#endif
