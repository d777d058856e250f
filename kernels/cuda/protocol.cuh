/* Publish and collect, around any operation's own work. */
#pragma once

#include "kernels/cuda/collecting.cuh"
#include "kernels/cuda/publishing.cuh"
#include "kernels/cuda/readmit.cuh"
#include "kernels/cuda/spoil.cuh"

/*
 * An Operation has five functions. While warp 0 claims, and before the stream's last kernel has
 * ended, prepare() runs on one thread, and preload() on the warps from 2 on. After it, and with the
 * handle read, divide() runs on that thread. One of the two sets turn.parts. publish() does one
 * part. collect() calls await_flags() and does the block's share.
 */
template <class Operation>
XPD_INLINE void run(const xpd_view_t &given, const xpd_job_t &job)
{
    const xpd_view_t &view = fetch_view(given);
    __shared__ struct {
        Turn turn;
        typename Operation::Shared shared;
    } memory;
    auto &[turn, shared] = unclustered(memory);
    bool publishes = job.phases & XPD_PHASE_PUBLISH;
    if (XPD_WITH_SEQUELS) /* A sequel sets the clock as it ends. */
        await_last_kernel();
    if (is_outgrown(view, job))
        return;
    if (xpd_masks(&view.shape) && warp_id() == 2)
        turn.lacking[lane_id()] = 0;
    bool held = false;
    if (warp_id() == 0 && publishes)
        held = claim_first(view, turn);
    else if (threadIdx.x == 32)
        Operation::prepare(view, job, turn);
    else if (warp_id() >= 2 && publishes)
        Operation::preload(view, shared);

    __syncwarp();
    await_last_kernel();
    if (warp_id() == 0 && publishes) {
        if (held && !await_readers(view, turn, turn.epoch, turn.slot))
            turn.live = false;
    } else if (threadIdx.x == 0) {
        begin_collect(view, job, turn);
    } else if (threadIdx.x == 32) {
        turn.entered_ns = clock_ns();
        turn.spoiled = false;
        if (!xpd_job_makes_handle(&job))
            read_handle(view, job, turn);
        Operation::divide(view, job, turn);
    }
    __syncthreads();

    while (publishes) {
        if (threadIdx.x == 32)
            count_claim(view, job, turn);
        if (!turn.live || turn.part >= turn.parts)
            break;
        Operation::publish(view, job, turn, shared);
        __syncthreads();
        leave_part(view, turn);
        __syncthreads();
        if (warp_id() == 0) /* The other warps go on meanwhile. */
            end_part(view, job, turn);
    }
    if (job.phases & (XPD_PHASE_COLLECT | XPD_PHASE_COUNT))
        Operation::collect(view, job, turn, shared);
    __syncthreads();
    if ((job.phases & XPD_PHASE_COLLECT) && (!turn.arrived || turn.spoiled)) {
        spoil(view, job);
        __syncthreads();
    }
    if (warp_id() == 0)
        finish(view, job, turn);
}
