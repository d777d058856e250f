/*
 * The daemon leaves remote sources' flags and routes in host memory. One block of a collect waits
 * for them and brings them to the board, where the others find them as they would a local rank's.
 */
#pragma once

#include "kernels/cuda/progress.cuh"
#include "kernels/cuda/stamps.cuh"

/* All threads. Copies that many vectors of each source's, with many reads in flight. */
XPD_INLINE void fetch_routes(const xpd_view_t &view, const xpd_job_t &job, uint32_t slot,
                             uint32_t chunk, uint32_t counts, uint32_t routes)
{
    constexpr uint32_t AT_ONCE = 4;
    uint32_t vectors = counts + routes, per_source = xpd_ceil_div(vectors, AT_ONCE);
    for_threads(xpd_remotes(&view) * per_source, [&](uint32_t i) {
        uint32_t vrank = view.locals + i / per_source, first = i % per_source;
        xpd_inbox_t *inbox = xpd_inbox_from(&view, slot, xpd_rank_at(&view, vrank));
        auto *from = (const uint4 *)xpd_counts(xpd_landed_inbox(&view, slot, vrank));
        uint32_t start =
            chunk ? load_record(xpd_label(inbox, chunk)).routes.first * (job.top_k + 1) : 0;
        auto place = [&](uint32_t vector) {
            return vector < counts
                       ? vector
                       : view.counts_bytes / 16 + xpd_wrap(&view, start + vector - counts,
                                                           job.ring_tokens * (job.top_k + 1));
        };
        uint4 held[AT_ONCE] = {};
#pragma unroll
        for (uint32_t j = 0; j < AT_ONCE; j++)
            if (first + j * per_source < vectors)
                held[j] = __ldcv(from + place(first + j * per_source));
#pragma unroll
        for (uint32_t j = 0; j < AT_ONCE; j++)
            if (first + j * per_source < vectors)
                ((uint4 *)xpd_counts(inbox))[place(first + j * per_source)] = held[j];
    });
}

/*
 * An acquire pattern for the shipper's release, after the mirror and the inbox. If `early`, a
 * promise will do, and turn.landing then says so.
 */
XPD_INLINE Heard await_landing(const xpd_view_t &view, Turn &turn, uint32_t vrank,
                               uint64_t position, bool early, uint64_t *missed_ns)
{
    uint32_t source = xpd_rank_at(&view, vrank);
    uint64_t lost = xpd_masks(&view.shape) ? load_relaxed(lost_at(view, turn, source)) : 0;
    if (lost && position >= lost)
        return Heard::LOST;
    const uint64_t *landed = &xpd_landed_inbox(&view, turn.slot, vrank)->progress;
#pragma unroll 1
    for (uint32_t polls = 1;; polls++) {
        uint64_t promise = 0;
        if ((early ? load_acquire_two(landed, promise) : load_acquire(landed)) >= position)
            return Heard::ARRIVED;
        *missed_ns = clock_ns();
        if (early && xpd_epoch_at(promise) == turn.epoch) {
            atomicOr(&turn.landing[source / 32], 1U << source % 32);
            return Heard::ARRIVED;
        }
        if (polls % POLLS_PER_LOOK)
            continue;
        if (must_abort(view, turn.epoch, ALONE))
            return Heard::ABORTED;
        if (xpd_masks(&view.shape) && is_lost(view, turn.epoch, source))
            return Heard::LOST; /* Its flag stays down, so the waits for that give it up. */
    }
}

/* All threads. Neighbouring lanes take a source's header and labels, which makes that one read. */
XPD_INLINE void fetch_headers(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                              uint32_t chunk)
{
    constexpr uint32_t LABELS = sizeof(xpd_header_t) / sizeof(uint4),
                       VECTORS = LABELS + XPD_RING_CHUNKS;
    for_threads(xpd_remotes(&view) * VECTORS, [&](uint32_t i) {
        uint32_t vrank = view.locals + i / VECTORS, source = xpd_rank_at(&view, vrank);
        if (!xpd_has_bit(turn.fetched, source))
            return;
        auto *landed = (const uint4 *)&xpd_landed_inbox(&view, turn.slot, vrank)->header;
        uint4 vector = __ldcv(landed + i % VECTORS);
        ((uint4 *)&xpd_inbox_from(&view, turn.slot, source)->header)[i % VECTORS] = vector;
        if (i % VECTORS == LABELS + chunk % XPD_RING_CHUNKS)
            atomicMax(&turn.most_routes, xpd_min(vector.y - vector.x, job.ring_tokens));
    });
}

