/* Buffers that the daemon reaches. The list is the process's, as one can outlive its group. */
#include "client/lib/group.h"

#include <stdlib.h>
#include <unistd.h>

typedef struct buffer {
    struct buffer *next;
    xpd_group_t *group; /* NULL once that has left. */
    uint32_t number;    /* 0 for the in-place area. */
    size_t wanted;
    bool own;         /* The library uses it, and not the caller. */
    bool clients_own; /* This process makes its memory. */
    xpd_mapping_t mapping;
} buffer_t;

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static buffer_t *buffers;

static void lock_list(void)
{
    pthread_mutex_lock(&list_lock);
}

static void unlock_list(void)
{
    pthread_mutex_unlock(&list_lock);
}

/* The child must not keep memory alive that it cannot use. The caller's stays mapped. */
static void after_fork_in_child(void)
{
    for (buffer_t *buffer = buffers; buffer; buffer = buffer->next) {
        if (buffer->group && buffer->number)
            close(buffer->group->buffers[buffer->number - 1].fd);
        buffer->group = NULL;
        if (buffer->own)
            xpd_mapping_disown(&buffer->mapping);
    }
    unlock_list();
}

static void watch_forks(void)
{
    pthread_atfork(lock_list, unlock_list, after_fork_in_child);
}

static void tell_free(xpd_group_t *group, uint32_t number)
{
    const xpd_region_t region = {.index = number};
    if (group->socket >= 0) /* If the daemon has gone, so has the buffer. */
        xpd_tell(group, XPD_MESSAGE_FREE, &region, sizeof region);
}

static xpd_status_t request(xpd_group_t *group, void *context)
{
    buffer_t *buffer = context;
    const xpd_region_t wanted = {.bytes = buffer->wanted};
    xpd_message_t reply;
    int made = -1;
    if (buffer->clients_own)
        XPD_TRY(xpd_region_create(XPD_MEMORY_HOST, NULL,
                                  xpd_region_size(XPD_MEMORY_HOST, wanted.bytes), "buffer", &made));
    /* The reply tells if it failed. */
    xpd_hand_over(group, XPD_MESSAGE_ALLOC, &wanted, sizeof wanted, made);
    if (made >= 0)
        close(made);
    XPD_TRY(xpd_hear(group, XPD_MESSAGE_REGION, &reply));
    const xpd_region_t *region = &reply.region;
    xpd_status_t status = xpd_check_range("the buffer's number", region->index, 1, XPD_MAX_BUFFERS);
    if (status == XPD_OK)
        status = xpd_mapping_single(&buffer->mapping, region->memory, group->gpu, region->bytes,
                                    reply.fd);
    if (status != XPD_OK) {
        close(reply.fd);
        tell_free(group, region->index);
        return status;
    }
    buffer->number = region->index;
    group->buffers[buffer->number - 1].fd = reply.fd;
    group->buffers[buffer->number - 1].clients_own = buffer->clients_own;
    group->buffers[buffer->number - 1].base = (uint64_t)buffer->mapping.base;
    group->buffers[buffer->number - 1].bytes = region->bytes;
    if (buffer->number > group->buffer_count)
        group->buffer_count = buffer->number;
    return XPD_OK;
}

/* It is mapped once more, so that it can outlive the group like any buffer. */
static xpd_status_t map_area(xpd_group_t *group, buffer_t *buffer)
{
    xpd_area_t *area = &group->area;
    XPD_TRY(xpd_mapping_single(&buffer->mapping, area->memory, group->gpu,
                               xpd_region_size(area->memory, group->extents.shape.in_place_bytes),
                               xpd_regions_kept(&group->regions, XPD_ROLE_AREA)));
    uint64_t none = 0;
    if (atomic_compare_exchange_strong(&area->address, &none, (uint64_t)buffer->mapping.base))
        return XPD_OK;
    xpd_mapping_close(&buffer->mapping);
    return xpd_fail(XPD_ERR_BUSY, "the in-place area is already mapped, at %p", (void *)none);
}

static xpd_status_t add(xpd_group_t *group, buffer_t wanted, bool is_area, void **memory)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    buffer_t *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a buffer's record");
    *buffer = wanted;
    xpd_status_t status = is_area ? map_area(group, buffer) : xpd_request(group, request, buffer);
    if (status != XPD_OK) {
        free(buffer);
        return status == XPD_ERR_DEVICE ? xpd_give_up(group, status) : status;
    }
    buffer->group = group;
    *memory = buffer->mapping.base;
    lock_list();
    buffer->next = buffers;
    buffers = buffer;
    unlock_list();
    return XPD_OK;
}

xpd_status_t xpd_buffer_add(xpd_group_t *group, size_t bytes, void **memory)
{
    /* What a group needs after its join must not depend on what is left of a quota by then. */
    bool clients_own = !group->gpu && group->handle_count;
    return add(group, (buffer_t){.wanted = bytes, .own = true, .clients_own = clients_own}, false,
               memory);
}

static buffer_t **find(const void *memory, bool own)
{
    buffer_t **link = &buffers;
    while (*link && ((*link)->mapping.base != memory || (*link)->own != own))
        link = &(*link)->next;
    return link;
}

static void give_back(xpd_group_t *group, uint32_t number)
{
    XPD_HOLD(&group->descriptor_lock);
    close(group->buffers[number - 1].fd);
    group->buffers[number - 1].bytes = 0;
    tell_free(group, number);
}

