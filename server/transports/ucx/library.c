/* UCX's log, its configuration, and what it finds of a device. */
#include "server/transports/ucx/library.h"
#include "server/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <ucs/config/global_opts.h>
#include <ucs/config/parser.h>
#include <ucs/debug/log_def.h>
#include <uct/api/uct.h>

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

#define REG_DMABUF (1U << 10) /* UCT_MD_FLAG_REG_DMABUF, which 1.13 neither names nor sets. */

static void ask_domain(uct_component_h component, const char *name, xpd_ucx_device_t *device)
{
    uct_md_config_t *config;
    uct_md_h domain;
    if (uct_md_config_read(component, NULL, NULL, &config) != UCS_OK)
        return;
    ucs_status_t status = uct_md_open(component, name, config, &domain);
    uct_config_release(config);
    if (status != UCS_OK)
        return;
    uct_md_attr_t about;
    if (uct_md_query(domain, &about) == UCS_OK) {
        device->has_peermem |= about.cap.reg_mem_types >> UCS_MEMORY_TYPE_CUDA & 1;
        device->takes_dma_buf |= (about.cap.flags & REG_DMABUF) != 0;
    }
    uct_tl_resource_desc_t *transports;
    unsigned count;
    if (uct_md_query_tl_resources(domain, &transports, &count) == UCS_OK) {
        while (count--)
            device->has_srd |= strcmp(transports[count].tl_name, "srd") == 0;
        uct_release_tl_resource_list(transports);
    }
    uct_md_close(domain);
}

/* Asks UCX's lower layer, because the upper one copies in silence what a NIC cannot register. */
xpd_ucx_device_t xpd_ucx_ask(const char *port)
{
    xpd_ucx_device_t device = {0};
    uct_component_h *components;
    unsigned count;
    if (uct_query_components(&components, &count) != UCS_OK)
        return device;
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(port, ":"), port);
    while (count--) {
        uct_component_attr_t about = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        if (uct_component_query(components[count], &about) == UCS_OK &&
            strcmp(about.name, "ib") == 0)
            ask_domain(components[count], name, &device);
    }
    uct_release_component_list(components);
    return device;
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

const char *xpd_ucx_fence_mode(void)
{
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    /* In between, a fence waits for every endpoint, so that a dead peer would stop the rail. */
    return major > 1 || minor >= 19 ? "ep_based" : minor < 16 ? "" : NULL;
}