/*
 * All threads. turn.most_routes and its two sets of bits start at 0. What a count has fetched stays
 * as it is: no block would wait for it again, so this one could overwrite a later chunk.
 */
XPD_INLINE void fetch(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, uint32_t chunk)
{
    uint64_t position = xpd_position(turn.epoch, xpd_relay_step(chunk)),
             since_ns = chunk ? clock_ns() : 0;
    uint32_t slot = turn.slot;
    bool live = true, early = reads_early(view) && !chunk && !xpd_job_sends_weights(&job);
    for_threads(xpd_remotes(&view), [&](uint32_t remote) {
        uint32_t vrank = view.locals + remote, source = xpd_rank_at(&view, vrank);
        if (!live || load_relaxed(progress_of(view, turn, source)) >= position ||
            (early && xpd_epoch_at(load_filled(view, turn, source)) == turn.epoch))
            return;
        uint64_t missed_ns = 0;
        Heard heard = await_landing(view, turn, vrank, position, early, &missed_ns);
        live = heard != Heard::ABORTED;
        if (heard != Heard::ARRIVED)
            return;
        atomicOr(&turn.fetched[source / 32], 1U << source % 32);
        stamp_missed(view, turn, chunk, source, since_ns, missed_ns);
    });
    if (!__syncthreads_and(live))
        return;

    /* Acknowledgements ride on parcels, so this spares the next publish a trip to the host. */
    uint32_t last = XPD_CUDA_THREADS - 1 - threadIdx.x;
    uint64_t released = last < view.shape.depth ? load_acquire(xpd_released(&view, last)) : 0;
    fetch_headers(view, job, turn, chunk);
    __syncthreads();
    bool routes = job.kind == XPD_KIND_DISPATCH;
    bool relays_lack =
        job.kind == XPD_KIND_COMBINE && xpd_masks(&view.shape) && xpd_folds_nodes(&view.shape);
    if (routes || relays_lack) {
        uint32_t counts = !routes ? view.shape.ranks : chunk ? 0 : xpd_local_experts(&view, &job);
        fetch_routes(view, job, slot, chunk, xpd_ceil_div(counts, 4),
                     routes ? turn.most_routes * (job.top_k + 1) : 0);
        __syncthreads();
    }
    for_threads(xpd_remotes(&view), [&](uint32_t remote) {
        uint32_t source = xpd_rank_at(&view, view.locals + remote);
        fence_gpu(); /* A release pattern for every block's wait for the flag. */
        if (early && xpd_has_bit(turn.landing, source))
            store_relaxed(&xpd_inbox_from(&view, slot, source)->filled, xpd_promise(turn.epoch, 0));
        else if (xpd_has_bit(turn.fetched, source))
            store_position(progress_of(view, turn, source), position);
    });
    if (last < view.shape.depth)
        note_released(view, last, released);
}

/* One warp. Brings the board the promises, and at last the flags, of sources fetched early. */
XPD_COLD void follow_landings(const xpd_view_t &view, const Turn &turn)
{
    uint64_t *following = &state_of(view)->following[turn.slot];
    uint64_t position = xpd_position(turn.epoch, xpd_relay_step(0));
    if (!__any_sync(ALL_LANES, lane_id() == 0 && may_ask(following)))
        return;
    for_lanes(xpd_remotes(&view), [&](uint32_t remote) {
        uint32_t vrank = view.locals + remote, source = xpd_rank_at(&view, vrank);
        xpd_inbox_t *inbox = xpd_inbox_from(&view, turn.slot, source);
        uint64_t seen = load_relaxed(&inbox->progress), promise;
        if (seen >= position)
            return;
        uint64_t landed =
            load_acquire_two(&xpd_landed_inbox(&view, turn.slot, vrank)->progress, promise);
        fence_gpu();              /* A release pattern for look_at_sources(). */
        if (landed >= position) { /* Not a store, which could come after a later chunk's. */
            atomicCAS((unsigned long long *)&inbox->progress, seen, position);
        } else {
            store_relaxed(&inbox->filled, promise);
            stamp_missed(view, turn, 0, source, 0, clock_ns());
        }
    });
    __syncwarp();
    if (lane_id() == 0)
        store_relaxed(following, (uint64_t)0);
}
