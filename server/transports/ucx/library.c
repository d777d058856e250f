/* UCX's configuration, and its log. */
#include "server/transports/ucx/library.h"
#include "server/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>
#include <ucs/config/global_opts.h>
#include <ucs/config/parser.h>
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

/* With its headers, a piece fits one, and then needs no reassembly. */
#define TCP_SEGMENT "256K"

static size_t size_in(const char *variable)
{
    size_t bytes = 0;
    ucs_config_sscanf_memunits(getenv(variable), &bytes, NULL);
    return bytes;
}

const char *xpd_ucx_configure(void)
{
    /* Variables, because they also override a ucx.conf that happens to be in the folder. */
    setenv("UCX_TCP_TX_SEG_SIZE", TCP_SEGMENT, 0);
    setenv("UCX_TCP_RX_SEG_SIZE", TCP_SEGMENT, 0);
    /* Or connecting to a node that is cut off would stop the rail for minutes. */
    setenv("UCX_TCP_CONN_NB", "y", 1);
    /* One try for each endpoint: UCX 1.13 can abort at a peer's second. Links try again. */
    setenv("UCX_TCP_MAX_CONN_RETRIES", "1", 0);
    /*
     * Or most Intel hosts reach half a fast port's rate. Data still lands before flags, which are
     * raised only after a completion: a NIC writes those in strict order, behind the data.
     */
    setenv("UCX_IB_PCI_RELAXED_ORDERING", xpd_ucx_takes_gpus() ? "try" : "on", 0);
    /* UCX has read the variables for these before main(). Each rail uses only some of ours. */
    ucs_global_opts_set_value("WARN_UNUSED_ENV_VARS", "n");
    /* This cache takes for host memory whatever its hooks on CUDA's calls have not seen. */
    ucs_global_opts_set_value("MEMTYPE_CACHE", "n");
    static char sizes[96];
    snprintf(sizes, sizeof sizes, "UCX with segments of %zu and %zu",
             size_in("UCX_TCP_TX_SEG_SIZE"), size_in("UCX_TCP_RX_SEG_SIZE"));
    return sizes;
}

void xpd_ucx_leave_cuda_alone(void)
{
    if (!getenv("UCX_MODULES"))
        ucs_global_opts_set_value("MODULES", "^cuda");
}

const char *xpd_ucx_version(void)
{
    return ucp_get_version_string();
}

bool xpd_ucx_takes_gpus(void)
{
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    return major > 1 || minor >= 19;
}
