#include "server/ucx/library.h"

#include "proto/wire.h"

#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>
#include <ucs/config/parser.h>

static size_t size_in(const char *variable)
{
    size_t bytes = 0;
    ucs_config_sscanf_memunits(getenv(variable), &bytes, NULL);
    return bytes;
}

const char *xpd_ucx_configure(void)
{
    /* Variables, because they also override a ucx.conf that happens to be in the folder. */
    setenv("UCX_TCP_TX_SEG_SIZE", XPD_TCP_SEGMENT, 0);
    setenv("UCX_TCP_RX_SEG_SIZE", XPD_TCP_SEGMENT, 0);
    /* Or connecting to a node that is cut off would stop the rail for minutes. */
    setenv("UCX_TCP_CONN_NB", "y", 1);
    /* A daemon with no RDMA rail has no use for the variables that are set for those. */
    setenv("UCX_WARN_UNUSED_ENV_VARS", "n", 0);
    static char sizes[64];
    snprintf(sizes, sizeof sizes, "%zu and %zu", size_in("UCX_TCP_TX_SEG_SIZE"),
             size_in("UCX_TCP_RX_SEG_SIZE"));
    return sizes;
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
