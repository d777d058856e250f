/*
 * The pool of handles.
 *
 * A released handle needs no event before it is used again: publishing epoch e waits on the
 * device until this rank has collected e - depth, so `depth` operations later nothing reads it.
 * A graph can run at any time, so a captured handle is reused only within its own capture. But
 * replays never overlap, so graphs that need nothing of a handle once they end can share it.
 */
#include "client/lib/group.h"
#include "proto/footprint.h"

#include <inttypes.h>

#define MANY_CAPTURES UINT64_MAX

xpd_status_t xpd_handles_grow(xpd_group_t *group, uint32_t max_tokens)
{
    xpd_shape_t shape = group->extents.shape;
    shape.max_tokens = max_tokens ? xpd_min(max_tokens, shape.max_tokens) : shape.max_tokens;
    xpd_handle_arena_t arena = xpd_handle_arena(&shape, group->handle_count);
    if (arena.count == 0)
        return xpd_fail(XPD_ERR_NO_MEMORY, "all %d handles are held or captured; release some",
                        XPD_MAX_HANDLES);
    void *memory;
    XPD_TRY(xpd_buffer_add(group, arena.bytes, &memory));
    if (group->handle_count == 0)
        group->bare_handle = (uint64_t)memory + arena.count * arena.stride;
    for (uint64_t i = 0; i < arena.count; i++) {
        xpd_handle_record_t *handle = &group->handles[group->handle_count++];
        handle->memory = (uint64_t)memory + i * arena.stride;
        handle->sent =
            (xpd_handle_array_t){handle->memory + arena.sent, arena.received - arena.sent};
        handle->received =
            (xpd_handle_array_t){handle->memory + arena.received, arena.stride - arena.received};
    }
    return XPD_OK;
}

/* The old one stays until the group ends, since a graph may use it. So it at least doubles. */
static xpd_status_t fit(xpd_group_t *group, xpd_handle_array_t *array, uint64_t bytes)
{
    if (bytes <= array->bytes)
        return XPD_OK;
    void *memory;
    bytes = xpd_larger(bytes, 2 * array->bytes);
    XPD_TRY(xpd_buffer_add(group, bytes, &memory));
    *array = (xpd_handle_array_t){(uint64_t)memory, bytes};
    return XPD_OK;
}

xpd_status_t xpd_handle_fit(xpd_group_t *group, xpd_handle_record_t *handle, xpd_job_t *job)
{
    job->at[XPD_ARG_HANDLE] = handle->memory;
    job->at[XPD_ARG_SENT] = handle->sent.address;
    job->at[XPD_ARG_RECEIVED] = handle->received.address;
    uint64_t sent = xpd_sent_bytes(job->tokens, job->top_k);
    uint64_t received = xpd_received_bytes(job->max_received, job->top_k);
    if (sent <= handle->sent.bytes && received <= handle->received.bytes)
        return XPD_OK;
    XPD_TRY(xpd_vet(group, *job)); /* So that a call past the limits takes no memory. */
    XPD_TRY(fit(group, &handle->sent, sent));
    XPD_TRY(fit(group, &handle->received, received));
    return xpd_handle_fit(group, handle, job);
}

static bool is_shared(const xpd_group_t *group, const xpd_handle_record_t *handle)
{
    return group->self_contained_graphs && handle->capture && handle->capture != MANY_CAPTURES;
}

static bool may_serve(const xpd_group_t *group, const xpd_handle_record_t *handle, uint64_t capture)
{
    /* Taking one from the eager calls between captures would make those need a new one each time.
     */
    if (capture && group->self_contained_graphs)
        return is_shared(group, handle) || !handle->last_use;
    return !handle->capture || handle->capture == capture;
}

static bool is_idle(const xpd_group_t *group, const xpd_handle_record_t *handle, uint64_t capture)
{
    if (handle->id || !may_serve(group, handle, capture))
        return false;
    for (uint32_t i = 0; i < group->extents.shape.depth; i++)
        if (group->pending[i].id && group->pending[i].handle == handle)
            return false;
    uint64_t next = group->clocks[handle->capture != 0] + 1;
    return !handle->last_use || next - handle->last_use >= group->extents.shape.depth;
}

xpd_status_t xpd_handle_take(xpd_group_t *group, uint64_t capture, uint32_t max_tokens,
                             xpd_handle_record_t **handle)
{
    /* Start a little before the last one taken, so that a few warm handles go round. */
    uint32_t count = group->handle_count, back = 2 * XPD_MAX_DEPTH;
    uint32_t start = group->next_handle > back ? group->next_handle - back : 0, index = count;
    for (uint32_t i = 0; i < count && index == count; i++)
        if (is_idle(group, &group->handles[(start + i) % count], capture))
            index = (start + i) % count;
    if (index == count)
        XPD_TRY(xpd_handles_grow(group, max_tokens));
    group->next_handle = index;
    *handle = &group->handles[index];
    return XPD_OK;
}

xpd_status_t xpd_handle_check_capture(const xpd_group_t *group, const xpd_handle_record_t *handle,
                                      uint64_t capture)
{
    if (is_shared(group, handle) && handle->capture != capture)
        return xpd_fail(XPD_ERR_INVALID, "the dispatch belongs to a capture that this call is not "
                                         "in, and the group has self_contained_graphs");
    return XPD_OK;
}

xpd_handle_t xpd_handle_use(xpd_group_t *group, xpd_handle_record_t *handle, uint64_t capture,
                            bool taken)
{
    handle->capture = taken || handle->capture == capture ? capture : MANY_CAPTURES;
    handle->last_use = ++group->clocks[capture != 0];
    if (taken)
        handle->id = xpd_unique() * XPD_MAX_HANDLES + (uint64_t)(handle - group->handles);
    return handle->id;
}

xpd_status_t xpd_handle_find(const xpd_group_t *group, xpd_handle_t id,
                             xpd_handle_record_t **handle)
{
    *handle = &group->handles[id % XPD_MAX_HANDLES];
    if (id == 0 || (*handle)->id != id)
        return xpd_fail(XPD_ERR_INVALID,
                        "handle %#" PRIx64 " has been released, or is not of this group", id);
    return XPD_OK;
}

xpd_status_t xpd_handle_release(xpd_group_t *group, xpd_handle_t handle)
{
    xpd_handle_record_t *record;
    XPD_TRY(XPD_NEED(group));
    XPD_TRY(xpd_handle_find(group, handle, &record));
    atomic_compare_exchange_strong(&record->id, &handle, 0);
    return XPD_OK;
}

xpd_status_t xpd_handle_max_tokens(xpd_group_t *group, xpd_handle_t handle, int32_t *max_tokens)
{
    xpd_handle_record_t *record;
    XPD_TRY(XPD_NEED(group));
    XPD_TRY(XPD_NEED(max_tokens));
    XPD_TRY(xpd_handle_find(group, handle, &record));
    *max_tokens = (int32_t)record->max_tokens;
    return XPD_OK;
}
