#include "server/transports/ucx/library.h"

#include "server/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <ucs/debug/log_def.h>

__attribute__((format(printf, 6, 0))) static ucs_log_func_rc_t
capture(const char *file, unsigned line, const char *function, ucs_log_level_t level,
        const ucs_log_component_config_t *component, const char *format, va_list values)
{
    (void)file, (void)line, (void)function, (void)component;
    if (level == UCS_LOG_LEVEL_FATAL) /* UCX's own handler ends the process. */
        return UCS_LOG_FUNC_RC_CONTINUE;
    char text[XPD_LOG_BYTES];
    vsnprintf(text, sizeof text, format, values);
    xpd_log("UCX %s: %s", level < UCS_LOG_LEVEL_LAST ? ucs_log_level_names[level] : "PRINT", text);
    return UCS_LOG_FUNC_RC_STOP;
}

void xpd_ucx_capture_log(void)
{
    if (!getenv("UCX_LOG_FILE"))
        ucs_log_push_handler(capture);
}
