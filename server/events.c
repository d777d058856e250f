#include "server/events.h"

#include "base/error.h"
#include "server/log.h"

#include <stdarg.h>
#include <stdio.h>

void xpd_event(xpd_event_kind_t kind, const char *group, const char *format, ...)
{
    (void)kind, (void)group;
    char text[XPD_MESSAGE_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    xpd_log("%s", text);
}
