/*
 * A call that has only lines. Its time is that of its longest chain of instructions, so it has code
 * of its own, and leaves whatever is unusual to run_on().
 *
 * Blocks push fixed shares. The first to start leads: it raises the flags, and acknowledges as soon
 * as it has the headers, since no line needs an acknowledgement. Pushing a line twice
 * does no harm, so the leader also pushes the shares of blocks that do not come.
 */
#pragma once

#include "kernels/cuda/protocol.cuh"

/* Of the wait for headers. */
enum : uint32_t { UNHEARD, ONLY_LINES, UNUSUAL };

/* Warp 0 claims. Returns whether it has yet to await the slot. */
XPD_INLINE bool begin_lined(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    if (warp_id() == 0 && (job.phases & XPD_PHASE_PUBLISH))
        return claim_first(view, turn);
    if (warp_id() == 1) {
        begin_turn(turn);
        turn.lines.readers = all_ranks(view);
        __syncwarp();
    }
    touch(view, 4, turn);
    touch(job, 12, turn);
    return false;
}

XPD_COLD void await_held_slot(const xpd_view_t &view, Turn &turn)
{
    await_slot(view, turn);
}

/* All threads, after the last kernel. The turn is known afterwards. Returns whether it is live. */
XPD_INLINE bool enter_publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, bool held)
{
    if (warp_id() == 1) {
        turn.entered_ns = clock_ns();
        if (!xpd_job_makes_handle(&job))
            read_handle(view, job, turn);
    } else if (warp_id() == 3) {
        turn.lines.failed = load_relaxed(&state_of(view)->failed);
    } else if (held) {
        await_held_slot(view, turn);
    }
    __syncthreads();
    if (has_failed_before(turn, turn.lines.failed))
        turn.live = false;
    return turn.live;
}

/* Likewise, for the second half. */
XPD_INLINE void enter_collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    __syncwarp();
    await_last_kernel();
    if (threadIdx.x == 0) {
        turn.part = blockIdx.x;
        begin_collect(view, job, turn);
    } else if (warp_id() == 1 && !xpd_job_makes_handle(&job)) {
        read_handle(view, job, turn);
    }
    __syncthreads();
}

XPD_INLINE bool leads(const Turn &turn)
{
    return turn.part == 0;
}

/* Jobs go to the blocks from the second on, since the first most likely leads. */
XPD_INLINE uint32_t workers()
{
    return max(gridDim.x - 1, 1U);
}

XPD_INLINE uint32_t worker()
{
    return blockIdx.x - (gridDim.x > 1);
}

/* A block that is idle makes room for the next kernel's, so each takes one for every scheduler. */
constexpr uint32_t JOBS_TOGETHER = 4;

/* The first job of the block's `warp`th warp. Its next is as many further as the workers have
 * warps. */
XPD_INLINE uint32_t first_job(uint32_t warp)
{
    if (worker() >= workers())
        return 1 << 20;
    return (warp / JOBS_TOGETHER * workers() + worker()) * JOBS_TOGETHER + warp % JOBS_TOGETHER;
}

/* The low warps are served last: they have other work. */
XPD_INLINE uint32_t warp_from_top()
{
    return WARPS - 1 - warp_id();
}

/* The leader's warp 2. */
XPD_INLINE void announce_lines(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    scrub_if_due(view, turn);
    announce(view, job, turn);
}

/*
 * All threads, before they push. The flags rise at once, unless the rank can be masked: it must
 * then count whole or not at all, and so first pushes everything.
 */
XPD_INLINE void begin_pushing(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    if (warp_id() != 2)
        return;
    if (turn.live && !xpd_masks(&view.shape)) {
        store_relaxed(&state_of(view)->pushed[blockIdx.x % XPD_MAX_BLOCKS], turn.epoch);
        if (leads(turn))
            announce_lines(view, job, turn);
    }
    if (lane_id() == 0)
        count_claim(view, job, turn, 1);
}

/* Polls until the leader takes over: some 20 us. */
constexpr uint32_t PATIENCE = 64;

/* All threads, once they have pushed a share of `jobs`. Returns whether the block must do them all.
 */
