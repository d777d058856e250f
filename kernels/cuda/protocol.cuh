/* Publish and collect, around any operation's own work. */
#pragma once

#include "kernels/cuda/publishing.cuh"
#include "kernels/cuda/readmit.cuh"
#include "kernels/cuda/steps.cuh"
#include "kernels/cuda/waves.cuh"

#include <type_traits>

template <class Shared>
struct Memory {
    Turn turn;
    Shared shared;
};

template <class Shared>
XPD_INLINE Memory<Shared> &block_memory()
{
    __shared__ Memory<Shared> memory;
    return unclustered(memory);
}

/* Warps from `first` on each read a line of a parameter, so that later reads find it cached. */
template <class Parameter>
XPD_INLINE void touch(const Parameter &parameter, uint32_t first, Turn &turn)
{
    uint32_t word = (warp_id() - first) * 16, words = sizeof parameter / 4;
    if (word < words + 16)
        store_relaxed(&turn.touched, ((const uint32_t *)&parameter)[xpd_min(word, words - 1)]);
}

/* How far the code for lines has taken a call that it cannot end. */
enum class Stage { NEW, CLAIMED, PUBLISHED, ENDED };

/* One thread, before any other reads these. */
XPD_INLINE void begin_turn(Turn &turn)
{
    turn.arrived = true;
    turn.spoiled = turn.closes = turn.checked = turn.early = false;
    turn.lines.readers = turn.lines.sources = turn.lines.verdict = turn.last_chunk = 0;
}

/*
 * While warp 0 claims, and before the stream's last kernel has ended, an Operation's prepare() runs
 * on one thread, and preload() on the warps from 2 on. After it, and with the handle read, divide()
 * runs on that thread. One of the two sets turn.parts. publish() does one part of the first step.
 * collect() calls await_flags() and does the block's share, unless there are later chunks.
 * If that leaves the block is_early(), it awaits each row before it reads it.
 *
 * Where there are steps, take_steps() runs then, or in place of collect() unless it is_simple().
 */
template <class Operation>
XPD_INLINE void run_on(const xpd_view_t &view, const xpd_job_t &job, Stage stage = Stage::NEW)
{
    auto &[turn, shared] = block_memory<typename Operation::Shared>();
    bool is_new = stage == Stage::NEW, held = false;
    bool publishes = (job.phases & XPD_PHASE_PUBLISH) && stage != Stage::PUBLISHED;
    if (is_outgrown(view, job))
        return;
    if (xpd_masks(&view.shape) && warp_id() == 2)
        turn.lacking[lane_id()] = 0;
    if (XPD_WITH_WAVES && warp_id() == 3)
        begin_waves(turn);
    if (threadIdx.x == 32 && is_new)
        begin_turn(turn);
    if (warp_id() == 0 && publishes && is_new)
        held = claim_first(view, turn);
    else if (threadIdx.x == 32)
        Operation::prepare(view, job, turn);
    else if (warp_id() >= 2 && publishes)
        Operation::preload(view, job, shared);
    touch(view, 4, turn);
    touch(job, 12, turn);

    __syncwarp();
    await_last_kernel();
    if (held) {
        await_slot(view, turn);
    } else if (threadIdx.x == 0 && !publishes && is_new) {
        begin_collect(view, job, turn);
    } else if (warp_id() == 1) {
        if (is_new)
            turn.entered_ns = clock_ns();
        if (!xpd_job_makes_handle(&job))
            read_handle(view, job, turn);
        if (lane_id() == 0)
            Operation::divide(view, job, turn);
    }
    __syncthreads();

    while (publishes) {
        if (threadIdx.x == 32)
            count_claim(view, job, turn, turn.parts);
        if (!turn.live || turn.part >= turn.parts)
            break;
        uint32_t part = turn.part;
        Operation::publish(view, job, turn, shared);
        __syncthreads();
        leave_part(view, turn);
        __syncthreads();
        if (warp_id() == 0) /* The other warps go on meanwhile. */
            end_part(view, job, turn, part);
    }
    bool reads = (job.phases & (XPD_PHASE_COLLECT | XPD_PHASE_COUNT)) && job.step < XPD_STEP_READ;
    bool simple = true, ends = true;
    if constexpr (XPD_WITH_STEPS)
        simple = job.step <= xpd_collect_step(0) && Operation::is_simple(view, job, turn);
    if (reads && simple)
        Operation::collect(view, job, turn, shared);
    if constexpr (XPD_WITH_STEPS)
        if (reads && job.phases != XPD_PHASE_COUNT && (!simple || turn.last_chunk))
            ends = take_steps<Operation>(view, job, turn, shared, simple);
    if (job.phases & XPD_PHASE_COLLECT)
        await_promised(view, turn);
    if (rises_in_parts(view) && publishes && reads && warp_id() == 0)
        follow_flags(view, job, turn);
    __syncthreads();
    if ((job.phases & XPD_PHASE_COLLECT) && reads &&
        (!turn.live || !turn.arrived || turn.spoiled)) {
        spoil(view, job, XPD_CUDA_THREADS);
        __syncthreads();
    }
    if (warp_id() == 0 && ends)
        finish(view, job, turn);
}

template <class Operation>
XPD_COLD void run_on_latest(const xpd_view_t &given, const xpd_job_t &job)
{
    run_on<Operation>(fetch_view(given), job);
}

/*
 * A readmit can give a captured kernel any view, on any number of nodes. Code for that is long and
 * slow, so under the mask policy the image's own case has its own, and the rest is for `General`.
 */
template <class Operation, class General = Operation>
XPD_INLINE void run(const xpd_view_t &given, const xpd_job_t &job)
{
    if constexpr (!XPD_WITH_MASKS || std::is_same_v<Operation, General>)
        run_on<Operation>(fetch_view(given), job);
    else if ((given.nodes > 1) == xpd_spans_nodes(&given) && is_latest(given))
        run_on<Operation>(given, job);
    else
        run_on_latest<General>(given, job);
}
