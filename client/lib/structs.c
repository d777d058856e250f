/* Callers' size-versioned structs, and the ids that they get back. */
#include "client/lib/group.h"

#include <string.h>

#define LARGEST_STRUCT 4096

const char *xpd_version(void)
{
    return XPD_VERSION;
}

xpd_status_t xpd_read_struct(const char *name, const void *from, void *to, size_t bytes)
{
    if (!from)
        return xpd_fail(XPD_ERR_INVALID, "%s is NULL", name);
    size_t given = *(const size_t *)from;
    if (given < sizeof given || given > LARGEST_STRUCT || given % sizeof(int32_t))
        return xpd_fail(XPD_ERR_INVALID, "%s->size is %zu; set it to the struct's size, %zu", name,
                        given, bytes);
    for (size_t at = bytes; at < given; at++)
        if (((const char *)from)[at])
            return xpd_fail(XPD_ERR_UNSUPPORTED,
                            "%s sets a field at byte %zu, but libexpertd " XPD_VERSION
                            " knows only the first %zu",
                            name, at, bytes);
    memset(to, 0, bytes);
    memcpy(to, from, given < bytes ? given : bytes);
    return XPD_OK;
}

xpd_status_t xpd_write_struct(const char *name, void *to, const void *from, size_t bytes)
{
    if (!to)
        return xpd_fail(XPD_ERR_INVALID, "%s is NULL", name);
    size_t given = *(const size_t *)to;
    if (given < sizeof given || given > LARGEST_STRUCT)
        return xpd_fail(XPD_ERR_INVALID, "%s->size is %zu; set it to the struct's size, %zu", name,
                        given, bytes);
    memset(to, 0, given);
    memcpy(to, from, given < bytes ? given : bytes);
    *(size_t *)to = given;
    return XPD_OK;
}

uint64_t xpd_unique(void)
{
    static _Atomic uint64_t last;
    return atomic_fetch_add_explicit(&last, 1, memory_order_relaxed) + 1;
}

xpd_status_t xpd_read_call_shape(const xpd_call_shape_t *shape, xpd_job_t *job)
{
    job->dtype = XPD_UNSTATED_DTYPE;
    if (!shape)
        return XPD_OK;
    xpd_call_shape_t own;
    XPD_TRY(XPD_READ_STRUCT(shape, &own));
    XPD_TRY(xpd_check_range("dtype", (int32_t)own.dtype, 0, XPD_FP32));
    job->experts = (uint32_t)own.experts;
    job->top_k = (uint32_t)own.top_k;
    job->hidden = (uint32_t)own.hidden;
    job->max_tokens = (uint32_t)own.max_tokens;
    job->dtype = own.dtype;
    job->sms = (uint32_t)own.sms;
    return xpd_check_range("sms", own.sms, 0, INT32_MAX);
}
