#include "server/executors/recovery.h"

#include "base/wait.h"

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
 * A kernel can stop anywhere, with its epoch and its counters apart from its flags. Rolls are
 * called again too, since the window of a rank that has not come back is gone.
 */
static xpd_status_t mend_gpu_state(const xpd_member_t *member, uint64_t published)
{
    size_t counters = offsetof(xpd_state_t, publishing);
    XPD_TRY(xpd_gpu_fill(member->gpu, state_at(member, counters), 0,
                         offsetof(xpd_state_t, done) - counters));
    uint64_t clock = published << XPD_CLAIM_BITS;
    return xpd_gpu_write(member->gpu, state_at(member, offsetof(xpd_state_t, clock)), &clock,
                         sizeof clock);
}

/* Likewise the epoch that it leaves in the handle, for the collect. */
static xpd_status_t mend_gpu_handle(const xpd_member_t *member, const xpd_buffers_t *buffers,
                                    const xpd_unfinished_t *each)
{
    uint64_t at = each->job.at[XPD_ARG_HANDLE];
    XPD_TRY(xpd_buffers_resolve(buffers, &at, sizeof(xpd_handle_head_t)));
    return xpd_gpu_write(member->gpu,
                         &((xpd_handle_head_t *)at)->epochs[each->job.ticket % XPD_MAX_DEPTH],
                         &each->epoch, sizeof each->epoch);
}

xpd_status_t xpd_check_noted_epoch(uint64_t epoch)
{
    return xpd_check_range("a noted epoch", (int64_t)epoch, 0, INT64_MAX);
}

uint64_t xpd_last_round(const xpd_member_t *member, const xpd_job_t *job, uint64_t epoch)
{
    const xpd_control_t *control = xpd_member_control(member);
    if (!xpd_job_may_go_on(&member->view.shape, job) ||
        xpd_acquire(&control->rounds.first) != epoch)
        return epoch;
    return epoch +
           xpd_smaller(XPD_ONCE(control->rounds.last) - epoch, member->view.shape.max_tokens);
}

uint64_t xpd_first_uncollected(const xpd_member_t *member, uint64_t first, uint64_t last)
{
    const uint64_t *collected = xpd_member_control(member)->collected;
    while (first <= last && xpd_acquire(&collected[first % member->view.shape.depth]) >= first)
        first++;
    return first;
}

static xpd_status_t drop_finished_phases(const xpd_member_t *member, const xpd_buffers_t *buffers,
                                         xpd_unfinished_t *each, bool done)
{
    xpd_control_t *control = xpd_member_control(member);
    uint64_t *collected = &control->collected[each->epoch % member->view.shape.depth];
    uint32_t *phases = &each->phases;
    if (done) { /* A GPU says so before it acknowledges. */
        if ((*phases & XPD_PHASE_COLLECT) && xpd_acquire(collected) < each->epoch)
            xpd_release(collected, each->epoch);
        *phases = 0;
        return XPD_OK;
    }
    if ((*phases & XPD_PHASE_PUBLISH) && xpd_acquire(&control->published) >= each->epoch) {
        *phases &= ~(uint32_t)XPD_PHASE_PUBLISH;
        if (member->gpu)
            XPD_TRY(mend_gpu_handle(member, buffers, each));
    }
    uint64_t last = xpd_last_round(member, &each->job, each->epoch);
    if (xpd_first_uncollected(member, each->epoch, last) > last)
        *phases &= XPD_PHASE_END;
    return *phases ? XPD_OK : mark_done(member, each->sequence);
}

xpd_status_t xpd_recover_jobs(const xpd_member_t *member, const xpd_buffers_t *buffers,
                              xpd_unfinished_t jobs[XPD_RING_CELLS], uint32_t *count)
{
    const xpd_control_t *control = xpd_member_control(member);
    uint32_t done[XPD_RING_CELLS], last = xpd_acquire(&control->recovery.sequence);
    XPD_TRY(read_done(member, done));
    if (member->gpu)
        XPD_TRY(mend_gpu_state(member, xpd_acquire(&control->published)));
    *count = 0;
    for (uint32_t sequence = last - XPD_RING_CELLS + 1, i = 0; i < XPD_RING_CELLS;
         i++, sequence++) {
        uint32_t place = sequence % XPD_RING_CELLS;
        xpd_unfinished_t *each = &jobs[*count];
        *each =
            (xpd_unfinished_t){control->cells[place].job, sequence, control->recovery.phases[place],
                               control->recovery.epochs[place]};
        /* A later job in its cell shows that it was done. */
        if (sequence == 0 || xpd_acquire(&control->cells[place].posted) != sequence)
            continue;
        XPD_TRY(xpd_check_noted_epoch(each->epoch));
        XPD_TRY(drop_finished_phases(member, buffers, each, done[place] == sequence));
        *count += each->phases != 0;
    }
    return XPD_OK;
}
