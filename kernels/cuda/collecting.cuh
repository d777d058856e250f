/*
 * What surrounds any collect: the wait for flags, and the acknowledgements. One warp does all of a
 * block's waiting: the same line read by every warp of the grid would take microseconds.
 */
#pragma once

#include "kernels/cuda/fetch.cuh"
#include "kernels/cuda/lines.cuh"

XPD_INLINE void begin_collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    uint64_t epoch = __ldcg(&xpd_handle_head(&job)->epochs[job.ticket]);
    turn.live = !load_relaxed(&state_of(view)->failed);
    enter_epoch(view, turn, epoch);
    xpd_record_t *record = xpd_record(&view, turn.epoch);
    if (blockIdx.x == 0 && stamps_waits(view))
        *(job.flags & XPD_JOB_COUNTED ? &record->resumed_ns : &record->collecting_ns) = clock_ns();
}

XPD_INLINE xpd_counters_t *counters_of(const xpd_view_t &view, const xpd_job_t &job,
                                       const Turn &turn)
{
    xpd_state_t *state = state_of(view);
    return job.phases & XPD_PHASE_PUBLISH ? &state->publishing : &state->collecting[turn.slot];
}

/*
 * One warp, with a lane for each source, of which some have `heard` a flag. Puts each header of
 * lines where a source of chunks would have. Every block that reads it there does so.
 */
XPD_COLD void land_headers(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, bool heard)
{
    LinedHeader lined = {};
    read_lined_header(view, job, turn, lined, heard);
    if (!heard || !lined.is_lined())
        return;
    xpd_header_t *header = &xpd_inbox_from(&view, turn.slot, lane_id())->header;
    store_record(&header->signature, lined.signature());
    store_record(&header->contents, lined.rest().contents);
    store_record(&header->details, lined.rest().details);
}

/* One warp. Sets turn.lacking, and returns false if the wait is given up. */
XPD_INLINE bool watch_flags(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            uint32_t chunk, bool stamps, bool reads_own)
{
    uint64_t position = xpd_position(turn.epoch, xpd_relay_step(chunk)),
             since_ns = chunk ? clock_ns() : 0;
    bool arrived = true, any = false, asks_way = xpd_has_lines(&view) && !chunk, up = false;
    uint2 way = {};
#pragma unroll 1
    for (uint32_t source = lane_id(); source - lane_id() < view.shape.ranks; source += 32) {
        Heard heard = Heard::ARRIVED;
        if (arrived && source < view.shape.ranks && (reads_own || source != view.rank)) {
            uint64_t missed_ns = 0;
            heard = await_rank(view, turn, source, position, false, &missed_ns, [&] {
                if (asks_way)
                    way = load_half(region_from(view, turn, source) + LinedHeader::WAY);
            });
            arrived = heard != Heard::ABORTED;
            up = heard == Heard::ARRIVED;
            if (stamps && heard != Heard::LOST && !xpd_is_remote(&view, xpd_vrank(&view, source)))
                stamp_missed(view, turn, chunk, source, since_ns, missed_ns);
        }
        if (xpd_masks(&view.shape))
            any |= turn.lacking[source / 32] = __ballot_sync(ALL_LANES, heard == Heard::LOST);
    }
    if (xpd_masks(&view.shape))
        turn.lacks_any = any;
    arrived = __all_sync(ALL_LANES, arrived);
    if (asks_way && __any_sync(ALL_LANES, up && (way.x || way.y != xpd_line_tag(turn.epoch))))
        land_headers(view, job, turn, up && arrived);
    return arrived;
}

/* One warp. A rank's own header may not be written yet, if it does not read that. */
XPD_INLINE uint32_t find_last_chunk(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    uint32_t last = xpd_later_chunks(&view.shape, &job,
                                     job.kind == XPD_KIND_DISPATCH ? job.tokens : turn.most_tokens);
    for_lanes(view.shape.ranks, [&](uint32_t source) {
        if (source != view.rank && !lacks(view, turn, source))
            last = max(
                last,
                load_record(&xpd_inbox_from(&view, turn.slot, source)->header.contents).last_chunk);
    });
    return xpd_min(__reduce_max_sync(ALL_LANES, last), XPD_MAX_CALL_TOKENS);
}

/*
 * All threads. Returns when every source has sent the chunk or the wait is given up, as
 * turn.arrived tells. One block has a thread that `leads`, and does what needs host memory. One
 * block `stamps`. The rank's own flag need be awaited only if it `reads_own` parcel.
 */
