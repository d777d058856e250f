/* Joining and leaving a group. */
#include "client/lib/group.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define POOL_TRIES 5

static xpd_status_t load_kernels(xpd_group_t *group)
{
    const xpd_mapping_t *image = &group->regions.mappings[XPD_ROLE_IMAGE];
    xpd_image_t images[XPD_IMAGES];
    for (int i = 0; i < XPD_IMAGES; i++)
        images[i] = (xpd_image_t){image[i].base, image[i].stride};
    XPD_TRY(xpd_launcher_open(&group->launcher, group->gpu, images));
    XPD_TRY(XPD_CUDA(StreamCreate, &group->idle_stream, XPD_CU_STREAM_NON_BLOCKING));
    for (uint32_t i = 0; i < group->extents.shape.depth; i++)
        XPD_TRY(XPD_CUDA(EventCreate, &group->pending[i].event, XPD_CU_EVENT_DISABLE_TIMING));
    return XPD_OK;
}

static xpd_status_t attach(xpd_group_t *group, xpd_message_t *message)
{
    XPD_TRY(xpd_hear(group, XPD_MESSAGE_WELCOME, message));
    xpd_take_welcome(group, &message->welcome);
    group->spins = message->welcome.spins && xpd_core_count() > 1;
    group->threads = xpd_min(message->welcome.threads, (uint32_t)xpd_core_count());
    group->launcher.plan = message->welcome.plan;
    XPD_TRY(xpd_regions_receive(group, message->welcome.regions, &group->regions));
    group->control = (xpd_control_t *)group->regions.mappings[XPD_ROLE_CONTROL].base;
    if (!group->gpu)
        return XPD_OK;
    int entered = xpd_gpu_enter(group->gpu);
    xpd_status_t status = load_kernels(group);
    xpd_gpu_exit(group->gpu, entered);
    return status;
}

static xpd_status_t allocate_tables(xpd_group_t *group)
{
    const xpd_shape_t *shape = &group->extents.shape;
    group->handles = calloc(XPD_MAX_HANDLES, sizeof *group->handles);
    if (!group->handles)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate the group's tables");
    xpd_memory_t memory = group->gpu ? XPD_MEMORY_PINNED : XPD_MEMORY_HOST;
    size_t words = shape->experts + shape->ranks + 1;
    size_t bytes = xpd_region_size(memory, shape->depth * words * sizeof(int32_t));
    int fd = -1;
    xpd_status_t status =
        xpd_mapping_create(&group->counts, memory, group->gpu, bytes, "counts", &fd);
    if (fd >= 0)
        close(fd);
    for (uint32_t i = 0; status == XPD_OK && i < shape->depth; i++)
        group->pending[i].counts = (int32_t *)group->counts.base + i * words;
    return status;
}

static xpd_status_t join(xpd_group_t *group, const xpd_config_t *config,
                         const xpd_pool_join_t *pool, int64_t began)
{
    xpd_message_t message;
    xpd_join_t *request = &group->request;
    XPD_TRY(xpd_make_request(config, request));
    request->pool = *pool;
    group->extents.shape = request->shape;
    group->rank = request->rank;
    group->join_timeout_ms = request->join_timeout_ms;
    group->join_deadline = began + request->join_timeout_ms * XPD_MS;
    group->timeout_ms = request->timeout_ms;
    group->interrupted = config->interrupted;
    group->context = config->context;
    group->self_contained_graphs = config->self_contained_graphs;
    xpd_list_local_experts(group);
    if (config->device == XPD_DEVICE_CUDA) {
        XPD_TRY(xpd_gpu_open(config->gpu, &group->gpu));
        request->gpu = group->gpu->uuid;
    }
    XPD_TRY(allocate_tables(group));

    /* If a send fails, the next reply says why: the daemon's refusal, or that it has gone. */
    XPD_TRY(xpd_reach_daemon(group, xpd_socket_path(config)));
    /* Whole seconds, so that a join which has not waited for a daemon keeps the caller's figure. */
    int64_t spent_ms = (xpd_now_ns() - began) / XPD_SECOND * 1000;
    request->join_timeout_ms -= (uint32_t)xpd_smaller(spent_ms, request->join_timeout_ms - 1);
    xpd_tell(group, XPD_MESSAGE_JOIN, request, sizeof *request);
    XPD_TRY(attach(group, &message));
    XPD_TRY(xpd_handles_grow(group, 0));
    XPD_TRY(xpd_regions_show(group));
    /* No rank starts a waiting kernel before all have loaded theirs, which can synchronise. */
    xpd_tell(group, XPD_MESSAGE_READY, NULL, 0);
    XPD_TRY(xpd_hear(group, XPD_MESSAGE_READY, &message));
    xpd_take_ticket(group, &message.ready);
    group->join_deadline = 0;
    return xpd_watch(group);
}

static void release_gpu(xpd_group_t *group)
{
    int entered = xpd_gpu_enter(group->gpu);
    xpd_cuda.CtxSynchronize();
    for (int i = 0; i < XPD_MAX_DEPTH; i++)
        if (group->pending[i].event)
            xpd_cuda.EventDestroy(group->pending[i].event);
    if (group->idle_stream)
        xpd_cuda.StreamDestroy(group->idle_stream);
    xpd_launcher_close(&group->launcher);
    xpd_gpu_exit(group->gpu, entered);
}