XPD_INLINE bool end_pushing(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, uint32_t jobs,
                            bool did_all)
{
    uint64_t *pushed = state_of(view)->pushed;
    bool masks = xpd_masks(&view.shape), absent = false;
    if (masks) {
        __syncthreads();
        if (threadIdx.x == 0)
            store_relaxed(&pushed[blockIdx.x % XPD_MAX_BLOCKS], turn.epoch);
    }
    if (!leads(turn) || (!masks && job.phases == XPD_PHASE_PUBLISH))
        return false;
    if (warp_id() == 2) {
        uint32_t busy = did_all ? 0 : xpd_min(xpd_ceil_div(jobs, JOBS_TOGETHER), gridDim.x - 1);
#pragma unroll 1
        for (uint32_t polls = 0; polls == 0 || (absent && polls < PATIENCE); polls++) {
            absent = false;
#pragma unroll 4
            for (uint32_t block = 1 + lane_id(); block <= busy; block += 32)
                absent |= load_relaxed(&pushed[block % XPD_MAX_BLOCKS]) != turn.epoch;
            absent = __any_sync(ALL_LANES, absent);
        }
        if (masks && !absent)
            announce_lines(view, job, turn);
    }
    return __syncthreads_or(absent);
}

/* Warp 0. A barrier then tells the block. */
XPD_INLINE void watch_lines(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            bool reads_own)
{
    uint32_t source = lane_id();
    bool awaited = source < view.shape.ranks && (reads_own || source != view.rank);
    if (!reads_own && view.shape.ranks == 1) {
        turn.lacking[0] = 0;
        turn.lines.verdict = ONLY_LINES;
        return;
    }
    const char *region = region_from(view, turn, source);
    LinedHeader lined = {};
    uint64_t missed_ns = 0;
    Heard heard = Heard::ARRIVED;
    if (awaited)
        heard = await_rank(view, turn, source, xpd_position(turn.epoch, xpd_relay_step(0)), false,
                           &missed_ns, [&] { lined.load(region); });
    bool up = awaited && heard == Heard::ARRIVED;
    bool agrees = read_lined_header(view, job, turn, lined, up);
    Header header = lined.rest();
    bool usual = up ? agrees && !header.contents.last_chunk && !header.details.flags
                    : heard != Heard::ABORTED;
    if (xpd_masks(&view.shape))
        turn.lacking[0] = __ballot_sync(ALL_LANES, heard == Heard::LOST);
    store_relaxed(&turn.lines.verdict,
                  __all_sync(ALL_LANES, usual) ? (uint32_t)ONLY_LINES : UNUSUAL);
    if (missed_ns && up && leads(turn))
        stamp_missed(view, turn, 0, source, 0, missed_ns);
}

/* All threads, after that barrier. Returns false if the call is unusual. */
XPD_INLINE bool has_only_lines(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    if (turn.lines.verdict != ONLY_LINES)
        return false;
    release_next_kernel();
    if (leads(turn) && warp_id() == 2 &&
        !turn.spoiled) /* As for the flags, so that progress only rises. */
        raise(view, turn, XPD_STEP_DONE);
    if (leads(turn))
        report_lacking(view, job, turn);
    return true;
}

/* All threads, once they have collected. The leader ends the record, after its other stamps. */
XPD_INLINE Stage end_lined(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    __syncthreads();
    xpd_record_t *record = xpd_record(&view, turn.epoch);
    if (turn.spoiled)
        spoil(view, job, XPD_CUDA_THREADS);
    else if (STAMPS && threadIdx.x == 0 && leads(turn))
        store_record(&record->done, {clock_ns(), turn.epoch});
    else if (STAMPS && threadIdx.x == 0 && worker() == 0)
        xpd_missed(record)[view.rank] = clock_ns();
    return Stage::ENDED;
}

/* A captured kernel may have been given a view that a readmit has replaced. */
template <class Operation>
XPD_INLINE void run_lined(const xpd_view_t &given, const xpd_job_t &job)
{
    auto &[turn, shared] = block_memory<typename Operation::Shared>();
    Stage stage = Stage::NEW;
    if (!XPD_WITH_MASKS || is_latest(given)) {
        __builtin_assume(given.nodes == 1);
        __builtin_assume(given.lines.offset);
        stage = Operation::run_lined(given, job, turn, shared);
        if (stage == Stage::ENDED)
            return;
        __syncthreads();
    }
    run_on<Operation>(fetch_view(given), job, stage);
}