XPD_INLINE void await_chunk(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            uint32_t chunk, bool leads, bool stamps, bool reads_own)
{
    if (xpd_spans_nodes(&view)) {
        if (threadIdx.x == 0)
            turn.most_routes = 0;
        if (warp_id() == 2)
            turn.fetched[lane_id()] = turn.landing[lane_id()] = 0;
        if (__syncthreads_or(leads && turn.live))
            fetch(view, job, turn, chunk);
    }
    if (warp_id() == 1) { /* Warp 0 may still be raising the flags. */
        bool arrived = turn.live && watch_flags(view, job, turn, chunk, stamps, reads_own);
        if (xpd_streams(&view.shape) && !chunk && arrived && !xpd_job_is_collective(&job)) {
            __syncwarp(); /* Each lane reads the headers whose flags it has seen. */
            turn.last_chunk = find_last_chunk(view, job, turn);
        }
        if (lane_id() == 0)
            turn.arrived = arrived;
    }
    __syncthreads();
}

/* Once for each block of the grid. True in one thread of the first, which is surely resident. */
XPD_INLINE bool comes_first(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    return xpd_spans_nodes(&view) && threadIdx.x == 32 &&
           count_in(&counters_of(view, job, turn)->fetching, gridDim.x) == 0;
}

/* await_chunk() for the first chunk. */
XPD_INLINE void await_flags(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            bool reads_own = true)
{
    await_chunk(view, job, turn, 0, comes_first(view, job, turn), blockIdx.x == 0, reads_own);
    /* Not before: the next kernel's blocks could take the SMs of a rank that this one awaits. */
    if (turn.arrived && !(XPD_WITH_STEPS && turn.last_chunk))
        release_next_kernel();
}

/* All threads of one block. */
XPD_INLINE void report_lacking(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    for_threads(xpd_masks(&view.shape) && job.at[XPD_ARG_OUT_LACKING] ? view.shape.ranks : 0,
                [&](uint32_t rank) {
                    xpd_output_word(&job, XPD_ARG_OUT_LACKING, rank, lacks(view, turn, rank));
                });
}

/*
 * One warp. In place, the rows are the caller's once the node's ranks have read or written them. A
 * lost reader is not missed. Returns false if the wait is given up.
 */
XPD_INLINE bool await_return(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    uint64_t read = xpd_position(turn.epoch, XPD_STEP_READ);
    bool live = true, pushed = xpd_pushes_rows(&view, &job);
    for_lanes(view.locals, [&](uint32_t vrank) {
        uint32_t rank = xpd_rank_at(&view, vrank);
        bool gone = (rank == view.rank && !pushed) || lacks(view, turn, rank);
#pragma unroll 1
        for (uint32_t polls = 1;
             live && !gone && load_acquire(progress_of(view, turn, rank)) < read; polls++) {
            gone = polls % POLLS_PER_LOOK == 0 && !pushed && is_lost(view, turn.epoch, rank);
            live = gone || polls % POLLS_PER_LOOK || !must_abort(view, turn.epoch, ALONE);
        }
    });
    live = __all_sync(ALL_LANES, live);
    if (!live)
        spoil(view, job, 32);
    return live;
}

/* One warp. The daemon is about to fail the rank, whose reads may have been overwritten. */
XPD_COLD void await_failure(const xpd_view_t &view, const xpd_job_t &job, uint64_t epoch)
{
    while (!must_abort(view, epoch, ALONE))
        continue;
    spoil(view, job, 32);
}

