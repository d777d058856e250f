#include "server/executors/schedule.h"

#include "base/wait.h"
#include "server/state/progress.h"

#include <stddef.h>

static char *state_at(const xpd_member_t *member, size_t offset)
{
    return (char *)member->view.state + offset;
}

static xpd_status_t read_done(const xpd_member_t *member, uint32_t done[XPD_RING_CELLS])
{
    if (member->gpu)
        return xpd_gpu_write(member->gpu, done, state_at(member, offsetof(xpd_state_t, done)),
                             XPD_RING_CELLS * sizeof *done);
    for (uint32_t i = 0; i < XPD_RING_CELLS; i++)
        done[i] = xpd_acquire(&xpd_member_control(member)->cells[i].done);
    return XPD_OK;
}

static xpd_status_t mark_done(const xpd_member_t *member, uint32_t sequence)
{
    uint32_t place = sequence % XPD_RING_CELLS;
    if (member->gpu)
        return xpd_gpu_write(
            member->gpu, state_at(member, offsetof(xpd_state_t, done) + place * sizeof sequence),
            &sequence, sizeof sequence);
    uint32_t *done = &xpd_member_control(member)->cells[place].done;
    xpd_release(done, sequence); /* Pairs with the client's acquire. */
    xpd_wake(done);
    return XPD_OK;
}

/*
 * A kernel can stop anywhere, with its epoch and its counters apart from its flags. And the window
 * of a rank that has not come back is gone, whatever its flags say.
 */
static xpd_status_t mend_gpu_state(const xpd_member_t *member, uint64_t published)
{
    const xpd_group_state_t *group = member->group;
    size_t counters = offsetof(xpd_state_t, publishing);
    XPD_TRY(xpd_gpu_fill(member->gpu, state_at(member, counters), 0,
                         offsetof(xpd_state_t, done) - counters));
    xpd_state_t *state = (xpd_state_t *)member->view.state;
    uint64_t clock = published << XPD_CLAIM_BITS;
    uint32_t ranks = group->shape.ranks;
    for (uint32_t i = 0; xpd_masks(&group->shape) && i < group->shape.depth * ranks; i++) {
        uint64_t lost = xpd_position(group->members[i % ranks].masked_from, 0);
        uint64_t *to = &xpd_inbox_from(&member->view, i / ranks, i % ranks)->lost_at;
        if (group->memory.kinds[XPD_ROLE_BOARD] == XPD_MEMORY_GPU)
            XPD_TRY(xpd_gpu_write(member->gpu, to, &lost, sizeof lost));
        else
            *to = lost;
    }
    return xpd_gpu_write(member->gpu, &state->clock, &clock, sizeof clock);
}

/* Likewise the epoch that it leaves in the handle, for the collect. */
static xpd_status_t mend_gpu_handle(const xpd_member_t *member, const xpd_buffers_t *buffers,
                                    const xpd_job_state_t *each)
{
    uint64_t at = each->job.at[XPD_ARG_HANDLE];
    XPD_TRY(xpd_buffers_resolve(buffers, &at, sizeof(xpd_handle_head_t)));
    return xpd_gpu_write(member->gpu,
                         &((xpd_handle_head_t *)at)->epochs[each->job.ticket % XPD_MAX_DEPTH],
                         &each->epoch, sizeof each->epoch);
}

xpd_status_t xpd_check_noted_epoch(uint64_t epoch)
{
    return xpd_check_range("a noted epoch", (int64_t)epoch, 0, (int64_t)xpd_epoch_at(INT64_MAX));
}

/* Returns through `left` whether the job has any step to take. */
static xpd_status_t find_progress(const xpd_member_t *member, const xpd_buffers_t *buffers,
                                  xpd_job_state_t *each, bool done, bool *left)
{
    *left = false;
    if (done)
        return XPD_OK;
    uint64_t position = xpd_vrank_position(member->group, member->view.vrank,
                                           (uint32_t)(each->epoch % member->view.shape.depth));
    each->published = xpd_epoch_at(position) >= each->epoch;
    if (member->gpu && each->published && (each->job.phases & XPD_PHASE_PUBLISH))
        XPD_TRY(mend_gpu_handle(member, buffers, each));
    *left = each->job.phases == XPD_PHASE_PUBLISH
                ? !each->published
                : position < xpd_position(each->epoch, XPD_STEP_DONE);
    return *left ? XPD_OK : mark_done(member, each->sequence);
}

xpd_status_t xpd_recover_jobs(xpd_schedule_t *schedule)
{
    const xpd_member_t *member = schedule->member;
    const xpd_control_t *control = xpd_member_control(member);
    uint32_t done[XPD_RING_CELLS], last = xpd_acquire(&control->recovery.sequence);
    XPD_TRY(read_done(member, done));
    if (member->gpu)
        XPD_TRY(mend_gpu_state(member, xpd_published(control)));
    for (uint32_t sequence = last - XPD_RING_CELLS + 1, i = 0; i < XPD_RING_CELLS;
         i++, sequence++) {
        uint32_t place = sequence % XPD_RING_CELLS;
        xpd_job_state_t *each = &schedule->tasks[schedule->task_count];
        *each = (xpd_job_state_t){control->cells[place].job, sequence,
                                  .epoch = control->recovery.epochs[place]};
        /* A later job in its cell shows that it was done. */
        if (sequence == 0 || xpd_acquire(&control->cells[place].posted) != sequence)
            continue;
        XPD_TRY(xpd_check_noted_epoch(each->epoch));
        bool left;
        XPD_TRY(find_progress(member, schedule->buffers, each, done[place] == sequence, &left));
        schedule->task_count += left;
    }
    return XPD_OK;
}
