/*
 * Preloaded beside mock_cuda.c, it gives UCX the look of one with CUDA: the mock's memory is the
 * host's. With $PRETEND_LOSS, what should land in a GPU lands elsewhere, as under a bad IOMMU.
 */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#define REAL(call) (__extension__(__typeof__(&(call))) dlsym(RTLD_NEXT, #call))

void ucp_get_version(unsigned *major_version, unsigned *minor_version, unsigned *release_number)
{
    *major_version = 1, *minor_version = 19, *release_number = 0;
}

ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value)
{
    if (strcmp(name, "FENCE_MODE") == 0) /* The real version may lack it. */
        return UCS_OK;
    return REAL(ucp_config_modify)(config, name, strcmp(name, "TLS") == 0 ? "tcp" : value);
}

ucs_status_t ucp_context_query(ucp_context_h context_p, ucp_context_attr_t *attr)
{
    ucs_status_t status = REAL(ucp_context_query)(context_p, attr);
    attr->memory_types |= 1U << UCS_MEMORY_TYPE_CUDA;
    return status;
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p)
{
    ucp_mem_map_params_t own = *params;
    own.memory_type = UCS_MEMORY_TYPE_HOST;
    return REAL(ucp_mem_map)(context, &own, memh_p);
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count, const ucp_request_param_t *param)
{
    ucp_request_param_t own = *param;
    own.memory_type = UCS_MEMORY_TYPE_HOST;
    return REAL(ucp_am_send_nbx)(ep, id, header, header_length, buffer, count, &own);
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    ucp_request_param_t own = *param;
    own.memory_type = UCS_MEMORY_TYPE_HOST;
    return REAL(ucp_put_nbx)(ep, buffer, count, remote_addr, rkey, &own);
}

ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                      size_t count, const ucp_request_param_t *param)
{
    static char elsewhere[1 << 20];
    ucp_request_param_t own = *param;
    if (own.memory_type == UCS_MEMORY_TYPE_CUDA && getenv("PRETEND_LOSS")) {
        buffer = elsewhere;
        own.op_attr_mask &= ~UCP_OP_ATTR_FIELD_MEMH;
    }
    own.memory_type = UCS_MEMORY_TYPE_HOST;
    return REAL(ucp_am_recv_data_nbx)(worker, data_desc, buffer, count, &own);
}