/* Warp 0, while the others still collect. Puts the block's acknowledgement after the flags. */
XPD_INLINE void follow_flags(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
{
    __syncwarp();
    if (turn.closes) /* With the count of the blocks, a release pattern for tell_daemon(). */
        fence_gpu();
    if (job.kind == XPD_KIND_COMBINE && turn.live &&
        !await(view, turn.epoch, progress_of(view, turn, view.rank),
               xpd_position(turn.epoch, xpd_relay_step(0))))
        turn.spoiled = true;
}

/* Where only neighbours' kernels can overwrite what a rank reads, they say so nearer than the host.
 */
XPD_INLINE bool is_told_on_board(const xpd_view_t &view, const xpd_job_t &job)
{
    return view.shape.executor == XPD_EXECUTOR_INLINE && !xpd_spans_nodes(&view) &&
           !xpd_job_is_in_place(&job);
}

/*
 * One warp, after its block's reads. The first lenders' loads are only asked for, so that a fence
 * can hide them. Under the mask policy, lose_lenders() does this instead.
 */
XPD_INLINE uint32_t ask_lenders(const xpd_view_t &view, const xpd_job_t &job)
{
    if (xpd_masks(&view.shape) || !xpd_job_lends(&job) || lane_id() >= view.locals)
        return 0;
    uint32_t withdrawn = has_withdrawn(view, xpd_rank_at(&view, lane_id()));
#pragma unroll 1
    for (uint32_t vrank = lane_id() + 32; vrank < view.locals; vrank += 32)
        withdrawn |= has_withdrawn(view, xpd_rank_at(&view, vrank));
    return withdrawn;
}

/* One warp, for a rank whose reads may have been overwritten. */
XPD_COLD void fail_for_lender(const xpd_view_t &view, const xpd_job_t &job, uint64_t epoch)
{
    report_abort(view, epoch);
    spoil(view, job, 32);
}

/* As finish(), where the acknowledgement rises_in_parts(). There a lender surely withdraws. */
XPD_INLINE void finish_part(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    bool in_place = xpd_job_is_in_place(&job);
    uint32_t *counter = &counters_of(view, job, turn)->finished;
    uint32_t withdrawn = ask_lenders(view, job);
    uint32_t finished = lane_id() == 0 ? atomicInc(counter, gridDim.x - 1) : 0;
    fence_system();
    if (in_place && __any_sync(ALL_LANES, withdrawn))
        return fail_for_lender(view, job, turn.epoch);
    raise_part(view, turn, (in_place ? XPD_STEP_READ : XPD_STEP_DONE) - xpd_relay_step(0),
               {blockIdx.x, gridDim.x});
    if (xpd_masks(&view.shape) && __any_sync(ALL_LANES, load_relaxed(overtaken(view, view.vrank))))
        return await_failure(view, job, turn.epoch);
    if (__shfl_sync(ALL_LANES, finished, 0) != gridDim.x - 1)
        return share_failure(view, job);
    if (STAMPS && lane_id() == 0)
        store_record(&xpd_record(&view, turn.epoch)->done, {clock_ns(), turn.epoch});
    if (in_place) {
        tell_daemon(view, turn, XPD_STEP_READ);
        if (!await_return(view, job, turn))
            return;
        raise_part(view, turn, XPD_STEP_DONE - XPD_STEP_READ, {0, 1});
    }
    tell_daemon(view, turn, XPD_STEP_DONE);
}

/*
 * Warp 0, when its block is through. The grid's last block closes the operation. A block that has
 * failed does not count, because progress would say that the rank has sent everything.
 */
XPD_INLINE void finish(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
{
    bool collects = job.phases & XPD_PHASE_COLLECT;
    if ((!collects && !job.sequence) || !turn.live || !turn.arrived || turn.spoiled)
        return;
    if (rises_in_parts(view))
        return finish_part(view, job, turn);
    if (xpd_job_lends(&job) && __any_sync(ALL_LANES, ask_lenders(view, job)))
        return fail_for_lender(view, job, turn.epoch);
    uint32_t finished = 0;
    if (lane_id() == 0) {
        fence_gpu(); /* With the count, a release pattern for the block's loads and stores. */
        finished = count_in(&counters_of(view, job, turn)->finished, gridDim.x);
    }
    bool reads = collects && job.step < XPD_STEP_READ;
    if (__shfl_sync(ALL_LANES, finished, 0) != gridDim.x - 1) {
        if (reads)
            share_failure(view, job);
        return;
    }

    __syncwarp(); /* Causality order, from that count to each lane's fence and load. */
    uint64_t ending = 0;
    if (reads && xpd_may_be_overwritten(&view.shape, &job))
        ending = load_relaxed(is_told_on_board(view, job) ? overtaken(view, view.vrank)
                                                          : &control_of(view)->ending_from);
    if (XPD_WITH_STEPS && collects)
        state_of(view)->claims[turn.slot].claimed = 0;
    fence_system(); /* With each later store, a release pattern for every block's accesses. */
    if (__any_sync(ALL_LANES, xpd_lacks(ending, turn.epoch))) {
        await_failure(view, job, turn.epoch);
        return;
    }
    if (STAMPS && reads && lane_id() == 0)
        store_record(&xpd_record(&view, turn.epoch)->done, {clock_ns(), turn.epoch});
    if (reads && xpd_pushes_rows(&view, &job) && __any_sync(ALL_LANES, may_have_misread(view)))
        return;
    if (reads && xpd_job_is_in_place(&job)) {
        raise(view, turn, XPD_STEP_READ);
        if (view.shape.executor != XPD_EXECUTOR_INLINE || !await_return(view, job, turn))
            return;
    }
    if (collects)
        raise(view, turn, XPD_STEP_DONE);
    /* For the ring kernel. Last, since a daemon's successor does nothing more for such a job. */
    if (job.sequence && lane_id() == 0)
        store_relaxed(&state_of(view)->done[job.sequence % XPD_RING_CELLS], job.sequence);
}