xpd_status_t xpd_buffer_remove(void *memory, bool own)
{
    lock_list();
    const buffer_t *found = *find(memory, own);
    const xpd_gpu_t *gpu = found ? found->mapping.gpu : NULL;
    unlock_list();
    if (gpu) { /* Without the lock: this can wait for another rank of the process. */
        int entered = xpd_gpu_enter(gpu);
        xpd_cuda.CtxSynchronize();
        xpd_gpu_exit(gpu, entered);
    }

    lock_list();
    buffer_t **link = find(memory, own), *buffer = *link;
    if (buffer) {
        *link = buffer->next;
        if (buffer->group && buffer->number)
            give_back(buffer->group, buffer->number);
        else if (buffer->group)
            buffer->group->area.address = 0;
    }
    unlock_list();
    if (!buffer)
        return xpd_fail(XPD_ERR_INVALID, "%p is not from xpd_alloc, or is already freed", memory);
    xpd_mapping_close(&buffer->mapping);
    free(buffer);
    return XPD_OK;
}

uint64_t xpd_buffer_reference(const xpd_group_t *group, uint64_t address, uint64_t bytes)
{
    for (uint32_t i = 0, count = group->buffer_count; i < count; i++) {
        uint64_t size = group->buffers[i].bytes, offset = address - group->buffers[i].base;
        /* The second look at the size catches a number that was reused between the two reads. */
        if (offset < size && bytes <= size - offset && size == group->buffers[i].bytes)
            return XPD_REFERENCE(i + 1, offset);
    }
    return 0;
}

void xpd_buffers_detach(const xpd_group_t *group)
{
    buffer_t *own = NULL;
    lock_list();
    for (buffer_t **link = &buffers, *buffer; (buffer = *link);) {
        if (buffer->group == group && buffer->number)
            close(group->buffers[buffer->number - 1].fd);
        if (buffer->group == group && buffer->own) {
            *link = buffer->next;
            buffer->next = own;
            own = buffer;
            continue;
        }
        if (buffer->group == group)
            buffer->group = NULL;
        link = &buffer->next;
    }
    unlock_list();
    for (buffer_t *next; own; own = next) {
        next = own->next;
        xpd_mapping_close(&own->mapping);
        free(own);
    }
}

xpd_status_t xpd_alloc(xpd_group_t *group, size_t bytes, void **memory)
{
    XPD_TRY(XPD_NEED(memory));
    *memory = NULL;
    XPD_TRY(xpd_failure(group));
    return add(group, (buffer_t){.wanted = bytes}, false, memory);
}

xpd_status_t xpd_put_in_place(const xpd_group_t *group, const void *rows, xpd_job_t *job)
{
    XPD_TRY(XPD_NEED(group));
    job->flags |= XPD_JOB_IN_PLACE;
    /* Rows outside the area wrap to an offset that the job's check refuses. */
    job->area_offset = rows ? (uint64_t)rows - group->area.address : UINT64_MAX;
    return XPD_OK;
}

xpd_status_t xpd_in_place_area(xpd_group_t *group, void **memory)
{
    XPD_TRY(XPD_NEED(memory));
    *memory = NULL;
    XPD_TRY(xpd_failure(group));
    if (!group->extents.shape.in_place_bytes)
        return xpd_fail(XPD_ERR_INVALID, "the group did not join with in_place_bytes");
    return add(group, (buffer_t){.own = false}, true, memory);
}

static xpd_status_t ask_for_areas(xpd_group_t *group, void *request)
{
    xpd_message_t reply;
    xpd_tell(group, XPD_MESSAGE_AREA, request, sizeof(xpd_region_t)); /* The reply tells. */
    XPD_TRY(xpd_hear(group, XPD_MESSAGE_WELCOME, &reply));
    xpd_status_t status = xpd_regions_receive(group, reply.welcome.regions, &group->regions);
    if (status == XPD_OK) {
        xpd_take_welcome(group, &reply.welcome);
        status = xpd_regions_show(group);
    }
    if (status == XPD_OK)
        return XPD_OK;
    return xpd_give_up(
        group, xpd_fail(XPD_ERR_RANK_LOST, "cannot map the in-place areas: %s", xpd_last_error()));
}

xpd_status_t xpd_in_place_reserve(xpd_group_t *group, size_t bytes)
{
    XPD_TRY(xpd_failure(group));
    if (bytes <= group->extents.shape.in_place_bytes)
        return XPD_OK;
    XPD_TRY(xpd_check_late_area(&group->extents.shape, bytes));
    return xpd_request(group, ask_for_areas,
                       &(xpd_region_t){.bytes = xpd_round_up(bytes, 1 << 20)});
}

xpd_status_t xpd_area_follow(xpd_group_t *group, xpd_memory_t memory)
{
    bool changes = memory != group->area.memory;
    lock_list();
    buffer_t *area = group->area.address ? *find((void *)group->area.address, false) : NULL;
    unlock_list();
    if (area && changes)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "its node's windows move between GPU and host memory");
    return area ? xpd_mapping_replace(&area->mapping,
                                      xpd_regions_kept(&group->regions, XPD_ROLE_AREA))
                : XPD_OK;
}

xpd_status_t xpd_free(void *memory)
{
    return memory ? xpd_buffer_remove(memory, false) : XPD_OK;
}