static void leave(xpd_group_t *group, xpd_status_t status, const char *cause)
{
    if (group->socket >= 0)
        xpd_say_goodbye(group, status, cause);
    if (group->control) /* Ends the waits of kernels that are still queued. */
        xpd_give_up(group, xpd_fail(XPD_ERR_RANK_LOST, "this rank has left the group"));
    xpd_disconnect(group);
    if (group->gpu && group->control)
        release_gpu(group);
    xpd_buffers_detach(group);
    xpd_regions_close(&group->regions);
    xpd_mapping_close(&group->counts);
    pthread_mutex_destroy(&group->descriptor_lock);
    pthread_mutex_destroy(&group->send_lock);
    pthread_mutex_destroy(&group->request_lock);
    free(group->handles);
    free(group->moves);
    free(group);
}

static xpd_status_t ask_shards(xpd_group_t *group, const xpd_config_t *config,
                               xpd_pool_join_t *pool, int64_t began)
{
    xpd_message_t reply;
    snprintf(group->request.name, sizeof group->request.name, "%s", config->name);
    group->interrupted = config->interrupted;
    group->context = config->context;
    group->join_timeout_ms = XPD_DEFAULT_JOIN_TIMEOUT_MS;
    group->join_deadline = xpd_now_ns() + group->join_timeout_ms * XPD_MS;
    XPD_TRY(xpd_reach_daemon(group, xpd_socket_path(config)));
    for (;; xpd_sleep_ns(XPD_POLL_NS)) {
        group->join_deadline = xpd_now_ns() + group->join_timeout_ms * XPD_MS;
        xpd_tell(group, XPD_MESSAGE_SHARDS, &group->request, sizeof group->request.name);
        XPD_TRY(xpd_hear(group, XPD_MESSAGE_SHARDS, &reply));
        if ((pool->shape.shards = reply.region.count))
            return XPD_OK;
        XPD_TRY(xpd_poll_interrupt(group));
        if (config->timeout_ms > 0 && xpd_now_ns() - began > config->timeout_ms * XPD_MS)
            return xpd_fail(XPD_ERR_TIMEOUT, "pool \"%s\" has had no server for %d ms",
                            config->name, config->timeout_ms);
    }
}

/* Without `group`, it only asks for the pool's shards. */
static xpd_status_t try_to_join(const xpd_config_t *config, xpd_pool_join_t *pool, int64_t began,
                                xpd_group_t **group)
{
    xpd_group_t *joining = calloc(1, sizeof *joining);
    if (!joining)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a group");
    joining->socket = joining->next_socket = -1;
    pthread_mutex_init(&joining->descriptor_lock, NULL);
    pthread_mutex_init(&joining->send_lock, NULL);
    pthread_mutex_init(&joining->request_lock, NULL);
    xpd_status_t status =
        group ? join(joining, config, pool, began) : ask_shards(joining, config, pool, began);
    if (status == XPD_OK && group) {
        *group = joining;
        return XPD_OK;
    }
    char cause[XPD_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", xpd_last_error());
    leave(joining, status, cause);
    return xpd_fail(status, "%s", cause);
}

xpd_status_t xpd_enter(const xpd_config_t *config, xpd_pool_join_t *pool, xpd_group_t **group)
{
    int64_t began = xpd_now_ns();
    for (int tries = 1;; tries++) {
        xpd_status_t status = try_to_join(config, pool, began, group);
        /* A daemon that is told to stop drops the joins that are under way. */
        bool has_successor = xpd_absence_deadline(xpd_socket_path(config)) >= xpd_now_ns();
        /* In a pool, nobody else has waited for this one, so it can try even after a kill. */
        if (status != XPD_ERR_DAEMON_LOST || !(has_successor || (pool->role && tries < POOL_TRIES)))
            return status;
        xpd_sleep_ns(XPD_POLL_NS);
    }
}

xpd_status_t xpd_join(const xpd_config_t *config, xpd_group_t **group)
{
    xpd_config_t own;
    XPD_TRY(XPD_NEED(group));
    *group = NULL;
    XPD_TRY(XPD_READ_STRUCT(config, &own));
    return xpd_enter(&own, &(xpd_pool_join_t){0}, group);
}

void xpd_leave(xpd_group_t *group)
{
    if (!group || group->socket < 0) /* In a forked child, all of it is still the parent's. */
        return;
    /* So that a caller can leave first and report its error afterwards. */
    char error[XPD_MESSAGE_BYTES];
    snprintf(error, sizeof error, "%s", xpd_last_error());
    leave(group, XPD_OK, "");
    xpd_set_error("%s", error);
}

xpd_status_t xpd_group_info(const xpd_group_t *group, xpd_group_info_t *info)
{
    XPD_TRY(XPD_NEED(group));
    uint32_t depth = group->extents.shape.depth / (xpd_pool_role(group) ? 2 : 1);
    const xpd_group_info_t own = {.local_experts = group->local_experts,
                                  .local_expert_count = (int32_t)group->extents.local_experts,
                                  .executor = group->extents.shape.executor,
                                  .depth = (int32_t)depth,
                                  .sms = (int32_t)group->sms,
                                  .failure = &group->control->failure.status,
                                  .exchange_bytes = group->extents.shape.exchange_bytes,
                                  .round_rows = (int32_t)group->extents.shape.round_rows,
                                  .host_windows = group->area.memory == XPD_MEMORY_PINNED,
                                  .warning = group->warning,
                                  .max_tokens = (int32_t)group->extents.shape.max_tokens,
                                  .shards = (int32_t)group->request.pool.shape.shards};
    return xpd_write_struct("info", info, &own, sizeof own);
}
