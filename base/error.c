#include "base/error.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[XPD_MESSAGE_BYTES];

void xpd_set_error(const char *format, ...)
{
    char message[sizeof last_error];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    memcpy(last_error, message, strlen(message) + 1);
}

const char *xpd_last_error(void)
{
    return last_error;
}

const char *xpd_status_name(xpd_status_t status)
{
    static const char *const names[] = {
        [XPD_OK] = "ok",
        [XPD_ERR_INVALID] = "invalid",
        [XPD_ERR_BUSY] = "busy",
        [XPD_ERR_NO_MEMORY] = "no_memory",
        [XPD_ERR_UNSUPPORTED] = "unsupported",
        [XPD_ERR_NO_DAEMON] = "no_daemon",
        [XPD_ERR_CAPACITY] = "capacity",
        [XPD_ERR_MISMATCH] = "mismatch",
        [XPD_ERR_TIMEOUT] = "timeout",
        [XPD_ERR_RANK_LOST] = "rank_lost",
        [XPD_ERR_DAEMON_LOST] = "daemon_lost",
        [XPD_ERR_INTERRUPTED] = "interrupted",
        [XPD_ERR_DEVICE] = "device",
        [XPD_ERR_SYSTEM] = "system",
        [XPD_ERR_DENIED] = "denied",
        [XPD_ERR_UNANSWERED] = "unanswered",
    };
    return (size_t)status < sizeof names / sizeof *names ? names[status] : "unknown";
}

xpd_status_t xpd_check_range(const char *name, int64_t value, int64_t low, int64_t high)
{
    if (value >= low && value <= high)
        return XPD_OK;
    return xpd_fail(XPD_ERR_INVALID, "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64,
                    name, value, low, high);
}
