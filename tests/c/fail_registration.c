/*
 * Preloaded, this fails one ucp_mem_map() of the program's, as a NIC that is out of room would.
 * FAIL_REGISTRATION says which, counting from 1.
 */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p)
{
    static atomic_long calls;
    const char *which = getenv("FAIL_REGISTRATION");
    if (which && ++calls == strtol(which, NULL, 10))
        return UCS_ERR_NO_MEMORY;
    __typeof__(ucp_mem_map) *real;
    *(void **)&real = dlsym(RTLD_NEXT, "ucp_mem_map");
    return real(context, params, memh_p);
}
